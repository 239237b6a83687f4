package main

import (
	"os"
	"runtime/debug"

	"ferry/configs"
)

// outsideGo is resident memory that Go's limit does not count: the binary's own pages and Badger's mapped files.
const outsideGo = 18 * configs.MiB

// softLimit aims the whole process at three quarters of memory_limit, which leaves the rest for
// the kernel's socket buffers and for the moments when the collector lags. Under a small limit
// that would starve the collector, so it gets a share that still fits the limit itself.
func softLimit(memoryLimit configs.Size) configs.Size {
	return max(memoryLimit/4*3-outsideGo, memoryLimit/16*7)
}

// limitMemory sets Go's soft memory limit, unless the operator has set GOMEMLIMIT.
func limitMemory(memoryLimit configs.Size) {
	disableHugePages()
	if os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(int64(softLimit(memoryLimit)))
	}
}
