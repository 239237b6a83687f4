package headroom

import (
	"runtime"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sync/semaphore"

	"ferry/internal/throttle"
)

func TestLargeBuffersWeighMoreWhenLittleIsLeft(t *testing.T) {
	defer Set(plenty)
	for _, c := range []struct{ left, size, want int }{{tight, 100, 100}, {tight - 1, 100, 300}, {-1, 400, 1000}} {
		if Set(int64(c.left)); Weigh(c.size, 1000) != c.want {
			t.Errorf("%+v: got %d", c, Weigh(c.size, 1000))
		}
	}
}

func TestTheWeightOfAShortageIsGivenBackWhenItHasPassed(t *testing.T) {
	defer Set(plenty)
	for left, want := range map[int64]int{0: 300, tight: 100} {
		room := semaphore.NewWeighted(300)
		room.TryAcquire(300)
		Set(left)
		if got := Reweigh(room, 300, 100, 300); got != want || !room.TryAcquire(int64(300-want)) || room.TryAcquire(1) {
			t.Errorf("with %d left the weight is %d, or the room does not agree", left, got)
		}
	}
}

func TestPaceWaitsForTheNextCountOnlyInAShortage(t *testing.T) {
	defer Set(plenty)
	defer nextSet.Store(nextSet.Load())
	synctest.Test(t, func(t *testing.T) {
		nextSet.Store(new(make(chan struct{})))
		Set(10)
		var passed atomic.Int32
		for range 3 {
			go func() { Pace(t.Context(), 10); passed.Add(1) }()
		}
		if synctest.Wait(); passed.Load() != 1 {
			t.Errorf("%d went ahead with room for one", passed.Load())
		}
		Set(0)
		if synctest.Wait(); passed.Load() != 3 {
			t.Errorf("%d went ahead after a count", passed.Load())
		}
	})
}

func TestARefusalTakesNothingAndBringsOnACollection(t *testing.T) {
	defer Set(plenty)
	collected := make(chan struct{})
	runtime.AddCleanup(new([32]byte), func(done chan struct{}) { close(done) }, collected)
	recounts = throttle.Gate{}
	Set(10)
	if !Take(6) || Take(6) || !Take(4) || Take(1) {
		t.Error("10 bytes were not shared out as 6 and 4")
	}
	select {
	case <-collected:
	case <-time.After(time.Minute):
		t.Error("no collection followed")
	}
}
