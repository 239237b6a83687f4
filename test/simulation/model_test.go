package simulation

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"ferry/storage/batch"
)

// place names a partition.
type place struct {
	topic string
	index int32
}

// record is one that the workload sent. Copies of the model share it, and the
// fields set after the call that sent it are read only after that call.
type record struct {
	place
	id        int
	key       string
	size      int // negative for a tombstone
	timestamp int64
	sentAt    time.Duration
	ownGUID   bool

	offset int64
	guid   string // as first served
}

func (r *record) content() batch.Record {
	c := batch.Record{Timestamp: r.timestamp, Key: []byte(r.key), Headers: []batch.Header{{Key: []byte("id"), Value: fmt.Append(nil, r.id)}}}
	if r.size >= 0 {
		c.Value = filler(r.id, r.size)
	}
	return c
}

var noise = func() []byte {
	b := make([]byte, 1<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	for i := range b {
		b[i] = 'a' + b[i]%16 // compressible, so that packing pays
	}
	return b
}()

func filler(id, size int) []byte { return noise[id*7919%(len(noise)/2):][:size:size] }

// write is one call that changes something.
type write struct {
	records []*record
	// facts maps a state key, or topicFact of a name, to its new value. An empty one is absent.
	facts map[string]string
	// floors raises a partition's log start, or the mirror's position in it.
	floors map[floor]int64
	batch  batch.Batch // what an idempotent producer sent

	refused bool // the call failed, so nothing of it may ever show
}

type floor struct {
	place
	mirror bool
}

func topicFact(name string) string { return "topic/" + name }

// model is what a broker owes its clients at one moment: all that it has
// acknowledged or served, and perhaps any of the pending writes.
type model struct {
	facts   map[string]string
	records map[place][]*record
	floors  map[floor]int64
	asked   map[floor]int64 // the highest ever asked for, which excuses a removal
	ends    map[place]int64 // offsets before these are spent
	pending []*write
	newest  *write // the last acknowledged write of records
	now     time.Duration
}

func newModel() *model {
	return &model{
		facts: map[string]string{}, records: map[place][]*record{},
		floors: map[floor]int64{}, asked: map[floor]int64{}, ends: map[place]int64{},
	}
}

func (m *model) clone() *model {
	c := *m
	c.facts, c.records, c.ends = maps.Clone(m.facts), maps.Clone(m.records), maps.Clone(m.ends)
	c.floors, c.asked, c.pending = maps.Clone(m.floors), maps.Clone(m.asked), slices.Clone(m.pending)
	for p, records := range c.records {
		c.records[p] = slices.Clip(records)
	}
	return &c
}

func (m *model) begin(w *write) {
	m.pending = append(m.pending, w)
	for f, offset := range w.floors {
		m.asked[f] = max(m.asked[f], offset)
	}
}

func (m *model) acknowledge(w *write) {
	m.pending = slices.DeleteFunc(m.pending, func(p *write) bool { return p == w })
	for _, r := range w.records {
		m.keep(r)
		m.newest = w
	}
	for f, offset := range w.floors {
		m.floors[f] = max(m.floors[f], offset)
	}
	for key, value := range w.facts {
		m.setFact(key, value)
	}
}

func (m *model) keep(r *record) {
	m.records[r.place] = append(m.records[r.place], r)
	m.ends[r.place] = max(m.ends[r.place], r.offset+1)
}

// setFact also forgets the contents of a topic that has gone.
func (m *model) setFact(key, value string) {
	if m.facts[key] = value; value != "" {
		return
	}
	delete(m.facts, key)
	gone := func(p place) bool { return topicFact(p.topic) == key }
	maps.DeleteFunc(m.records, func(p place, _ []*record) bool { return gone(p) })
	maps.DeleteFunc(m.ends, func(p place, _ int64) bool { return gone(p) })
	maps.DeleteFunc(m.floors, func(f floor, _ int64) bool { return gone(f.place) })
	maps.DeleteFunc(m.asked, func(f floor, _ int64) bool { return gone(f.place) })
	if m.newest != nil && slices.ContainsFunc(m.newest.records, func(r *record) bool { return gone(r.place) }) {
		m.newest = nil
	}
}

// allowed returns the values that a fact may have, oldest first.
func (m *model) allowed(key string) []string {
	values := []string{m.facts[key]}
	for _, w := range m.pending {
		if value, set := w.facts[key]; set {
			values = append(values, value)
		}
	}
	return values
}
