package simulation

import (
	"fmt"
	"math/rand/v2"
	"sync"
	"syscall"
	"time"

	"ferry/storage/vfs"
)

// image is a disk after a crash, with what was owed at that moment.
type image struct {
	disk  *vfs.Mem
	model *model
	story string // how it came about
}

// faults sees every call to a world's disk. It takes crash images, and fails calls.
type faults struct {
	world *world

	mu        sync.Mutex // also guards the world's model
	rng       *rand.Rand
	imageRate float64 // the share of changing calls before which an image is taken
	images    []image
	paused    bool
	ever      bool

	skip, count int // after skip calls, fail count of them
	only        vfs.Op
	until       time.Time
	err         error
}

func (f *faults) hook(op vfs.Op, path string) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if drop := f.world.plan.dropSync; drop != nil && drop(op, path) {
		return vfs.ErrSkipSync
	}
	if f.paused {
		return nil
	}
	if op.Mutates() && f.world.log != nil {
		f.world.trace("%s %s", op, path)
	}
	if op.Mutates() && f.rng.Float64() < f.imageRate {
		f.capture(fmt.Sprint("before ", op, " ", path))
	}
	if f.count == 0 || (f.only != "" && op != f.only) || time.Now().After(f.until) {
		return nil
	}
	if f.skip--; f.skip >= 0 {
		return nil
	}
	f.count--
	f.ever = true
	f.world.trace("%s %s fails", op, path)
	f.world.tally.failedCalls.Add(1)
	if op.Mutates() {
		return f.err
	}
	return syscall.EIO
}

// capture needs f.mu.
func (f *faults) capture(when string) {
	w := f.world
	im := image{model: w.model.clone()}
	if f.rng.IntN(4) == 0 {
		im.disk, im.story = w.disk.Kill(), fmt.Sprintf("%s\nkilled in step %d, %s", w.story, w.step.Load(), when)
	} else {
		im.disk, im.story = w.disk.Crash(f.rng), fmt.Sprintf("%s\npower lost in step %d, %s", w.story, w.step.Load(), when)
	}
	f.images = append(f.images, im)
}

// take returns the images so far, and perhaps one of this very moment.
func (f *faults) take(chance float64) []image {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.rng.Float64() < chance {
		f.capture("at its end")
	}
	images := f.images
	f.images = nil
	return images
}

// arm fails some of the coming calls, of one kind or of any.
func (f *faults) arm(within int) {
	w := f.world
	f.mu.Lock()
	defer f.mu.Unlock()
	f.only = pick(w, "", "", vfs.OpSync, vfs.OpSync, vfs.OpWrite, vfs.OpSyncDir, vfs.OpRename, vfs.OpRemove)
	f.skip, f.count = w.rng.IntN(within), pick(w, 1, 1, 2, 8)
	if f.only != "" {
		f.skip /= 6
	}
	f.until, f.err = time.Now().Add(time.Minute), pick[error](w, syscall.EIO, syscall.EIO, syscall.ENOSPC)
}

func (f *faults) heal() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.count = 0
	f.world.disk.SetCapacity(diskBytes)
}

func (f *faults) pause(paused bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.paused = paused
}

func (f *faults) happened() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.ever
}

// armFault fails calls, or lets another program fill the disk for a while.
func (w *world) armFault() error {
	switch {
	case w.plan.squeezes && w.rng.IntN(2) == 0:
		w.trace("the disk fills")
		w.disk.SetCapacity(w.disk.Counters().Used + pick[int64](w, 0, 0, 8<<10, 100<<10))
		time.AfterFunc(20*time.Second, func() { w.disk.SetCapacity(diskBytes) })
	case w.plan.failures:
		w.faults.arm(40)
	}
	return nil
}

func (f *faults) setImageRate(rate float64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.imageRate = rate
}
