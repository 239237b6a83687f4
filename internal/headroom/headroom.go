// Package headroom tells the parts of the gateway how much memory the process has left. Each has a
// bound of its own, but those are made for one trouble at a time, and together exceed the limit.
package headroom

import (
	"context"
	"math"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"ferry/internal/throttle"
)

const (
	// Below tight bytes of headroom, large buffers count tightWeight times against their bounds.
	tight       = 6 << 20
	tightWeight = 3

	// plenty is the headroom of a process that nobody measures.
	plenty = math.MaxInt64 / 2

	recountInterval = time.Second
)

var (
	left     atomic.Int64
	nextSet  atomic.Pointer[chan struct{}]
	recounts throttle.Gate
	start    = time.Now()
)

func init() {
	left.Store(plenty)
	nextSet.Store(new(make(chan struct{})))
}

// Set publishes what a garbage collection has found. It may be negative.
func Set(bytes int64) {
	left.Store(bytes)
	close(*nextSet.Swap(new(make(chan struct{}))))
}

// Take claims bytes until the next Set, if they are left.
func Take(bytes int) bool {
	if left.Add(-int64(bytes)) >= 0 {
		return true
	}
	left.Add(int64(bytes))
	Recount()
	return false
}

// Pace is Take for work that goes ahead in any case. If too little is left it first waits for
// the next Set, so that a crowd takes memory no faster than it is counted and made room for.
func Pace(ctx context.Context, bytes int) {
	counted := *nextSet.Load()
	if Take(bytes) {
		return
	}
	select {
	case <-counted:
	case <-ctx.Done():
	case <-time.After(recountInterval):
	}
}

// Weigh returns what a buffer of size bytes is to count as, against a bound of most.
func Weigh(size, most int) int {
	if left.Load() >= tight {
		return size
	}
	return int(min(tightWeight*int64(size), int64(most)))
}

// Reweigh follows a wait for room. It gives back the weight of a shortage that has passed, and returns the rest.
func Reweigh(room *semaphore.Weighted, weight, size, most int) int {
	rest := min(weight, Weigh(size, most))
	if room.Release(int64(weight - rest)); rest > size {
		Recount()
	}
	return rest
}

// Recount brings on a collection, lest a shortage that is over be enforced until the next.
func Recount() {
	if recounts.Allow(max(time.Since(start), 0), recountInterval) {
		go runtime.GC()
	}
}
