package broker

import (
	"context"
	"math"
	"slices"

	"ferry/storage/state"
)

// Lease is the right to move a mirror's position in one partition of a cluster. It lasts for one
// leader epoch, and its writes fail with ErrNotLeader afterwards.
type Lease struct {
	hold      *Hold
	partition *Partition
	epoch     int32
	state     State

	cleared int32 // Owed's: every partition has delivered what it took under a smaller partition count
	adopted int64 // Advance's: holds.followerGaps when it last looked for them
}

// place is a mirror's progress in one partition, as all nodes share it.
type place struct {
	progress
	epoch int32 // of the leader that wrote it
	// partitions is the topic's count as that leader knew it, and cuts are the increases that the position has yet to pass.
	partitions int32
	cuts       []cut
}

// cut says that the records before end were stored while the topic had so many partitions.
type cut struct {
	partitions int32
	end        int64
}

func (pl place) encode() []byte {
	value := appendVarints([]byte{stateVersion}, pl.position, max(0, pl.pinned-pl.position), int64(pl.epoch), int64(pl.partitions))
	for _, c := range pl.cuts {
		if c.end > pl.position {
			value = appendVarints(value, int64(c.partitions), c.end)
		}
	}
	return value
}

// cutAfter returns the first cut beyond an offset, or one that stands for the present count.
func (pl place) cutAfter(offset int64) cut {
	for _, c := range pl.cuts {
		if c.end > offset {
			return c
		}
	}
	return cut{pl.partitions, math.MaxInt64}
}

// place returns what the cluster has for p. Without that it returns this node's own progress,
// which is how a single node's positions reach the cluster that it founds.
func (h *Hold) place(p *Partition) (pl place, shared bool) {
	var numbers []int64
	if b := h.broker; b.Clustered() {
		value, _ := b.SharedState(Role{p, p.LeaderEpoch()}).Get(h.positionKey(p))
		numbers = readVarints(value)
	}
	if len(numbers) < 4 {
		h.broker.holds.mu.Lock()
		defer h.broker.holds.mu.Unlock()
		return place{progress: h.progress[p]}, false
	}
	pl = place{progress: progress{numbers[0], numbers[0] + numbers[1]}, epoch: int32(numbers[2]), partitions: int32(numbers[3])}
	for rest := numbers[4:]; len(rest) >= 2; rest = rest[2:] {
		pl.cuts = append(pl.cuts, cut{int32(rest[0]), rest[1]})
	}
	return pl, true
}

// Lease returns nil unless this node leads p in a cluster.
func (h *Hold) Lease(p *Partition) *Lease {
	r := p.replica
	if r == nil {
		return nil
	}
	r.mu.Lock()
	leads, epoch := r.leads.Load(), p.LeaderEpoch()
	r.mu.Unlock()
	if !leads {
		return nil
	}
	l := &Lease{hold: h, partition: p, epoch: epoch, state: h.broker.SharedState(Role{p, epoch}), adopted: -1}
	if pl, shared, _ := l.current(); shared {
		l.remember(pl)
	}
	return l
}

// Valid reports whether this node still leads the partition, in the lease's epoch.
func (l *Lease) Valid() bool { return l.partition.Leads() && l.partition.LeaderEpoch() == l.epoch }

// State returns the shared state that goes with the partition. It is written through Advance.
func (l *Lease) State() State { return l.state }

// Inherited returns the offset up to which the log is the one that the stored position was written
// for, and whether the cluster has a position at all.
func (l *Lease) Inherited() (end int64, shared bool) {
	pl, shared := l.hold.place(l.partition)
	_, end = l.partition.EpochEnd(pl.epoch)
	return end, shared
}

// current returns the stored place, brought up to date with the log and the topic.
func (l *Lease) current() (pl place, shared, stale bool) {
	p := l.partition
	pl, shared = l.hold.place(p)
	// If the log lost its tail, later records have taken those offsets.
	_, end := p.EpochEnd(pl.epoch)
	stale = !shared || pl.position > end || pl.position < p.LogStart()
	pl.position, pl.pinned = max(min(pl.position, end), p.LogStart()), min(pl.pinned, end)
	for i, c := range pl.cuts {
		pl.cuts[i].end, stale = min(c.end, end), stale || c.end > end
	}
	shape := p.topic.shape.Load()
	for _, e := range shape.expansions {
		if e.Partitions >= pl.partitions && int(p.index) < len(e.Ends) {
			pl.cuts = append(pl.cuts, cut{e.Partitions, min(e.Ends[p.index], p.LogEnd())})
		}
	}
	if count := int32(len(shape.partitions)); count > pl.partitions {
		pl.partitions, stale = count, true
	}
	pl.epoch = l.epoch
	return pl, shared, stale
}

