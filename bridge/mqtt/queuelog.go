package mqtt

import (
	"encoding/binary"
	"errors"
	"iter"

	"ferry/bridge/mqtt/packet"
	"ferry/broker"
	"ferry/storage/batch"
)

// The queue log has one record for each message that stored sessions are owed.
// Its value is the message, and its key lists the sessions.
const (
	queueLogName  = "mqtt-queue"
	logWindowSize = 64 << 10
)

var errStopReading = errors.New("enough was read")

// loggedTarget is an entry of a record's key.
type loggedTarget struct {
	session, sequence uint64
	qos               byte
	retain            bool
	identifiers       packet.Properties
}

func appendTarget(dst []byte, t *target) []byte {
	flags := t.qos
	if t.retain {
		flags |= storedRetain
	}
	dst = binary.AppendUvarint(binary.BigEndian.AppendUint64(dst, t.session.number), t.sequence)
	return appendField(append(dst, flags), t.identifiers)
}

func loggedTargets(key []byte) iter.Seq[loggedTarget] {
	return func(yield func(loggedTarget) bool) {
		f := fields{rest: key}
		if f.byte() != formatVersion {
			return
		}
		for len(f.rest) > 0 {
			number, sequence, flags, identifiers := f.take(8), f.number(), f.byte(), f.bytes()
			if f.failed || !yield(loggedTarget{binary.BigEndian.Uint64(number), sequence, flags & storedQoS, flags&storedRetain != 0, identifiers}) {
				return
			}
		}
	}
}

// logWindow is the stretch of the queue log that was read last, from offset from up to next.
type logWindow struct {
	buffer, batches []byte
	from, next      int64
}

func (w *logWindow) holds(offset int64) bool { return w.from <= offset && offset < w.next }

// read moves the window to offset. What the log no longer has reads as an empty stretch.
func (w *logWindow) read(log *broker.Partition, offset int64) error {
	if w.buffer == nil {
		w.buffer = make([]byte, logWindowSize)
	}
	into := w.buffer
	w.batches, w.from, w.next = nil, offset, offset
	for {
		n, next, err := log.Read(into, offset)
		var short *broker.ShortBufferError
		switch {
		case errors.As(err, &short):
			into = make([]byte, short.Need)
		case errors.Is(err, broker.ErrOffsetOutOfRange):
			w.next = max(offset, log.LogStart())
			return nil
		case err != nil:
			return err
		default:
			w.batches, w.next = into[:n], next
			return nil
		}
	}
}

// each calls visit for the records from offset on, and reports whether it accepted them all.
func (w *logWindow) each(offset int64, visit func(*batch.Record) bool) bool {
	for rest := w.batches; len(rest) > 0; {
		b, after, err := batch.Next(rest)
		if err != nil {
			break
		}
		if rest = after; b.NextOffset() <= offset {
			continue
		}
		err = b.Each(len(b), func(r *batch.Record) error {
			if r.Offset >= offset && !visit(r) {
				return errStopReading
			}
			return nil
		})
		if errors.Is(err, errStopReading) {
			return false
		}
	}
	return true
}

// eachLogged visits the synced records from one offset up to about another.
func eachLogged(log *broker.Partition, from, to int64, visit func(*batch.Record) bool) error {
	var window logWindow
	for offset := from; offset < to; offset = window.next {
		if err := window.read(log, offset); err != nil || !window.holds(offset) {
			return err
		}
		window.each(offset, visit)
	}
	return nil
}

// sendLogged sends the session's next messages from the queue log, as far as they are synced.
func (s *sender) sendLogged() step {
	switch offset := s.log.offset; {
	case offset > s.log.last:
		s.skipTo(s.server, s.log.end)
		return goOn
	case s.windowFull():
		return blocked
	case offset >= s.server.queueLog.HighWatermark():
		s.conn.retryDelivery.Store(true) // with sync: interval, no commit tells of the sync
		return blocked
	case !s.window.holds(offset):
		return s.moveWindow(offset)
	}
	result := goOn
	complete := s.window.each(s.log.offset, func(r *batch.Record) bool {
		s.log.offset = r.Offset
		for t := range loggedTargets(r.Key) {
			if t.session != s.number || t.sequence < s.log.read {
				continue
			}
			s.skipTo(s.server, min(t.sequence, s.log.end))
			if s.log.read == s.log.end || s.queueIsNext() || s.tail != nil {
				return false
			}
			if result = s.sendRecord(r, t); result == yield || result == blocked {
				return false
			}
			s.log.read, s.log.sent = t.sequence+1, max(s.log.sent, t.sequence+1)
		}
		return s.log.read < s.log.end
	})
	if complete {
		s.log.offset = s.window.next
	}
	return result
}

// moveWindow lets go of the session's lock while it reads.
func (s *sender) moveWindow(offset int64) step {
	s.reads++
	s.mu.Unlock()
	err := s.window.read(s.server.queueLog, offset)
	s.mu.Lock()
	if err != nil {
		s.server.log.warn("cannot read the MQTT queue", "error", err)
	}
	if !s.window.holds(offset) {
		s.conn.retryDelivery.Store(true)
		return blocked
	}
	return goOn
}

func (s *sender) sendRecord(r *batch.Record, t loggedTarget) step {
	m, ok := decodeMessage(r.Value)
	if !ok {
		s.server.missed(s.session, 1, "its copy on disk is unreadable")
		return skipped
	}
	d := delivery{identifiers: t.identifiers, retain: t.retain}
	id := loggedID(t.sequence)
	if t.sequence >= s.log.sent {
		return s.sendFresh(&d, &m, flight{sequence: t.sequence, offset: r.Offset, id: id, qos: t.qos, logged: true})
	}
	if i := s.findFlight(id); i >= 0 && s.flights[i].sequence == t.sequence && s.flights[i].stale && !s.flights[i].released {
		return s.sendAgain(&d, &m, i)
	}
	return skipped // it was acknowledged
}
