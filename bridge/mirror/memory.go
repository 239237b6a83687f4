package mirror

import (
	"context"
	"sync/atomic"
	"time"

	"ferry/broker"
)

const (
	// The shares of the broker's budget: the uncompressed records of the one flight that is being
	// assembled, and the compressed batches of all mirrors that are on their way.
	assemblyShare = 8
	windowShare   = 8

	maxAssembly = 4 << 20
	minRead     = 64 << 10

	// budgetPatience bounds the wait for memory. Those who hold it may be waiting for disk space
	// that only a mirror can free, so after this a flight goes ahead within the shares above.
	budgetPatience = 2 * time.Second
	// bufferLife is how long the buffers are kept after the last flight that needed much of them.
	bufferLife = 2 * time.Second
)

// workshop lets all mirrors assemble one flight at a time.
type workshop struct {
	budget        *broker.Budget
	turn          chan struct{} // guards the rest
	read, records []byte
	tidy          *time.Timer
}

func newWorkshop(budget *broker.Budget) *workshop {
	w := &workshop{budget: budget, turn: make(chan struct{}, 1)}
	w.tidy = time.AfterFunc(bufferLife, func() {
		w.turn <- struct{}{}
		w.read, w.records = nil, nil
		<-w.turn
	})
	w.tidy.Stop()
	return w
}

func (w *workshop) maxRecords() int { return min(w.budget.Size()/assemblyShare, maxAssembly) }

// room is the memory that an assembly needs: for one read of the log, and for its records.
type room struct{ read, records int }

// use runs assemble with buffers of the given sizes. assemble returns how many bytes it goes on
// holding, which stay reserved until release is called.
func (w *workshop) use(ctx context.Context, size room, assemble func(read, records []byte) int) (release func(), err error) {
	select {
	case w.turn <- struct{}{}:
		defer func() { <-w.turn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	reserved := w.reserve(ctx, size.read+2*size.records) // the records, and their compressed copy
	w.read, w.records = resize(w.read, size.read), resize(w.records, size.records)
	kept := min(assemble(w.read, w.records), reserved)
	if 4*(size.read+size.records) > cap(w.read)+cap(w.records) {
		w.tidy.Reset(bufferLife)
	}
	w.budget.Release(reserved - kept)
	return func() { w.budget.Release(kept) }, nil
}

func (w *workshop) reserve(ctx context.Context, n int) int {
	n = min(n, w.budget.Size()/2)
	if w.budget.TryReserve(n) {
		return n
	}
	ctx, cancel := context.WithTimeout(ctx, budgetPatience)
	defer cancel()
	if w.budget.Reserve(ctx, n) != nil {
		return 0
	}
	return n
}

// outbox bounds the batches that are assembled and not yet written. The window alone would not,
// since it goes by estimates, and a batch has at least one record however large.
type outbox struct {
	limit atomic.Int64
	held  atomic.Int64
	turn  chan struct{}
	freed chan struct{}
}

func newOutbox() *outbox {
	return &outbox{turn: make(chan struct{}, 1), freed: make(chan struct{}, 1)}
}

func (o *outbox) setLimit(limit int) {
	o.limit.Store(int64(limit))
	signal(o.freed)
}

// admit waits until the outbox is under its limit, and then lets fill add to it.
func (o *outbox) admit(ctx context.Context, fill func() int) (remove func(), err error) {
	select {
	case o.turn <- struct{}{}:
		defer func() { <-o.turn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	for o.held.Load() >= o.limit.Load() {
		select {
		case <-o.freed:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	n := int64(fill())
	o.held.Add(n)
	return func() { o.held.Add(-n); signal(o.freed) }, nil
}

func resize(buf []byte, n int) []byte {
	if cap(buf) < n {
		return make([]byte, n, n+n/8) // flights differ a little in size
	}
	return buf[:n]
}
