package main

import (
	"runtime"
	"strings"
	"testing"
	"testing/fstest"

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

func TestTheLowestCapAboveTheProcessCounts(t *testing.T) {
	got := memoryCap(fstest.MapFS{
		"proc/self/cgroup":                 {Data: []byte("0::/pod/a/b\n")},
		"sys/fs/cgroup/pod/a/b/memory.max": {Data: []byte("max\n")},
		"sys/fs/cgroup/pod/a/memory.max":   {Data: []byte("134217728\n")},
		"sys/fs/cgroup/pod/memory.max":     {Data: []byte("67108864\n")},
	})
	if got != 64*configs.MiB {
		t.Errorf("got %v", got)
	}
}

func TestTheKernelsShareCountsOnlyUnderACap(t *testing.T) {
	const mib = configs.MiB
	for most, want := range map[configs.Size]configs.Size{noCap: 44 * mib, 64 * mib: 36 * mib, 128 * mib: 44 * mib} {
		if got := ceiling(64*mib, most, 20<<20); got != want {
			t.Errorf("under %v: got %v, want %v", most, got, want)
		}
	}
}

func TestBurstsGetWhatACapHasAboveTheLimit(t *testing.T) {
	const mib = configs.MiB
	for most, want := range map[configs.Size]configs.Size{noCap: 64 * mib, 64 * mib: 0, 96 * mib: 32 * mib} {
		if got := socketMargin(64*mib, most); got != int64(want) {
			t.Errorf("under %v: got %d, want %v", most, got, want)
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

func TestACapBelowTheLimitIsWarnedOf(t *testing.T) {
	for most, want := range map[string]string{"67108864\n": "kills this process at 64MiB", "134217728\n": "", "max\n": "", "": ""} {
		got := strings.Join(memoryCapWarnings(128*configs.MiB, memoryCap(fstest.MapFS{
			"proc/self/cgroup": {Data: []byte("1:cpu:/\n0::/system.slice/ferry.service\n")},
			"sys/fs/cgroup/system.slice/ferry.service/memory.max": {Data: []byte(most)},
		})), "")
		if !strings.Contains(got, want) || (got == "") != (want == "") {
			t.Errorf("a cap of %q gives %q", most, got)
		}
	}
}
