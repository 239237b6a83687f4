package group

import (
	"fmt"
	"runtime"
	"strings"
	"testing"
)

// BenchmarkMemoryAtTheLimits reports the heap of a machine whose every table is full.
func BenchmarkMemoryAtTheLimits(b *testing.B) {
	heap := func() float64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return float64(stats.HeapAlloc) / (1 << 20)
	}
	for b.Loop() {
		before := heap()
		w := newWorld(nil)
		anywhere := func(topic string, partition int32) (partitionID, string, bool) {
			return partitionID{partition: partition}, topic, true
		}
		for i := range w.limits.groups {
			id := fmt.Sprintf("%0255d", i)
			commit := CommitRequest{Group: id, Generation: -1}
			for p := range int32(w.limits.offsets / w.limits.groups) {
				commit.Offsets = append(commit.Offsets, Offset{Topic: "a", Partition: p, Metadata: strings.Repeat("m", 52)})
			}
			w.commit(commit, anywhere, false)
			for n := range 3 {
				c := w.client("c")
				c.request.Group, c.request.RequireKnownID = id, n == 2
				c.request.Protocols[0].Metadata = make([]byte, 980)
				c.join()
			}
			clear(w.unsaved)
		}
		b.ReportMetric(heap()-before, "MiB")
		if w.held.members != w.limits.members || w.held.offsets != w.limits.offsets || w.held.pending != w.limits.pending {
			b.Fatalf("holds only %+v", w.held)
		}
	}
}
