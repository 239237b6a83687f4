//go:build bench

package load

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"ferry/test/peers"
)

// CPUTime returns the user and system time that a process has had.
func CPUTime(t testing.TB, pid int) time.Duration {
	t.Helper()
	const scheduledTime = 2 // the clock that clock_getcpuclockid(3) gives
	var spent unix.Timespec
	if err := unix.ClockGettime(int32(^pid<<3|scheduledTime), &spent); err != nil {
		t.Fatalf("the CPU time of process %d: %v", pid, err)
	}
	return time.Duration(spent.Nano())
}

// PeakMiB returns the most resident memory that a process has had.
func PeakMiB(t testing.TB, pid int) float64 { return inMiB(t, peers.PeakRSS, pid) }

// ResidentMiB returns the resident memory that a process has now.
func ResidentMiB(t testing.TB, pid int) float64 { return inMiB(t, peers.RSS, pid) }

func inMiB(t testing.TB, measure func(pid int) (int64, error), pid int) float64 {
	t.Helper()
	bytes, err := measure(pid)
	if err != nil {
		t.Fatal(err)
	}
	return float64(bytes) / (1 << 20)
}
