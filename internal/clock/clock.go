// Package clock keeps the wall clock, which a gateway cannot trust, apart from
// elapsed time, which it can.
package clock

import (
	"context"
	"sync"
	"time"
)

// Clock tells the date and the time elapsed.
type Clock interface {
	// Now is the wall clock. It may step in either direction, so it only
	// stamps records and never decides an expiry.
	Now() time.Time
	// Mono is the time since an arbitrary moment in this process. It never steps.
	Mono() time.Duration
}

// System is the machine's clock.
var System Clock = system{started: time.Now()}

type system struct{ started time.Time }

func (system) Now() time.Time        { return time.Now() }
func (s system) Mono() time.Duration { return time.Since(s.started) }

// Sleep waits for d on the machine's clock. It returns false if ctx ends first.
func Sleep(ctx context.Context, d time.Duration) bool {
	// In a synctest bubble a timer that is already due fires on its maker's thread,
	// and two of those at once crash Go 1.26's race detector.
	if d <= 0 {
		return ctx.Err() == nil
	}
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-ctx.Done():
		return false
	}
}

// Fake is a clock that moves only when a test moves it.
type Fake struct {
	mu   sync.Mutex
	wall time.Time
	mono time.Duration
}

// NewFake returns a clock that shows wall.
func NewFake(wall time.Time) *Fake { return &Fake{wall: wall.Round(0)} }

// Now implements Clock.
func (f *Fake) Now() time.Time {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.wall
}

// Mono implements Clock.
func (f *Fake) Mono() time.Duration {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.mono
}

// Advance lets d pass.
func (f *Fake) Advance(d time.Duration) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.wall = f.wall.Add(d)
	f.mono += d
}

// Step sets the wall clock forward or back by d while no time passes.
func (f *Fake) Step(d time.Duration) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.wall = f.wall.Add(d)
}
