package broker

import (
	"context"
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"ferry/storage"
)

const (
	upkeepEvery = time.Second
	// quietAfter is how long ingest must pause before the broker tidies up.
	quietAfter = 3 * time.Second
	// tidyBytes is the least that is worth a checkpoint of its own.
	tidyBytes = 128 << 10
)

// upkeep is the state of the work that keeps the log within its bounds.
type upkeep struct {
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
	kick    chan struct{}
	// turn lets one goroutine at a time remove or rewrite segments.
	turn chan struct{}
	// reporting lets one at a time report damage.
	reporting chan struct{}
	// full says that the last attempt to make room failed.
	full atomic.Bool
	// waiting counts the appends that need the turn, to which long work gives way.
	waiting atomic.Int32

	// Guarded by the turn.
	undeclared      []TopicSpec // topics of the configuration file that are still to be made
	journalReported bool
	gaveUp          time.Time
	fullLogged      time.Time
	fullShown       bool // the log's last word is that storage is full

	failedAt time.Time // the background goroutine's alone

	mu     sync.Mutex
	relief chan struct{} // closed when room has been made
}

func (u *upkeep) init() {
	u.ctx, u.cancel = context.WithCancel(context.Background())
	u.kick, u.turn, u.reporting = make(chan struct{}, 1), make(chan struct{}, 1), make(chan struct{}, 1)
}

func (u *upkeep) nextRelief() <-chan struct{} {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.relief == nil {
		u.relief = make(chan struct{})
	}
	return u.relief
}

func (u *upkeep) relieve() {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.relief != nil {
		close(u.relief)
		u.relief = nil
	}
}

// delivered notes that a mirror has moved on, which may be what a full store waits for.
func (u *upkeep) delivered() {
	if u.full.Load() {
		signal(u.kick)
	}
}

func (u *upkeep) takeTurn(ctx context.Context) error {
	select {
	case u.turn <- struct{}{}:
		return nil
	case <-u.ctx.Done():
		return ErrClosed
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (u *upkeep) endTurn() { <-u.turn }

func (b *Broker) startUpkeep() {
	if b.opts.ManualUpkeep {
		return
	}
	u := &b.upkeep
	u.running.Go(func() {
		ticker := time.NewTicker(upkeepEvery)
		defer ticker.Stop()
		for {
			kick, changed := u.kick, b.store.Changed()
			if err := b.Upkeep(u.ctx); err != nil {
				kick, changed = nil, nil // the failed attempt itself may have signalled them
				if u.ctx.Err() == nil && time.Since(u.failedAt) > logEvery {
					u.failedAt = time.Now()
					b.log.Warn("upkeep of the log failed; trying on", "error", err)
				}
			}
			select {
			case <-u.ctx.Done():
				return
			case <-ticker.C:
			case <-kick:
			case <-changed:
			}
		}
	})
}

// Upkeep runs one round of damage reports, retention, compaction and packing.
// It does and writes nothing unless something is due.
func (b *Broker) Upkeep(ctx context.Context) error {
	if b.Fault() != nil {
		return nil // every step needs the disk, and the store has said what is wrong
	}
	var errs []error
	run := func(step func(context.Context) error) {
		if err := b.upkeep.takeTurn(ctx); err != nil {
			errs = append(errs, err)
			return
		}
		defer b.upkeep.endTurn()
		if err := step(ctx); err != nil && !errors.Is(err, ErrUnknownTopic) && !errors.Is(err, errGaveWay) {
			errs = append(errs, err)
		}
	}
	run(b.finishPending)
	run(b.sealDue)
	run(b.keepHeadroom)
	for p := range b.catalog.Load().eachPartition {
		run(func(ctx context.Context) error { return b.tend(ctx, p) })
		if ctx.Err() != nil {
			break
		}
	}
	return errors.Join(errs...)
}

// errGaveWay ends long work when an append is waiting for room.
var errGaveWay = errors.New("gave way to an append")

// finishPending retries what an earlier fault or full disk left undone.
func (b *Broker) finishPending(ctx context.Context) error {
	u := &b.upkeep
	errs := []error{b.store.Purge(ctx), b.finishTruncations(ctx), b.reportNotesOfCluster(ctx)}
	if len(u.undeclared) > 0 {
		errs = append(errs, b.declareTopics(ctx, u.undeclared))
	}
	if b.store.Recovery().JournalDamaged && !u.journalReported {
		_, err := b.reportOwnGap(ctx, Gap{Partition: -1, Reason: reasonDamage,
			Detail: "the journal was damaged; if the gateway had lost power, its newest records may be missing"}, storage.Reserved)
		u.journalReported = err == nil
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

func (b *Broker) tend(ctx context.Context, p *Partition) error {
	if err := b.reportDamage(ctx, p); err != nil {
		return err
	}
	if err := b.remove(ctx, p, settledPrefix(b.expired(p, p.log.Segments()))); err != nil {
		return err
	}
	if p.topic.Settings().Compact {
		return b.compact(ctx, p, false)
	}
	return b.packBacklog(ctx, p)
}

// sealDue rolls the active segments whose time has come, and checkpoints if
// upkeep is waiting for any segment to leave the journal.
func (b *Broker) sealDue(ctx context.Context) error {
	quiet := b.store.Quiet() >= quietAfter
	checkpoint := quiet && b.store.Unsaved() >= tidyBytes
	var rolls []*Partition
	crowdedAt := b.earlyRollBytes()
	for p := range b.catalog.Load().eachPartition {
		segments := p.log.Segments()
		active := segments[len(segments)-1]
		expired := b.expired(p, segments)
		if active.Bytes > 0 && (len(expired) == len(segments) || active.Bytes >= crowdedAt || b.rollDue(p, active, quiet)) {
			rolls = append(rolls, p)
		}
		if len(settledPrefix(expired)) < len(expired) {
			checkpoint = true
		}
		if n := len(segments); n > 1 && !segments[n-2].Settled && (quiet || p.topic.Settings().Compact) {
			checkpoint = true
		}
	}
	if len(rolls) == 0 && !checkpoint {
		return nil
	}
	return b.seal(ctx, rolls)
}

// earlyRollBytes returns the size from which active segments roll because
// together they take a third of the space. Only whole segments can go, so with
// many partitions or little disk the newest records would otherwise go with the
// oldest, and a mirror's pin would hold its whole partition.
func (b *Broker) earlyRollBytes() int64 {
	var total, count int64
	for p := range b.catalog.Load().eachPartition {
		segments := p.log.Segments()
		if active := segments[len(segments)-1]; active.Bytes > 0 {
			total, count = total+active.Bytes, count+1
		}
	}
	if count == 0 || total <= b.space()/3 {
		return math.MaxInt64
	}
	return max(total/count/2, minPackBytes)
}

func (b *Broker) rollDue(p *Partition, active storage.Segment, quiet bool) bool {
	settings, age := p.topic.Settings(), b.Uptime()-active.Begun
	if settings.Compact {
		return age >= min(settings.SegmentAge, settings.MaxCompactionLag)
	}
	return age >= settings.SegmentAge || (quiet && !p.topic.internal() && active.LooseBytes >= tidyBytes && worthPacking(active))
}

// seal rolls partitions and checkpoints, which settles all their segments.
func (b *Broker) seal(ctx context.Context, partitions []*Partition) error {
	var errs []error
	for _, p := range partitions {
		_, err := b.store.Update(ctx, 2*storage.BatchOverhead, func(tx *storage.Tx) error { return tx.Roll(p.log) })
		errs = append(errs, err)
	}
	return errors.Join(append(errs, b.store.Checkpoint(ctx))...)
}
