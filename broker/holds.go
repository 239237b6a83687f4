package broker

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"math"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"ferry/storage/state"
)

const (
	holdPrefix     = "hold/"
	positionPrefix = "position/"
	// nothingOwed is the owed offset of a partition that no mirror covers.
	nothingOwed = math.MaxInt64
)

// HoldSpec names a mirror and the topics that it is owed.
type HoldSpec struct {
	Name   string   `json:"name"`
	Topics []string `json:"topics"` // globs
}

// Hold keeps what one mirror is owed from retention and compaction.
type Hold struct {
	broker   *Broker
	name     string
	globs    atomic.Pointer[[]string]
	orphaned atomic.Bool

	// Guarded by holds.mu.
	progress map[*Partition]progress // as stored
	pins     map[*Partition]int64    // apart from progress, so that an older write never undoes a newer pin
	refused  map[*Topic]struct{}
}

// progress is a mirror's place in a partition. Records from position up to
// pinned are being sent, and even drop_oldest spares them.
type progress struct{ position, pinned int64 }

type holds struct {
	changing sync.Mutex // one change of the list at a time
	// dropping is held while owed records are chosen and dropped, so that a
	// pin comes wholly before that or wholly after.
	dropping sync.RWMutex
	mu       sync.Mutex
	list     []*Hold // by name; replaced, never modified

	notesReported bool // guarded by upkeep's turn

	// In a cluster.
	noted        chan struct{} // tells relayGaps
	followerGaps atomic.Int64  // how many notes were made that are not due
	sorting      sync.Mutex    // held while a follower's gap notes change
}

// Hold returns the hold of that name, or nil.
func (b *Broker) Hold(name string) *Hold {
	for _, h := range b.Holds() {
		if h.name == name {
			return h
		}
	}
	return nil
}

// Holds returns the holds by name. The caller must not change the slice.
func (b *Broker) Holds() []*Hold { return b.holds.all() }

func (hs *holds) all() []*Hold {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	return hs.list
}

// Name returns the mirror's name.
func (h *Hold) Name() string { return h.name }

// Orphaned reports whether the mirror has left the configuration. It stays owed until it is forgotten.
func (h *Hold) Orphaned() bool { return h.orphaned.Load() }

// Covers reports whether the mirror is owed the topic.
func (h *Hold) Covers(t *Topic) bool {
	if t.internal() || ownTopic(t.name) {
		return t.name == TopicGaps
	}
	return matchesAny(*h.globs.Load(), t.name)
}

func matchesAny(globs []string, topic string) bool {
	return slices.ContainsFunc(globs, func(glob string) bool {
		matched, _ := path.Match(glob, topic) // a malformed glob matches nothing
		return matched
	})
}

// Position returns the first offset of p that the mirror is owed.
func (h *Hold) Position(p *Partition) int64 {
	at, _ := h.place(p)
	return max(at.position, p.LogStart())
}

// Pin spares the records from the position up to end. Call it before reading them.
func (h *Hold) Pin(p *Partition, end int64) {
	hs := &h.broker.holds
	hs.dropping.RLock()
	defer hs.dropping.RUnlock()
	hs.mu.Lock()
	defer hs.mu.Unlock()
	if !p.topic.Deleted() {
		h.pins[p] = end
	}
}

// Move is a mirror's new place in one partition.
type Move struct {
	Partition *Partition
	Position  int64
	PinnedTo  int64
}

// Advance stores new positions and pins, atomically with ops. In a cluster, positions move through a Lease.
func (h *Hold) Advance(ctx context.Context, moves []Move, ops ...state.Op) (*Commit, error) {
	moves = slices.DeleteFunc(slices.Clone(moves), func(m Move) bool { return m.Partition.topic.Deleted() })
	ops = slices.Grow(slices.Clip(ops), len(moves))
	for _, m := range moves {
		// Nothing reads what the mirror has passed, so a crash would hide the damage
		// that it found. If the report fails, upkeep tries on: the drain must not wait.
		_ = h.broker.reportDamage(ctx, m.Partition)
		ops = append(ops, h.positionOp(m.Partition, progress{m.Position, m.PinnedTo}))
	}
	c, err := h.broker.store.Write(ctx, ops...)
	if err != nil {
		return nil, err
	}
	hs := &h.broker.holds
	hs.mu.Lock()
	for _, m := range moves {
		h.progress[m.Partition] = progress{m.Position, m.PinnedTo}
	}
	hs.mu.Unlock()
	h.broker.upkeep.delivered()
	return c, nil
}

func (h *Hold) positionKey(p *Partition) string {
	return positionPrefix + p.stateName() + "/" + h.name
}

