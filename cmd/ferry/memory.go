package main

import (
	"os"
	"runtime/debug"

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
	}
}
