package main

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"strconv"
	"strings"

	"ferry/configs"
)

const (
	// outsideGo is resident memory that Go's limit does not count: the binary's own pages and Badger's mapped files.
	outsideGo = 20 * configs.MiB
	// minSoftLimit is what a busy gateway needs; with less, the collector runs all the time.
	minSoftLimit = 24 * configs.MiB
)

// softLimit aims the whole process at three quarters of memory_limit, which leaves the rest for
// the kernel's socket buffers and for the moments when the collector lags. GOGC keeps its default:
// under load this limit, not GOGC, sets the collector's pace.
func softLimit(memoryLimit configs.Size) configs.Size {
	return max(memoryLimit/4*3-outsideGo, minSoftLimit)
}

// limitMemory sets Go's soft memory limit, unless the operator has set GOMEMLIMIT.
func limitMemory(memoryLimit configs.Size) {
	disableHugePages()
	if os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(int64(softLimit(memoryLimit)))
		afterEachCollection(func() { refit(memoryLimit) })
	}
}

// refit follows a collection. A heap that has outgrown its share takes the room of the program's idle pages.
func refit(memoryLimit configs.Size) {
	limit := fittedLimit(memoryLimit, measureHeap())
	debug.SetMemoryLimit(int64(limit))
	if limit > softLimit(memoryLimit) {
		releaseProgramPages()
	}
}

// memoryCapWarnings catches a memory_limit that was raised without the cap of the process's control group.
func memoryCapWarnings(memoryLimit configs.Size, root fs.FS) []string {
	groups, _ := fs.ReadFile(root, "proc/self/cgroup") // without these files there is no cap to know of
	_, group, _ := strings.Cut("\n"+string(groups), "\n0::")
	text, _ := fs.ReadFile(root, path.Join("sys/fs/cgroup", strings.TrimSpace(group), "memory.max"))
	most, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	// The kernel rounds a cap down to whole pages.
	if err != nil || configs.Size(most+int64(os.Getpagesize())) > memoryLimit {
		return nil
	}
	return []string{fmt.Sprintf("memory_limit: is %v, but the kernel kills this process at %v; "+
		"raise MemoryMax with 'systemctl edit ferry', or the container's limit", memoryLimit, configs.Size(most))}
}

// heap is what Go holds after a collection.
type heap struct{ live, overhead configs.Size }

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
