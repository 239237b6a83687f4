// Package headroom tells the parts of the gateway how much memory the process has left. Each has a
// bound of its own, but those are made for one trouble at a time, and together exceed the limit.
package headroom

import (
	"math"
	"runtime"
	"sync/atomic"
	"time"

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
	recounts throttle.Gate
	start    = time.Now()
)

func init() { left.Store(plenty) }

// Set publishes what a garbage collection has found. It may be negative.
func Set(bytes int64) { left.Store(bytes) }

// Take claims bytes until the next Set, if they are left.
func Take(bytes int) bool {
	if left.Add(-int64(bytes)) >= 0 {
		return true
	}
	left.Add(int64(bytes))
	Recount()
	return false
}

// Weigh returns what a buffer of size bytes is to count as, against a bound of most.
func Weigh(size, most int) int {
	if left.Load() >= tight {
		return size
	}
	return int(min(tightWeight*int64(size), int64(most)))
}

// Recount brings on a collection, lest a shortage that is over be enforced until the next.
func Recount() {
	if recounts.Allow(max(time.Since(start), 0), recountInterval) {
		go runtime.GC()
	}
}
