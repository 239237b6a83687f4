package broker

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"ferry/storage"
)

const (
	// slackBytes is room made beyond an append's size, for the page that each
	// of its segments rounds up to and for their indexes.
	slackBytes = 64 << 10
	// giveUpFor spares a full store a search for room at every append.
	giveUpFor = 100 * time.Millisecond
)

// patienceForRoom bounds how long an append waits for room to be made.
var patienceForRoom = 20 * time.Second

// victim is a segment that could go to make room.
type victim struct {
	storage.Segment
	partition *Partition
	rank      int // lower goes first; then the older
}

// makeRoom frees space for an append that met ErrFull, and says whether to try it again.
func (b *Broker) makeRoom(ctx context.Context, size int64, claim storage.Claim) bool {
	u := &b.upkeep
	ctx, cancel := context.WithTimeout(ctx, patienceForRoom)
	defer cancel()
	u.waiting.Add(1)
	err := u.takeTurn(ctx)
	u.waiting.Add(-1)
	if err != nil {
		return false
	}
	// The work is not the caller's to interrupt, so it goes on if the caller leaves.
	done := make(chan bool, 1)
	go func() {
		defer u.endTurn()
		done <- b.findRoom(size+slackBytes, claim)
	}()
	select {
	case found := <-done:
		return found
	case <-ctx.Done():
		return false
	}
}

func (b *Broker) findRoom(need int64, claim storage.Claim) bool {
	u := &b.upkeep
	if claim == storage.Reserved {
		need -= b.store.Usage().Reserve
	}
	enough := func() bool { return b.store.Usage().Room >= need }
	if !enough() && (claim == storage.Reserved || u.gaveUp.IsZero() || time.Since(u.gaveUp) >= giveUpFor || b.opts.ManualUpkeep) {
		err := b.reclaim(u.ctx, need, claim)
		if err != nil && u.ctx.Err() == nil {
			b.log.Debug("could not make room", "error", err)
		}
		if !enough() {
			u.gaveUp = time.Now()
		}
	}
	found := enough()
	if claim == storage.Ingest {
		b.noteFull(!found)
	}
	return found
}

func (b *Broker) noteFull(full bool) {
	u := &b.upkeep
	if !full {
		u.relieve()
	}
	if u.full.Swap(full) == full || (full && time.Since(u.fullLogged) < logEvery) || (!full && !u.fullShown) {
		return
	}
	if u.fullShown = full; !full {
		b.log.Info("storage has room again")
		return
	}
	u.fullLogged = time.Now()
	limit := "storage.max_bytes"
	if b.store.Usage().DiskFull {
		limit = "storage.min_free"
	}
	b.log.Warn("storage is full, so new records are refused until there is room", "limit", limit)
}

// space is what the logs can have, within max_bytes and on this disk.
func (b *Broker) space() int64 {
	usage := b.store.Usage()
	return usage.Logs + usage.Room
}

// headroom is the room that upkeep keeps ahead of ingest, so that appends rarely wait for it.
func (b *Broker) headroom() int64 {
	return min(2*b.store.SegmentBytes(), max(b.space()/8, 2*slackBytes))
}

// keepHeadroom trims what is delivered as space runs low, and holds back topics that upstream refuses.
func (b *Broker) keepHeadroom(ctx context.Context) error {
	b.markCrowding()
	err := b.trimDelivered(ctx, b.headroom(), b.upkeep.full.Load(), storage.Ingest)
	if b.upkeep.full.Load() && b.store.Usage().Room >= b.headroom()/2 {
		b.noteFull(false)
	}
	return err
}

// markCrowding refuses the topics that upstream refuses once they take half of the space.
func (b *Broker) markCrowding() {
	var refused []*Topic
	var size int64
	for _, t := range b.Topics() {
		if b.opts.DropOldest || ownTopic(t.name) || !b.holds.refuse(t) {
			t.crowding.Store(false)
			continue
		}
		refused = append(refused, t)
		for _, p := range t.Partitions() {
			owed := b.holds.owedFrom(p)
			for _, seg := range p.log.Segments() {
				if seg.End > owed {
					size += seg.Allocated
				}
			}
		}
	}
	crowding := size > b.space()/2
	for _, t := range refused {
		if !t.crowding.Swap(crowding) && crowding {
			b.log.Warn("a topic that upstream refuses has had its share of the disk, and is refused here too", "topic", t.name)
		}
	}
}

