package mirror

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"ferry/broker"
	"ferry/internal/clock"
	"ferry/storage/state"
)

const (
	// lazyWrite is how long progress may wait for an intent to share its write with. Progress that a
	// crash forgets costs a resend, which upstream discards.
	lazyWrite = 2 * time.Second
	// faultPoll is how often a wait for the disk looks whether the disk has failed.
	faultPoll = 200 * time.Millisecond
)

// ledger gathers a mirror's positions and intents and writes them together, so that the end of one
// flight is never durable later than the start of the next.
type ledger struct {
	broker *broker.Broker
	hold   *broker.Hold
	lease  *broker.Lease // if set, the ledger is one partition's, and writes to the cluster's state
	failed atomic.Bool   // the last commit did not become durable

	writing chan struct{} // held while a write is handed to the broker; guards last
	last    *broker.Commit

	mu     sync.Mutex
	values map[string][]byte // nil deletes
	moves  map[*broker.Partition]broker.Move
	since  time.Time     // when the oldest of them was staged; zero if there is none
	dirty  chan struct{} // tells writeLazily
}

func newLedger(b *broker.Broker, hold *broker.Hold) *ledger {
	return &ledger{
		broker: b, hold: hold, writing: make(chan struct{}, 1), dirty: make(chan struct{}, 1),
		values: map[string][]byte{}, moves: map[*broker.Partition]broker.Move{},
	}
}

// stage notes a value, and the moves that must be atomic with it, for the next write.
func (l *ledger) stage(key string, value []byte, moves ...broker.Move) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.values[key] = value
	for _, move := range moves {
		l.moves[move.Partition] = move
	}
	if l.since.IsZero() {
		l.since = time.Now()
		signal(l.dirty)
	}
}

// flushSoon has writeLazily write now, even if nothing is staged.
func (l *ledger) flushSoon() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.since.IsZero() {
		l.since = time.Now().Add(-lazyWrite)
		signal(l.dirty)
	}
}

// seal waits for a write that is under way, and allows no other. Writers' contexts must have ended.
func (l *ledger) seal() { l.writing <- struct{}{} }

// state is where the ledger's values can be read.
func (l *ledger) state() broker.State {
	if l.lease != nil {
		return l.lease.State()
	}
	return l.broker.State()
}

// commit makes all that is staged durable. It gives up if the disk fails meanwhile.
func (l *ledger) commit(ctx context.Context, hurry bool) error {
	if fault := l.broker.Fault(); fault != nil && l.failed.Load() {
		return fault
	}
	ctx, stop := untilFault(ctx, l.broker)
	defer stop()
	commit, err := l.write(ctx)
	if err == nil && commit != nil {
		if hurry || !l.broker.Ingesting() {
			commit.Hurry(1)
		}
		err = commit.Wait(ctx)
	}
	l.failed.Store(err != nil)
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// write hands what is staged to the broker. The commit also covers all earlier writes.
func (l *ledger) write(ctx context.Context) (*broker.Commit, error) {
	select {
	case l.writing <- struct{}{}:
		defer func() { <-l.writing }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	l.mu.Lock()
	values, moves := l.values, l.moves
	l.values, l.moves, l.since = map[string][]byte{}, map[*broker.Partition]broker.Move{}, time.Time{}
	l.mu.Unlock()

	if err := l.advance(ctx, slices.Collect(maps.Values(moves)), values); err != nil {
		l.putBack(values, moves)
		return nil, err
	}
	return l.last, nil
}

// advance makes one write, or several if one cannot hold everything. Commits finish in order, and
// any first part of positions, then deletions, then intents is safe to recover from.
func (l *ledger) advance(ctx context.Context, moves []broker.Move, values map[string][]byte) error {
	const overhead = 256 // more than a position, or the framing of a value, takes
	ops := make([]state.Op, 0, len(values))
	for key, value := range values {
		ops = append(ops, state.Op{Key: key, Value: value})
	}
	slices.SortFunc(ops, func(a, b state.Op) int {
		return cmp.Or(cmp.Compare(len(a.Value), len(b.Value)), cmp.Compare(a.Key, b.Key))
	})
	if l.lease != nil {
		return l.share(ctx, moves, ops)
	}
	for len(moves)+len(ops) > 0 {
		room := l.broker.State().MaxWrite()
		someMoves, someOps := min(len(moves), room/overhead), 0
		for room -= someMoves * overhead; someMoves == len(moves) && someOps < len(ops); someOps++ {
			if room -= len(ops[someOps].Key) + len(ops[someOps].Value) + overhead; room < 0 && someMoves+someOps > 0 {
				break
			}
		}
		commit, err := l.hold.Advance(ctx, moves[:someMoves], ops[:someOps]...)
		if err != nil {
			return err
		}
		l.last, moves, ops = commit, moves[someMoves:], ops[someOps:]
	}
	return nil
}

// share makes the one write that a partition's position and intent need.
func (l *ledger) share(ctx context.Context, moves []broker.Move, ops []state.Op) error {
	var move *broker.Move
	if len(moves) > 0 {
		move = &moves[0]
	}
	commit, err := l.lease.Advance(ctx, move, ops...)
	if commit != nil {
		l.last = commit
	}
	return err
}

// putBack returns what could not be written, under anything staged since.
func (l *ledger) putBack(values map[string][]byte, moves map[*broker.Partition]broker.Move) {
	l.mu.Lock()
	defer l.mu.Unlock()
	maps.Copy(values, l.values)
	maps.Copy(moves, l.moves)
	l.values, l.moves, l.since = values, moves, time.Now()
	signal(l.dirty)
}

// writeLazily writes what no commit has taken along in time. It has no timer while nothing is staged.
// Under a lease it also ends when a write has failed, since what the cluster has is then unknown.
func (l *ledger) writeLazily(ctx context.Context) {
	for ctx.Err() == nil {
		l.mu.Lock()
		since := l.since
		l.mu.Unlock()
		switch {
		case since.IsZero():
			select {
			case <-l.dirty:
			case <-ctx.Done():
			}
		case time.Since(since) < lazyWrite:
			clock.Sleep(ctx, lazyWrite-time.Since(since))
		case l.broker.Fault() != nil:
			clock.Sleep(ctx, lazyWrite)
		default:
			bounded, stop := untilFault(ctx, l.broker)
			commit, _ := l.write(bounded) // what fails is staged again
			if stop(); l.lease != nil && commit != nil && commit.Wait(ctx) != nil {
				clock.Sleep(ctx, lazyWrite)
				return
			}
		}
	}
}

// untilFault returns a context that ends, with the fault as its cause, when the disk is failing.
func untilFault(ctx context.Context, b *broker.Broker) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		for clock.Sleep(ctx, faultPoll) {
			if fault := b.Fault(); fault != nil {
				cancel(fault)
			}
		}
	}()
	return ctx, func() { cancel(nil) }
}

func signal(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}
