package headroom

import (
	"runtime"
	"testing"
	"time"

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