// remember keeps the position for the report of a deleted topic, whose shared state goes first.
func (l *Lease) remember(pl place) {
	hs := &l.hold.broker.holds
	hs.mu.Lock()
	defer hs.mu.Unlock()
	if !l.partition.topic.Deleted() {
		l.hold.progress[l.partition] = progress{position: pl.position}
	}
}

// Owed is what a mirror may send of a partition now.
type Owed struct {
	From, To int64
	// Partitions is the topic's count when these records were stored.
	Partitions int32
	// Waiting says that there are records, behind those that other partitions took before an increase.
	Waiting bool
	// Stale says that other nodes need Advance to be called, even without a move.
	Stale bool
}

// Owed returns what follows the position, or an offset that the mirror has reached since.
func (l *Lease) Owed(reached int64) Owed {
	end := l.partition.HighWatermark() // read first, so that the cuts cover every record below it
	pl, _, stale := l.current()
	from := max(reached, pl.position)
	next := pl.cutAfter(from)
	owed := Owed{From: from, To: max(from, min(end, next.end)), Partitions: next.partitions, Stale: stale}
	if owed.To > from && next.partitions > l.cleared {
		if owed.Waiting = l.othersOwe(next.partitions); owed.Waiting {
			owed.To = from
		} else {
			l.cleared = next.partitions
		}
	}
	return owed
}

// othersOwe reports whether another partition may have records from before the topic had so many.
func (l *Lease) othersOwe(partitions int32) bool {
	t := l.partition.topic
	return slices.ContainsFunc(t.Partitions(), func(p *Partition) bool {
		if p == l.partition {
			return false
		}
		if pl, shared := l.hold.place(p); shared {
			return pl.cutAfter(pl.position).partitions < partitions
		}
		return slices.ContainsFunc(t.Expansions(), func(e Expansion) bool { return p.index < e.Partitions && e.Partitions < partitions })
	})
}

// Advance stores a move, if there is one, atomically with ops. The commit is nil if there is
// nothing to write. Calls must not overlap.
func (l *Lease) Advance(ctx context.Context, move *Move, ops ...state.Op) (*Commit, error) {
	h, p := l.hold, l.partition
	if !l.Valid() {
		return nil, p.notLeader()
	}
	pl, _, stale := l.current()
	moved := h.Covers(p.topic) && (move != nil || stale)
	if moved {
		from := pl.position
		if move != nil {
			pl.progress = progress{max(pl.position, move.Position), move.PinnedTo}
		}
		if err := l.reportLosses(ctx, from, pl.position); err != nil {
			return nil, err
		}
		ops = append(slices.Clip(ops), state.Op{Key: h.positionKey(p), Value: pl.encode()})
	}
	if len(ops) == 0 {
		return nil, nil
	}
	c, err := l.state.Write(ctx, ops...)
	if err == nil && moved {
		l.remember(pl)
		h.broker.upkeep.delivered()
	}
	return c, err
}

// reportLosses sees to it that the position passes no missing record unreported.
func (l *Lease) reportLosses(ctx context.Context, from, to int64) error {
	b, p := l.hold.broker, l.partition
	if noted := b.holds.followerGaps.Load(); noted != l.adopted {
		stored, _ := l.hold.place(p)
		if err := b.adoptGaps(ctx, p, min(from, stored.position)); err != nil {
			return err
		}
		l.adopted = noted
	}
	// A read stops at damage that another replica can make good, so what the mirror has read past is lost.
	return b.reportDamageBefore(ctx, p, to)
}

// Forget deletes the position, and with it the mirror's other keys.
func (l *Lease) Forget(ctx context.Context, keys ...string) error {
	ops := []state.Op{{Key: l.hold.positionKey(l.partition)}}
	for _, key := range keys {
		ops = append(ops, state.Op{Key: key})
	}
	c, err := l.state.Write(ctx, ops...)
	return await(ctx, c, err)
}
