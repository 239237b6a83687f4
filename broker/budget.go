package broker

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sync/semaphore"
)

var errOverBudget = errors.New("more than the whole memory budget")

// budgetFor is the share of the memory limit for data in flight. The rest goes
// to the program, the dedup window, open commits, codecs and garbage.
func budgetFor(memoryLimit int64) int { return int(min(memoryLimit*3/16, 1<<30)) }

// Budget is the memory that request bodies, in-flight messages, subscriber
// queues and mirror buffers share. Waiters are served in order, so never wait
// while holding a reservation.
type Budget struct {
	size int
	free *semaphore.Weighted
}

// NewBudget returns a budget of size bytes.
func NewBudget(size int) *Budget {
	return &Budget{size: size, free: semaphore.NewWeighted(int64(size))}
}

// Size returns the whole budget.
func (b *Budget) Size() int { return b.size }

// Reserve waits until n bytes are free and takes them.
func (b *Budget) Reserve(ctx context.Context, n int) error {
	if n > b.size {
		return fmt.Errorf("%w: %d bytes of %d", errOverBudget, n, b.size)
	}
	return b.free.Acquire(ctx, int64(n))
}

// TryReserve takes n bytes if they are free and nobody is waiting.
func (b *Budget) TryReserve(n int) bool { return b.free.TryAcquire(int64(n)) }

// Release gives n bytes back.
func (b *Budget) Release(n int) { b.free.Release(int64(n)) }
