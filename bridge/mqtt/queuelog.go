package mqtt

import (
	"encoding/binary"
	"errors"
	"iter"
	"slices"

	"ferry/bridge/mqtt/packet"
	"ferry/broker"
	"ferry/internal/varint"
	"ferry/storage"
	"ferry/storage/batch"
)

// The queue log has one record for each message that is to go to stored sessions.
// Its value is the message, and its key lists the sessions.
const (
	queueLogName  = "mqtt-queue"
	logWindowSize = 64 << 10
	// minTargetSize is the least that an entry of a key takes.
	minTargetSize = 8 + 3
)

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
	return varint.AppendBytes(append(dst, flags), t.identifiers)
}

func readTarget(f *varint.Reader) (loggedTarget, bool) {
	number, sequence, flags, identifiers := f.Fixed(8), f.Uint(), f.Byte(), f.Bytes()
	return loggedTarget{number, sequence, flags & storedQoS, flags&storedRetain != 0, identifiers}, !f.Failed()
}

func loggedTargets(key []byte) iter.Seq[loggedTarget] {
	return func(yield func(loggedTarget) bool) {
		f := varint.NewReader(key)
		if f.Byte() != formatVersion {
			return
		}
		for f.More() {
			if t, ok := readTarget(f); !ok || !yield(t) {
				return
			}
		}
	}
}

// logWindow is the stretch of the queue log that was read last, from offset from up to next, or else one message.
type logWindow struct {
	buffer, batches []byte
	from, next      int64
	value           []byte
	valueOf         storage.Excerpt
}

func (w *logWindow) holds(offset int64) bool { return w.from <= offset && offset < w.next }

// read moves the window to offset. What the log no longer has reads as an empty stretch.
func (w *logWindow) read(log *broker.Partition, offset int64) (err error) {
	w.empty()
	reader := log.Reader(w.buffer) // a larger buffer is not kept
	w.from = offset
	w.batches, w.next, err = reader.Next(offset)
	if errors.Is(err, broker.ErrOffsetOutOfRange) {
		return nil
	}
	return err
}

// readValue moves the window to a message, without the sessions that it is for.
func (w *logWindow) readValue(log *broker.Partition, e storage.Excerpt) error {
	w.empty()
	value := slices.Grow(w.buffer[:0], e.Size())[:e.Size()]
	if err := log.ReadExcerpt(value, e); err != nil {
		return err
	}
	w.value, w.valueOf = value, e
	return nil
}

func (w *logWindow) empty() {
	*w = logWindow{buffer: w.buffer}
	if w.buffer == nil {
		w.buffer = make([]byte, logWindowSize)
	}
}

// each calls visit for the records from offset on, and reports whether it accepted them all.
func (w *logWindow) each(offset int64, visit func(batch.Batch, *batch.Record) bool) bool {
	for rest := w.batches; len(rest) > 0; {
		b, after, err := batch.Next(rest)
		if err != nil {
			break
		}
		rest = after
		if b.NextOffset() <= offset {
			continue
		}
		err = b.Each(len(b), func(r *batch.Record) error {
			if r.Offset >= offset && !visit(b, r) {
				return storage.ErrStop
			}
			return nil
		})
		if errors.Is(err, storage.ErrStop) {
			return false
		}
	}
	return true
}