func (h *Hold) positionOp(p *Partition, at progress) state.Op {
	return state.Op{Key: h.positionKey(p), Value: appendVarints([]byte{stateVersion}, at.position, max(0, at.pinned-at.position))}
}

// SetRefused says whether upstream is refusing a topic. Such a topic is
// refused here too, or dropped first, before it crowds out the others.
func (h *Hold) SetRefused(t *Topic, refused bool) {
	hs := &h.broker.holds
	hs.mu.Lock()
	defer hs.mu.Unlock()
	if _, was := h.refused[t]; was == refused || t.Deleted() {
		return
	}
	if h.refused[t] = struct{}{}; !refused {
		delete(h.refused, t)
	}
	signal(h.broker.upkeep.kick)
}

// SetHolds replaces Options.Mirrors while the broker runs. A mirror that is left out stays owed its
// records until it is forgotten. After an error the holds are as before.
func (b *Broker) SetHolds(ctx context.Context, specs []HoldSpec) error {
	hs := &b.holds
	hs.changing.Lock()
	defer hs.changing.Unlock()
	var ops []state.Op
	for _, spec := range specs {
		if h := b.Hold(spec.Name); h == nil || !slices.Equal(*h.globs.Load(), spec.Topics) {
			ops = append(ops, state.Op{Key: holdPrefix + spec.Name, Value: encode(spec)})
		}
	}
	// Commits finish in order, so this is durable before any deletion that it allows.
	if len(ops) > 0 {
		if _, err := b.store.Write(ctx, ops...); err != nil {
			return err
		}
	}
	list := slices.Clone(hs.all())
	for _, h := range list {
		i := slices.IndexFunc(specs, func(spec HoldSpec) bool { return spec.Name == h.name })
		if was := h.orphaned.Swap(i < 0); i >= 0 {
			h.warnOfReleased(*h.globs.Swap(new(slices.Clone(specs[i].Topics))))
		} else if !was {
			b.warnOfOrphan(h.name)
		}
	}
	for _, spec := range specs {
		if b.Hold(spec.Name) == nil {
			list = append(list, b.newHold(spec))
		}
	}
	slices.SortFunc(list, byHoldName)
	hs.mu.Lock()
	hs.list = list
	hs.mu.Unlock()
	signal(b.upkeep.kick)
	return nil
}

func (b *Broker) newHold(spec HoldSpec) *Hold {
	h := &Hold{
		broker: b, name: spec.Name,
		progress: make(map[*Partition]progress), pins: make(map[*Partition]int64), refused: make(map[*Topic]struct{}),
	}
	h.globs.Store(new(slices.Clone(spec.Topics)))
	return h
}

func byHoldName(a, b *Hold) int { return cmp.Compare(a.name, b.name) }

func (b *Broker) warnOfOrphan(name string) {
	b.log.Warn("a mirror has left the configuration but is still owed its records; "+
		"put it back, or free them with `ferry mirrors forget`", "mirror", name)
}

// warnOfReleased tells of undelivered records that the earlier globs covered and today's do not.
func (h *Hold) warnOfReleased(earlier []string) {
	var topics []string
	var records int64
	for _, t := range h.broker.Topics() {
		if ownTopic(t.name) || h.Covers(t) || !matchesAny(earlier, t.name) {
			continue
		}
		before := records
		for _, p := range t.Partitions() {
			records += max(0, p.LogEnd()-h.Position(p))
		}
		if records > before {
			topics = append(topics, t.name)
		}
	}
	if records > 0 {
		h.broker.log.Warn("a mirror no longer lists topics that it had not finished, so retention may delete their records",
			"mirror", h.name, "backlog", records, "topics", len(topics), "first", topics[0])
	}
}

// ForgetHold frees what a mirror that has left the configuration was owed.
func (b *Broker) ForgetHold(ctx context.Context, name string) error {
	b.holds.changing.Lock()
	defer b.holds.changing.Unlock()
	h := b.Hold(name)
	switch {
	case h == nil:
		return fmt.Errorf("there is no mirror %q", name)
	case !h.Orphaned():
		return fmt.Errorf("the mirror %q is in the configuration: remove it there and reload first", name)
	}
	c, err := b.store.Write(ctx, state.Op{Key: holdPrefix + name})
	if err := await(ctx, c, err); err != nil {
		return err
	}
	b.holds.mu.Lock()
	b.holds.list = slices.DeleteFunc(slices.Clone(b.holds.list), func(other *Hold) bool { return other == h })
	var ops []state.Op
	for p := range h.progress {
		ops = append(ops, state.Op{Key: h.positionKey(p)})
	}
	b.holds.mu.Unlock()
	signal(b.upkeep.kick)
	return b.writeAll(ctx, ops)
}

