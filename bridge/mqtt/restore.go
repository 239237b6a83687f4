package mqtt

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"ferry/broker"
	"ferry/storage/batch"
	"ferry/storage/state"
)

const rereadAfter = 100 * time.Millisecond

// restoration reads the stored state at the start. Whatever is orphaned or unreadable is deleted.
type restoration struct {
	*Server
	now      time.Duration
	sessions map[uint64]*session
	parts    map[string]bool // the keys that retained messages go on in
	garbage  []state.Op
}

func (s *Server) restore(ctx context.Context) error {
	r := restoration{Server: s, now: s.broker.Uptime(), sessions: map[uint64]*session{}, parts: map[string]bool{}}
	for _, kind := range []struct {
		prefix string
		read   func(key string, value []byte) bool
	}{
		{sessionPrefix, r.readSessionPart},
		{willPrefix, func(_ string, value []byte) bool { return s.restoreWill(value, r.now) }},
		{retainedPrefix, r.readRetained},
		{partPrefix, func(key string, _ []byte) bool { return r.parts[key] }},
	} {
		err := s.broker.State().Scan(kind.prefix, func(key string, value []byte) error {
			if !kind.read(key, value) {
				r.garbage = append(r.garbage, state.Op{Key: key})
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	slices.SortFunc(s.retained.entries, func(a, b *retainedEntry) int { return strings.Compare(a.topic, b.topic) })
	if err := r.findQueued(ctx); err != nil {
		return err
	}
	for _, cl := range s.clients.byID {
		s.clients.release(cl, r.now)
	}
	if len(r.garbage) > 0 {
		s.log.Warn("discarding unfinished or unreadable MQTT state", "keys", len(r.garbage))
		_, _ = s.write(r.garbage...) // or the next start does
	}
	return nil
}

func (s *Server) restoredClient(id string) *client {
	if s.clients.byID[id] == nil {
		s.clients.byID[id] = &client{id: id}
	}
	return s.clients.byID[id]
}

func (r *restoration) readSessionPart(key string, value []byte) bool {
	digits, part, _ := strings.Cut(strings.TrimPrefix(key, sessionPrefix), "/")
	number, err := strconv.ParseUint(digits, 16, 64)
	switch session := r.sessions[number]; {
	case err != nil:
		return false
	case part == headPart:
		return r.readHead(number, value)
	case session == nil:
		return false
	case part == openPart:
		return json.Unmarshal(value, &session.checksums) == nil
	case part == progressPart:
		return readProgress(session, value)
	case part == receivedPart:
		return readReceived(session, value)
	default:
		return r.readSubscription(session, value)
	}
}

func (r *restoration) readHead(number uint64, value []byte) bool {
	var head storedHead
	if json.Unmarshal(value, &head) != nil || r.restoredClient(head.ClientID).session != nil {
		return false
	}
	session := newSession(head.ClientID, r.guard.Identity(head.User), true)
	session.number, session.expiry, session.endsAt = number, head.Expiry, restoredTime(head.EndsAt)
	session.leftAt, session.log.last = time.Duration(head.LeftAt)*time.Millisecond, -1
	if session.endsAt == never && session.expiry != neverExpires { // it was connected
		session.endsAt = r.now + seconds(session.expiry)
	}
	cl := r.restoredClient(head.ClientID)
	cl.session, cl.leftAt = session, min(session.leftAt, r.now)
	r.sessions[number] = session
	r.counters.sessions.Add(1)
	return true
}

func readProgress(session *session, value []byte) bool {
	var progress storedProgress
	if json.Unmarshal(value, &progress) != nil {
		return false
	}
	session.log.read, session.log.sent, session.log.end = progress.Read, progress.Sent, progress.End
	for _, f := range progress.Flights {
		session.flights = append(session.flights, flight{
			sequence: f.Sequence, id: f.ID, qos: f.QoS, logged: f.ID < firstMemoryID, released: f.Released, stale: true,
		})
	}
	session.stale = len(session.flights)
	return true
}

func readReceived(session *session, value []byte) bool {
	var runs [][2]uint16
	if json.Unmarshal(value, &runs) != nil {
		return false
	}
	session.received.runs = runs
	for _, run := range runs {
		session.received.count += int(run[1]-run[0]) + 1
	}
	return true
}

func (r *restoration) readSubscription(session *session, value []byte) bool {
	var sub storedSubscription
	if json.Unmarshal(value, &sub) != nil {
		return false
	}
	if _, _, valid := splitFilter(sub.Filter); !valid {
		return false
	}
	r.tables.force(subscriptionCost(sub.Filter))
	r.setSubscription(session, sub.Filter, sub.Options, sub.Identifier)
	return true
}

func (r *restoration) readRetained(_ string, value []byte) bool {
	generation, size, first, ok := decodeRetainedHead(value)
	m, readable := decodeMessage(first)
	if !ok || !readable {
		return false
	}
	for _, key := range partKeys(generation, size) {
		r.parts[key] = true
	}
	e := &retainedEntry{topic: string(m.Topic), size: size, expiresAt: m.expiresAt, generation: generation, qos: m.QoS}
	r.retained.entries = append(r.retained.entries, e)
	r.retained.account(e, 1)
	return true
}

// findQueued reads the queue log once to learn where each session's messages lie.
// Queueing a message thus writes nothing but its record.
func (r *restoration) findQueued(ctx context.Context) error {
	if len(r.sessions) == 0 {
		return nil
	}
	if err := r.readQueueLog(ctx); err != nil {
		return err
	}
	for _, session := range r.sessions {
		session.assigned = session.log.end
		session.readFrom(session.log.offset)
	}
	return nil
}

// readQueueLog reads on through a disk fault. Storage passes over a bad sector
// only once reads have failed for a while, which a start that gave up would never see.
func (r *restoration) readQueueLog(ctx context.Context) error {
	from := r.queueLog.LogStart()
	for warned := false; ; warned = true {
		err := eachLogged(r.queueLog, from, r.queueLog.HighWatermark(), func(record *batch.Record) bool {
			from = record.Offset + 1
			return r.noteQueued(record)
		})
		if !errors.Is(err, broker.ErrUnavailable) {
			return err
		}
		if !warned {
			r.log.Warn("cannot read the MQTT queue; trying on", "error", err)
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(rereadAfter):
		}
	}
}

func (r *restoration) noteQueued(record *batch.Record) bool {
	for t := range loggedTargets(record.Key) {
		if session := r.sessions[t.session]; session != nil && t.sequence >= session.log.read {
			if session.log.last < 0 || t.sequence < session.assigned { // a renewed queue starts over
				session.log.offset = record.Offset
			}
			session.assigned = t.sequence + 1
			session.log.last, session.log.end = record.Offset, max(session.log.end, t.sequence+1)
		}
	}
	return true
}