// reclaim tries each way of making room in turn, the harmless ones first.
func (b *Broker) reclaim(ctx context.Context, need int64, claim storage.Claim) error {
	headroom := b.headroom()
	lacks := func(want int64) bool { return b.store.Usage().Room < want }
	err := b.trimDelivered(ctx, need+headroom, true, claim)
	if lacks(need) {
		// Rewriting is slow, so an append waits for no more than it needs. Upkeep does the rest.
		err = errors.Join(err, b.shrink(ctx, need, false))
	}
	if !lacks(need) {
		return err
	}
	// Sealing costs a checkpoint, so it must buy some time before the next.
	err = errors.Join(err, b.shrink(ctx, need+headroom/4, true))
	if b.opts.DropOldest && lacks(need+headroom/8) {
		err = errors.Join(err, b.dropOwed(ctx, need+headroom/4))
	}
	return err
}

// pick returns the first of victims that together give the wanted room. When
// another program has filled the disk beyond anything that they could cure,
// it returns none: their records would go for nothing.
func (b *Broker) pick(victims []victim, want int64) []victim {
	usage := b.store.Usage()
	slices.SortStableFunc(victims, func(a, b victim) int {
		return cmp.Or(cmp.Compare(a.rank, b.rank), cmp.Compare(a.Touched, b.Touched))
	})
	room := usage.Room
	for i, v := range victims {
		if room >= want {
			return victims[:i]
		}
		room += v.Allocated
	}
	if usage.DiskFull && room < slackBytes {
		return nil
	}
	return victims
}

// trimDelivered removes the oldest segments that no mirror is owed. If urgent,
// it seals those that are not settled yet.
func (b *Broker) trimDelivered(ctx context.Context, want int64, urgent bool, claim storage.Claim) error {
	if b.store.Usage().Room >= want {
		return nil
	}
	victims, err := b.settle(ctx, urgent, func() []victim { return b.pick(b.delivered(claim), want) })
	for p, segments := range victims {
		err = errors.Join(err, b.reportDamage(ctx, p), b.remove(ctx, p, settledPrefix(segments)))
	}
	return err
}

// delivered lists what may go for space. Dead letters go last, and only for newer ones.
func (b *Broker) delivered(claim storage.Claim) (victims []victim) {
	for p := range b.catalog.Load().eachPartition {
		spared, rank := p.topic.internal() || p.topic.Settings().Compact, 0
		if p.topic.name == TopicDeadLetters {
			spared, rank = claim == storage.Ingest, 1
		}
		limit := b.keptFrom(p)
		if spared {
			limit = p.LogStart()
		}
		var touched time.Duration
		for _, seg := range p.log.Segments() {
			if seg.End > limit || (seg.Active && seg.Bytes == 0) {
				break
			}
			touched = max(touched, seg.Touched) // so that a partition's segments stay in order
			seg.Touched = touched
			victims = append(victims, victim{seg, p, rank})
		}
	}
	return victims
}

// settle runs plan, and if urgent runs it again after sealing what it chose.
// It yields the chosen segments by partition.
func (b *Broker) settle(ctx context.Context, urgent bool, plan func() []victim) (func(func(*Partition, []storage.Segment) bool), error) {
	victims := plan()
	var err error
	if urgent && slices.ContainsFunc(victims, func(v victim) bool { return !v.Settled }) {
		var rolls []*Partition
		for _, v := range victims {
			if v.Active {
				rolls = append(rolls, v.partition)
			}
		}
		err = b.seal(ctx, rolls)
		victims = plan()
	}
	var order []*Partition
	chosen := make(map[*Partition][]storage.Segment)
	for _, v := range victims {
		if chosen[v.partition] == nil {
			order = append(order, v.partition)
		}
		chosen[v.partition] = append(chosen[v.partition], v.Segment)
	}
	return func(yield func(*Partition, []storage.Segment) bool) {
		for _, p := range order {
			if !yield(p, chosen[p]) {
				return
			}
		}
	}, err
}

