package mqtt

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"ferry/bridge/mqtt/packet"
	"ferry/bridge/route"
	"ferry/storage/state"
)

const (
	retainedOverhead = 96
	// partSize is what one key holds of a retained message. The first part always has room for the topic.
	partSize = 128 << 10
)

// retainedStore indexes the retained messages, whose contents stay on disk. Server.writes guards entries.
type retainedStore struct {
	entries       []*retainedEntry // by topic
	count         atomic.Int64
	bytes, memory quota
	sweptAt       time.Duration
}

// retainedEntry stands for one value of a topic.
type retainedEntry struct {
	topic     string
	size      int // of the encoded message
	expiresAt time.Duration
	// generation names the keys of the parts after the first. They are written ahead, so
	// that the one key which switches to a new value can share an append with its record.
	generation uint64
	qos        byte
	replaced   atomic.Bool
}

func retainedKey(topic string) string { return retainedPrefix + digest(topic) }

func partKeys(generation uint64, size int) (keys []string) {
	for i := 1; i*partSize < size; i++ {
		keys = append(keys, fmt.Sprintf("%s%016x/%d", partPrefix, generation, i))
	}
	return keys
}

func (e *retainedEntry) deleteParts(ops []state.Op) []state.Op {
	for _, key := range partKeys(e.generation, e.size) {
		ops = append(ops, state.Op{Key: key})
	}
	return ops
}

func (r *retainedStore) search(topic string) (int, bool) {
	return slices.BinarySearchFunc(r.entries, topic, func(e *retainedEntry, topic string) int { return strings.Compare(e.topic, topic) })
}

// matching looks only among the topics that start as filter does.
func (r *retainedStore) matching(filter string) (found []*retainedEntry) {
	wildcard := strings.IndexAny(filter, "+#")
	if wildcard < 0 {
		if i, ok := r.search(filter); ok {
			found = append(found, r.entries[i])
		}
		return found
	}
	prefix := filter[:max(wildcard-1, 0)] // "a/#" matches "a" too
	first, _ := r.search(prefix)
	for _, e := range r.entries[first:] {
		if !strings.HasPrefix(e.topic, prefix) {
			break
		}
		if route.Match(filter, e.topic) {
			found = append(found, e)
		}
	}
	return found
}

// account adds an entry to the totals, or takes it off with a sign of -1.
func (r *retainedStore) account(e *retainedEntry, sign int) {
	r.count.Add(int64(sign))
	r.bytes.force(sign * e.size)
	r.memory.force(sign * (len(e.topic) + retainedOverhead))
}

func (s *Server) hasRoomToRetain(old, next *retainedEntry) bool {
	r, growth := &s.retained, next.size
	if old != nil {
		growth -= old.size
	} else if r.memory.used.Load()+int64(len(next.topic)+retainedOverhead) > r.memory.limit {
		return false
	}
	return growth <= 0 || r.bytes.used.Load()+int64(growth) <= r.bytes.limit && !s.broker.State().Overdrawn()
}

// retainedChange is what a retained message does to its topic. Either entry may be nil.
type retainedChange struct {
	old, next *retainedEntry
	refused   string // the topic, if there was no room
}

// prepareRetained adds to ops what retains p. A message for which there is no room is
// still stored and delivered, but it clears the old value, which is no longer true.
func (s *Server) prepareRetained(p *packet.Publish, ops []state.Op) (retainedChange, []state.Op, error) {
	r, topic := &s.retained, string(p.Topic)
	if r.bytes.crowded() || r.memory.crowded() {
		s.sweepRetained()
	}
	var change retainedChange
	if i, found := r.search(topic); found {
		change.old = r.entries[i]
		ops = change.old.deleteParts(ops)
	}
	var head []byte
	if len(p.Payload) > 0 {
		m := s.forwardable(p)
		encoded := appendMessage(make([]byte, 0, m.size()+24), m)
		next := &retainedEntry{topic: topic, size: len(encoded), expiresAt: m.expiresAt, qos: m.QoS}
		if !s.hasRoomToRetain(change.old, next) {
			change.refused = topic
		} else {
			var err error
			if head, err = s.writeParts(next, encoded); err != nil {
				return retainedChange{}, nil, err
			}
			change.next = next
		}
	}
	if change.old != nil || change.next != nil {
		ops = append(ops, state.Op{Key: retainedKey(topic), Value: head})
	}
	return change, ops, nil
}

