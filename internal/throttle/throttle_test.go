package throttle

import (
	"slices"
	"testing"
	"time"
)

func TestGateOpensOnceAnInterval(t *testing.T) {
	var gate Gate
	var opened []time.Duration
	for _, now := range []time.Duration{0, 0, 9, 10, 15, 100, 109} {
		if gate.Allow(now, 10) {
			opened = append(opened, now)
		}
	}
	if !slices.Equal(opened, []time.Duration{0, 10, 100}) {
		t.Errorf("opened at %d", opened)
	}
}
