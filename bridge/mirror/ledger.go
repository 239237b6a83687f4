package mirror

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"ferry/broker"
	"ferry/storage/state"
)

const (
	// lazyWrite is how long progress may wait for an intent to share its write with. Progress that a
	// crash forgets costs a resend, which upstream discards.
	lazyWrite = time.Second
	// faultPoll is how often a wait for the disk looks whether the disk has failed.
	faultPoll = 200 * time.Millisecond
)

// ledger gathers a mirror's positions and intents and writes them together, so that the end of one
// flight is never durable later than the start of the next.
type ledger struct {
	broker *broker.Broker
	hold   *broker.Hold
	failed atomic.Bool // the last commit did not become durable

	writing chan struct{} // held while a write is handed to the broker; guards last
	last    *broker.Commit

	mu     sync.Mutex
	values map[string][]byte // nil deletes
	moves  map[*broker.Partition]broker.Move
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
	signal(l.dirty)
}

// pin spares a partition's records up to end, also once a move that is already staged is written.
func (l *ledger) pin(p *broker.Partition, end int64) {
	l.mu.Lock()
	if move, staged := l.moves[p]; staged {
		move.PinnedTo = end
		l.moves[p] = move
	}
	l.mu.Unlock()
	l.hold.Pin(p, end)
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
	l.values, l.moves = map[string][]byte{}, map[*broker.Partition]broker.Move{}
	l.mu.Unlock()
	if len(values) == 0 && len(moves) == 0 {
		return l.last, nil
	}

	ops := make([]state.Op, 0, len(values))
	for _, key := range slices.Sorted(maps.Keys(values)) {
		ops = append(ops, state.Op{Key: key, Value: values[key]})
	}
	commit, err := l.hold.Advance(ctx, slices.Collect(maps.Values(moves)), ops...)
	if err != nil {
		l.putBack(values, moves)
		return nil, err
	}
	l.last = commit
	return commit, nil
}

// putBack returns what could not be written, under anything staged since.
func (l *ledger) putBack(values map[string][]byte, moves map[*broker.Partition]broker.Move) {
	l.mu.Lock()
	defer l.mu.Unlock()
	maps.Copy(values, l.values)
	maps.Copy(moves, l.moves)
	l.values, l.moves = values, moves
	signal(l.dirty)
}

// writeLazily writes what no commit has taken along. It sleeps while nothing is staged.
func (l *ledger) writeLazily(ctx context.Context) {
	for {
		select {
		case <-l.dirty:
		case <-ctx.Done():
			return
		}
		if !sleep(ctx, lazyWrite) {
			return
		}
		if l.broker.Fault() != nil {
			signal(l.dirty)
			continue
		}
		bounded, stop := untilFault(ctx, l.broker)
		_, err := l.write(bounded)
		stop()
		if errors.Is(err, broker.ErrClosed) {
			return
		}
	}
}

// untilFault returns a context that ends, with the fault as its cause, when the disk is failing.
func untilFault(ctx context.Context, b *broker.Broker) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		for sleep(ctx, faultPoll) {
			if fault := b.Fault(); fault != nil {
				cancel(fault)
			}
		}
	}()
	return ctx, func() { cancel(nil) }
}

func sleep(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-ctx.Done():
		return false
	}
}

func signal(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}