// writeParts writes all but the first part of a message, and returns the value that holds the first.
func (s *Server) writeParts(e *retainedEntry, encoded []byte) ([]byte, error) {
	if e.size > partSize {
		e.generation = rand.Uint64()
		var ops []state.Op
		for i, key := range partKeys(e.generation, e.size) {
			ops = append(ops, state.Op{Key: key, Value: encoded[(i+1)*partSize : min((i+2)*partSize, e.size)]})
		}
		if _, err := s.writeLocked(ops); err != nil {
			return nil, err
		}
	}
	head := binary.AppendUvarint(binary.AppendUvarint([]byte{formatVersion}, e.generation), uint64(e.size))
	return append(head, encoded[:min(e.size, partSize)]...), nil
}

func decodeRetainedHead(value []byte) (generation uint64, size int, first []byte, ok bool) {
	f := fields{rest: value}
	version, generation, total := f.byte(), f.number(), f.number()
	return generation, int(total), f.rest, !f.failed && version == formatVersion && total <= packet.MaxLength
}

// abandonRetained undoes prepareRetained after a failed append.
func (s *Server) abandonRetained(change retainedChange) {
	if change.next != nil {
		_, _ = s.writeLocked(change.next.deleteParts(nil)) // otherwise the next start does
	}
}

func (s *Server) applyRetained(change retainedChange) {
	r := &s.retained
	if change.refused != "" {
		s.counters.notRetained.Add(1)
		s.log.warn("no room to retain an MQTT message; see mqtt.max_retained_bytes, memory_limit and storage.max_bytes", "topic", excerpt([]byte(change.refused)))
	}
	if change.next != nil {
		r.account(change.next, 1)
		if i, found := r.search(change.next.topic); found {
			r.entries[i] = change.next
		} else {
			r.entries = slices.Insert(r.entries, i, change.next)
		}
	}
	if change.old != nil {
		r.account(change.old, -1)
		if change.old.replaced.Store(true); change.next == nil {
			i, _ := r.search(change.old.topic)
			r.entries = slices.Delete(r.entries, i, i+1)
		}
	}
}

// sweepRetained frees the room of expired messages, at most once a second.
func (s *Server) sweepRetained() {
	r, now := &s.retained, s.broker.Uptime()
	if now-r.sweptAt < time.Second {
		return
	}
	r.sweptAt = now
	var ops []state.Op
	r.entries = slices.DeleteFunc(r.entries, func(e *retainedEntry) bool {
		if e.expiresAt == 0 || e.expiresAt > now {
			return false
		}
		r.account(e, -1)
		e.replaced.Store(true)
		ops = e.deleteParts(append(ops, state.Op{Key: retainedKey(e.topic)}))
		return true
	})
	_, _ = s.writeLocked(ops) // what stays behind is still expired
}

// loadRetained reads a retained message. One that has been replaced is not found:
// whoever was waiting for it has subscribed in time to get its successor.
func (s *Server) loadRetained(e *retainedEntry) (content, bool) {
	if e.replaced.Load() {
		return content{}, false
	}
	value, err := s.broker.State().Get(retainedKey(e.topic))
	generation, size, encoded, ok := decodeRetainedHead(value)
	if ok && size > partSize {
		encoded = append(make([]byte, 0, size), encoded...)
		for _, key := range partKeys(generation, size) {
			if value, err = s.broker.State().Get(key); err != nil {
				break
			}
			encoded = append(encoded, value...)
		}
	}
	if err != nil {
		s.counters.notDelivered.Add(1)
		s.log.warn("cannot read a retained MQTT message", "topic", excerpt([]byte(e.topic)), "error", err)
	}
	if !ok || len(encoded) != size {
		return content{}, false
	}
	return decodeMessage(encoded)
}