// sendLogged sends the session's next messages from the queue log, as far as they are synced.
func (s *sender) sendLogged() step {
	if len(s.unsynced) > 0 && s.unsynced[0].sequence == s.log.read {
		return s.sendUnsynced(&s.unsynced[0])
	}
	switch offset := s.log.offset; {
	case offset > s.log.last:
		s.skipTo(s.server, s.log.end)
		return goOn
	case s.windowFull():
		return blocked
	case offset >= s.server.queueLog.HighWatermark():
		s.conn.retryDelivery.Store(true) // with sync: interval, no commit tells of the sync
		return blocked
	}
	now := s.server.clock.Mono()
	if kept := s.server.fanOuts.find(s.log.offset, now); kept != nil && (kept.value != nil || !s.window.holds(s.log.offset)) {
		return s.sendKept(kept)
	}
	if !s.window.holds(s.log.offset) {
		return s.moveWindow(s.log.offset)
	}
	result := goOn
	complete := s.window.each(s.log.offset, func(b batch.Batch, r *batch.Record) (more bool) {
		s.log.offset = r.Offset
		if kept := s.server.fanOuts.keep(b, r, now); kept != nil {
			result, more = s.sendTargets(kept.targetsOf(s.number), r.Value)
		} else {
			result, more = s.sendTargets(loggedTargets(r.Key), r.Value)
		}
		return more
	})
	if complete {
		s.log.offset = s.window.next
	}
	return result
}

// sendKept sends the session's copies of the kept record at its offset.
func (s *sender) sendKept(kept *fanOut) step {
	value := kept.value
	if value == nil && kept.isFor(s.number) {
		if s.window.valueOf != kept.inLog {
			return s.loadValue(s.log.offset, kept)
		}
		value = s.window.value
	}
	result, more := s.sendTargets(kept.targetsOf(s.number), value)
	if more {
		s.log.offset++
	}
	return result
}

// loadValue lets go of the session's lock while it reads. After a failure the whole record is read, which deals with trims and damage.
func (s *sender) loadValue(offset int64, kept *fanOut) step {
	s.reads++
	s.mu.Unlock()
	defer s.mu.Lock()
	if s.window.readValue(s.server.queueLog, kept.inLog) != nil {
		s.server.fanOuts.forget(offset)
	}
	return goOn
}

// sendTargets sends the session's copies of the record at its offset, and reports whether to go on to the next record.
func (s *sender) sendTargets(targets iter.Seq[loggedTarget], value []byte) (result step, more bool) {
	for t := range targets {
		if t.session != s.number || t.sequence < s.log.read {
			continue
		}
		s.skipTo(s.server, min(t.sequence, s.log.end))
		if s.log.read == s.log.end || s.queueIsNext() || s.tail != nil {
			return result, false
		}
		result = s.sendRecord(value, t)
		if result == yield || result == blocked {
			return result, false
		}
		s.log.read, s.log.sent = t.sequence+1, max(s.log.sent, t.sequence+1)
	}
	return result, s.log.read < s.log.end
}

func (s *sender) sendUnsynced(c *unsyncedCopy) step {
	result := s.sendFresh(&c.delivery, &c.message.content, flight{sequence: c.sequence, offset: c.offset, id: loggedID(c.sequence), qos: c.qos, logged: true})
	if result == goOn || result == skipped {
		s.log.read, s.log.sent, s.log.offset = c.sequence+1, max(s.log.sent, c.sequence+1), c.offset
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
		s.server.log.Warn("cannot read the MQTT queue", "error", err)
	}
	if !s.window.holds(offset) {
		s.conn.retryDelivery.Store(true)
		return blocked
	}
	return goOn
}

func (s *sender) sendRecord(value []byte, t loggedTarget) step {
	m, ok := decodeMessage(value)
	if !ok {
		s.server.missed(s.session, 1, "its copy on disk is unreadable")
		return skipped
	}
	if s.server.desired.outdated(&m) {
		return skipped
	}
	d := delivery{identifiers: t.identifiers, retain: t.retain}
	id := loggedID(t.sequence)
	if t.sequence >= s.log.sent {
		return s.sendFresh(&d, &m, flight{sequence: t.sequence, offset: s.log.offset, id: id, qos: t.qos, logged: true})
	}
	if i := s.findFlight(id); i >= 0 && s.flights[i].sequence == t.sequence && s.flights[i].stale && !s.flights[i].released {
		return s.sendAgain(&d, &m, i)
	}
	return skipped // it was acknowledged
}
