//go:build !linux

package admin

import (
	"os"
	"time"

	"github.com/shirou/gopsutil/v3/process"
)

// CPUTime is the processor time that this process has used.
func CPUTime() time.Duration {
	times, err := (&process.Process{Pid: int32(os.Getpid())}).Times()
	if err != nil {
		return 0
	}
	return time.Duration((times.User + times.System) * float64(time.Second))
}

// DeviceWritten is known only on Linux.
func DeviceWritten(string) (bytes int64, known bool) { return 0, false }

// BlocksMoved is known only on Linux.
func BlocksMoved() int64 { return 0 }
