package main

import (
	"runtime"
	"testing"

	"ferry/configs"
)

func TestSoftLimitLeavesRoomForGarbageWithinTheMemoryLimit(t *testing.T) {
	const mib = configs.MiB
	for live, want := range map[configs.Size]configs.Size{4 * mib: 28 * mib, 24 * mib: 37 * mib, 60 * mib: 44 * mib} {
		if got := fittedLimit(64*mib, heap{live: live, overhead: 6 * mib}); got != want {
			t.Errorf("with %v live: got %v, want %v", live, got, want)
		}
	}
}

func TestEachCollectionIsFollowed(t *testing.T) {
	followed := make(chan heap, 1)
	afterEachCollection(func() {
		select {
		case followed <- measureHeap():
		default:
		}
	})
	for seen := 0; seen < 3; {
		runtime.GC()
		select {
		case h := <-followed:
			if seen++; h.live <= 0 || h.overhead <= 0 {
				t.Fatalf("measured %+v", h)
			}
		default:
		}
	}
}
