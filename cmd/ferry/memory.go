package main

import (
	"fmt"
	"math"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"

	"ferry/configs"
	"ferry/internal/headroom"
	"ferry/internal/sockets"
)

const (
	// outsideGo is resident memory that Go's limit does not count: the binary's own pages and Badger's mapped files.
	outsideGo = 20 * configs.MiB
	// minSoftLimit is what a busy gateway needs; with less, the collector runs all the time.
	minSoftLimit = 24 * configs.MiB
	// cacheUnderCap is the page cache that a cap must leave: with less, the program is read from the card over and over.
	cacheUnderCap = 8 * configs.MiB
	// leastGarbage is the room that the collector needs, however short memory is.
	leastGarbage = 2 * configs.MiB
)

// softLimit aims the whole process at three quarters of memory_limit, which leaves the rest for
// the kernel's socket buffers and for the moments when the collector lags. GOGC keeps its default:
// under load this limit, not GOGC, sets the collector's pace.
func softLimit(memoryLimit configs.Size) configs.Size {
	return max(memoryLimit/4*3-outsideGo, minSoftLimit)
}

// socketLimit is the share of memory_limit for what the kernel holds of clients' bytes.
func socketLimit(memoryLimit configs.Size) int { return int(min(memoryLimit/8, configs.GiB)) }

// socketMargin is what a burst may fill beyond that: all that a cap has above memory_limit.
func socketMargin(memoryLimit, most configs.Size) int64 {
	if most == noCap {
		return int64(memoryLimit)
	}
	return int64(most - memoryLimit)
}

// limitMemory sets Go's soft memory limit, unless the operator has set GOMEMLIMIT.
func limitMemory(memoryLimit, most configs.Size, pool *sockets.Pool) {
	disableHugePages()
	pool.SetMargin(socketMargin(memoryLimit, most), most != noCap)
	if os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(int64(softLimit(memoryLimit)))
		afterEachCollection(func() { refit(memoryLimit, most, pool) })
	}
}

// refit follows a collection, and shares out what is left. A heap that has outgrown its share takes the room of the program's idle pages.
func refit(memoryLimit, most configs.Size, pool *sockets.Pool) {
	h := measureHeap()
	reserved, buffers := pool.KernelBytes()
	spare := int64(ceiling(memoryLimit, most, reserved) - h.least())
	headroom.Set(spare)
	if most == noCap && spare < int64(socketLimit(memoryLimit)) {
		// Nothing will kill the process, so a connection is not ended on an estimate alone.
		spare = max(spare, int64(memoryLimit/6*5-resident()))
	}
	pool.Fit(spare)
	limit := min(fittedLimit(memoryLimit, h), max(ceiling(memoryLimit, most, reserved+buffers), h.least()))
	debug.SetMemoryLimit(int64(limit))
	if limit > softLimit(memoryLimit) {
		releaseProgramPages()
	}
}

// ceiling is the most that Go may hold: by memory_limit, and by a cap that also counts the kernel's share.
func ceiling(memoryLimit, most configs.Size, kernel int64) configs.Size {
	if most == noCap {
		return memoryLimit - outsideGo
	}
	return min(memoryLimit-outsideGo, most-cacheUnderCap-configs.Size(kernel))
}

// resident is the process's memory with its program's pages, or a great deal if the system does not tell.
func resident() configs.Size {
	statm, _ := os.ReadFile("/proc/self/statm")
	var size, pages int64
	if _, err := fmt.Sscan(string(statm), &size, &pages); err != nil {
		return math.MaxInt64 / 2
	}
	return configs.Size(pages * int64(os.Getpagesize()))
}

// heap is what Go holds after a collection.
type heap struct{ live, overhead configs.Size }

// least is what Go cannot do with less than.
func (h heap) least() configs.Size { return h.overhead + h.live + leastGarbage }

func measureHeap() heap {
	samples := []metrics.Sample{
		{Name: "/gc/heap/live:bytes"}, {Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"},
		{Name: "/memory/classes/heap/free:bytes"}, {Name: "/memory/classes/heap/objects:bytes"},
	}
	metrics.Read(samples)
	size := func(i int) configs.Size { return configs.Size(samples[i].Value.Uint64()) }
	return heap{live: size(0), overhead: size(1) - size(2) - size(3) - size(4)}
}

// fittedLimit raises the soft limit, as far as memory_limit allows, when what is in use leaves no room for
// garbage. The collector would otherwise run without pause and take half of the CPU.
func fittedLimit(memoryLimit configs.Size, h heap) configs.Size {
	needed := h.overhead + h.live + h.live/4 + configs.MiB
	return max(softLimit(memoryLimit), min(needed, memoryLimit-outsideGo))
}

// afterEachCollection needs no timer, so an idle gateway is not woken for it.
func afterEachCollection(fn func()) {
	runtime.AddCleanup(new([32]byte), func(struct{}) {
		fn()
		afterEachCollection(fn)
	}, struct{}{})
}