// forgetPositions drops every mirror's place in a deleted topic.
func (b *Broker) forgetPositions(ctx context.Context, t *Topic) {
	var ops []state.Op
	b.holds.mu.Lock()
	for _, h := range b.holds.list {
		delete(h.refused, t)
		for _, p := range t.Partitions() {
			delete(h.pins, p)
			if _, known := h.progress[p]; known {
				delete(h.progress, p)
				ops = append(ops, state.Op{Key: h.positionKey(p)})
			}
		}
	}
	b.holds.mu.Unlock()
	_ = b.writeAll(ctx, ops) // the next start drops what stays
}

func (hs *holds) cover(t *Topic) bool {
	return slices.ContainsFunc(hs.all(), func(h *Hold) bool { return h.Covers(t) })
}

// owedFrom returns the first offset of p that some mirror is owed.
func (hs *holds) owedFrom(p *Partition) int64 { return max(hs.deliveredTo(p), p.LogStart()) }

// deliveredTo returns the slowest mirror's stored position, whatever this node has dropped since.
func (hs *holds) deliveredTo(p *Partition) int64 {
	delivered := int64(nothingOwed)
	for _, h := range hs.all() {
		if h.Covers(p.topic) {
			at, _ := h.place(p)
			delivered = min(delivered, at.position)
		}
	}
	return delivered
}

// pinned reports whether a mirror, on any node, is sending any of the offsets from base to end.
func (hs *holds) pinned(p *Partition, base, end int64) bool {
	return slices.ContainsFunc(hs.all(), func(h *Hold) bool {
		if h.Orphaned() || !h.Covers(p.topic) {
			return false
		}
		at, _ := h.place(p)
		hs.mu.Lock()
		defer hs.mu.Unlock()
		return max(at.position, base) < min(max(at.pinned, h.pins[p]), end)
	})
}

func (hs *holds) refuse(t *Topic) bool {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	return slices.ContainsFunc(hs.list, func(h *Hold) bool {
		_, refused := h.refused[t]
		return refused
	})
}

// loadHolds joins the mirrors of the configuration with those that the state remembers.
func (b *Broker) loadHolds() error {
	b.holds.noted = make(chan struct{}, 1)
	byName := make(map[string]*Hold)
	add := func(spec HoldSpec, orphaned bool) {
		h := b.newHold(spec)
		h.orphaned.Store(orphaned)
		byName[spec.Name] = h
		b.holds.list = append(b.holds.list, h)
	}
	changed := make(map[*Hold][]string)
	for _, spec := range b.opts.Mirrors {
		add(spec, false)
		op := state.Op{Key: holdPrefix + spec.Name, Value: encode(spec)}
		if stored, err := b.store.Get(op.Key); err != nil {
			return err
		} else if !slices.Equal(stored, op.Value) {
			b.stale = append(b.stale, op)
			if before := new(HoldSpec); json.Unmarshal(stored, before) == nil {
				changed[byName[spec.Name]] = before.Topics
			}
		}
	}
	err := b.store.Scan(holdPrefix, func(_ string, value []byte) error {
		var spec HoldSpec
		if err := json.Unmarshal(value, &spec); err != nil || byName[spec.Name] != nil {
			return err
		}
		b.warnOfOrphan(spec.Name)
		add(spec, true)
		return nil
	})
	if err != nil {
		return err
	}
	slices.SortFunc(b.holds.list, byHoldName)
	if err := b.loadPositions(byName); err != nil {
		return err
	}
	for h, globs := range changed {
		h.warnOfReleased(globs)
	}
	return nil
}

func (b *Broker) loadPositions(byName map[string]*Hold) error {
	partitions := b.partitionsByStateName()
	return b.store.Scan(positionPrefix, func(key string, value []byte) error {
		parts := append(strings.SplitN(key[len(positionPrefix):], "/", 3), "", "")
		p, h, numbers := partitions[parts[0]+"/"+parts[1]], byName[parts[2]], readVarints(value)
		if p == nil || h == nil || len(numbers) < 2 {
			b.stale = append(b.stale, state.Op{Key: key})
			return nil
		}
		at := progress{numbers[0], numbers[0] + numbers[1]}
		if end := p.LogEnd(); at.position > end {
			// Damage took the log's end, and new records will get these offsets.
			at = progress{end, end}
			b.stale = append(b.stale, h.positionOp(p, at))
		}
		h.progress[p] = at
		return nil
	})
}