// sealForRewrite settles whatever packing or compaction could shrink.
func (b *Broker) sealForRewrite(ctx context.Context) error {
	var rolls []*Partition
	unsettled := false
	for p := range b.catalog.Load().eachPartition {
		for _, seg := range p.log.Segments() {
			if seg.Settled || p.topic.internal() {
				continue
			}
			unsettled = unsettled || !seg.Active
			if seg.Active && (worthPacking(seg) || (p.topic.Settings().Compact && seg.Bytes >= tidyBytes)) {
				rolls = append(rolls, p)
			}
		}
	}
	if !unsettled && len(rolls) == 0 {
		return nil
	}
	return b.seal(ctx, rolls)
}

// shrink packs and compacts settled segments until there is the wanted room.
// If urgent, it seals the others first.
func (b *Broker) shrink(ctx context.Context, want int64, urgent bool) error {
	if usage := b.store.Usage(); usage.DiskFull && usage.Room+usage.Logs < slackBytes {
		return nil
	}
	var errs []error
	if urgent {
		errs = append(errs, b.sealForRewrite(ctx))
	}
	enough := func() bool { return b.store.Usage().Room >= want }
	for p := range b.catalog.Load().eachPartition {
		switch {
		case enough():
		case p.topic.Settings().Compact:
			errs = append(errs, b.compact(ctx, p, true))
		default:
			errs = append(errs, b.pack(ctx, p, func(storage.Segment) bool { return !enough() }))
		}
	}
	return errors.Join(errs...)
}

// dropOwed drops the oldest segments that mirrors are owed, and reports each
// in the commit that removes it.
func (b *Broker) dropOwed(ctx context.Context, want int64) error {
	gaps, err := b.gapsTopic(ctx)
	if err != nil {
		return err
	}
	victims, err := b.settle(ctx, true, func() []victim { return b.pick(b.droppable(), want) })
	for p, segments := range victims {
		err = errors.Join(err, b.reportDamage(ctx, p))
		for _, seg := range settledPrefix(segments) {
			err = errors.Join(err, b.drop(ctx, gaps, p, seg))
		}
	}
	return err
}

// droppable lists what drop_oldest may take, the topics that upstream refuses first.
func (b *Broker) droppable() (victims []victim) {
	for p := range b.catalog.Load().eachPartition {
		if p.topic.internal() || ownTopic(p.topic.name) || p.topic.Settings().Compact {
			continue
		}
		rank := 1
		if b.holds.refuse(p.topic) {
			rank = 0
		}
		for _, seg := range p.log.Segments() {
			if seg.Bytes > 0 && seg.End <= p.replicatedEnd() && !b.holds.pinned(p, seg.Base, seg.End) {
				victims = append(victims, victim{seg, p, rank})
			}
		}
	}
	return victims
}

func (b *Broker) drop(ctx context.Context, gaps *Topic, p *Partition, seg storage.Segment) error {
	b.holds.dropping.Lock()
	defer b.holds.dropping.Unlock()
	if b.holds.pinned(p, seg.Base, seg.End) {
		return nil
	}
	var lost []Gap
	if from := max(seg.Base, b.holds.owedFrom(p)); from < seg.End {
		gap := p.gap(from, seg.End, reasonOverflow, "storage was full")
		if from == seg.Base && seg.Records > 0 {
			gap.Records = seg.Records
		}
		lost = append(lost, gap)
	}
	err := p.log.Remove(ctx, []storage.Segment{seg}, maxGapBytes, func(tx *storage.Tx) error { return b.appendGaps(tx, gaps, lost, storage.Freeing) })
	if err == nil {
		b.noteGaps(lost)
	}
	return err
}
