package peers

import (
	"fmt"
	"os"
	"strings"
)

// PeakRSS returns the most resident memory that a running process has had, in bytes.
// The figure that wait4 reports will not do: it starts at the size of the parent.
func PeakRSS(pid int) (int64, error) { return memoryFigure(pid, "VmHWM") }

// RSS returns the resident memory that a process has now, in bytes.
func RSS(pid int) (int64, error) { return memoryFigure(pid, "VmRSS") }

func memoryFigure(pid int, name string) (int64, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if err != nil {
		return 0, err
	}
	_, rest, _ := strings.Cut(string(status), name+":")
	var kib int64
	if _, err := fmt.Sscanf(rest, "%d kB", &kib); err != nil {
		return 0, fmt.Errorf("%s of process %d: %w", name, pid, err)
	}
	return kib << 10, nil
}
