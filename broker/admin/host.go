package admin

import (
	"context"
	"os"
	"runtime"

	"github.com/shirou/gopsutil/v3/disk"
	"github.com/shirou/gopsutil/v3/host"
	"github.com/shirou/gopsutil/v3/load"
	"github.com/shirou/gopsutil/v3/mem"
	"github.com/shirou/gopsutil/v3/process"
)

// Host describes the machine. What the system does not tell is left out.
type Host struct {
	Cores                int      `json:"cores"`
	Load                 *float64 `json:"load,omitempty"` // over a minute
	MemoryBytes          int64    `json:"memory_bytes,omitempty"`
	MemoryAvailableBytes int64    `json:"memory_available_bytes,omitempty"`
	// The file system that holds the data folder.
	DiskBytes     int64 `json:"disk_bytes,omitempty"`
	DiskFreeBytes int64 `json:"disk_free_bytes,omitempty"`
	// Celsius is the reading of Sensor, the hottest.
	Celsius *float64 `json:"celsius,omitempty"`
	Sensor  string   `json:"sensor,omitempty"`
}

// ReadHost measures the machine.
func ReadHost(ctx context.Context, dataDir string) Host {
	h := Host{Cores: runtime.NumCPU()}
	if average, err := load.AvgWithContext(ctx); err == nil {
		h.Load = &average.Load1
	}
	if memory, err := mem.VirtualMemoryWithContext(ctx); err == nil {
		h.MemoryBytes, h.MemoryAvailableBytes = int64(memory.Total), int64(memory.Available)
	}
	if usage, err := disk.UsageWithContext(ctx, dataDir); err == nil {
		h.DiskBytes, h.DiskFreeBytes = int64(usage.Total), int64(usage.Free)
	}
	sensors, _ := host.SensorsTemperaturesWithContext(ctx) // those that could be read come with the error
	for _, s := range sensors {
		// An input with nothing attached reads 127 degrees or more, or -128.
		if s.Temperature > -60 && s.Temperature < 125 && (h.Celsius == nil || s.Temperature > *h.Celsius) {
			h.Celsius, h.Sensor = &s.Temperature, s.SensorKey
		}
	}
	return h
}

// ResidentBytes is the memory that this process holds, or 0 where the system does not tell.
func ResidentBytes() int64 {
	memory, err := (&process.Process{Pid: int32(os.Getpid())}).MemoryInfo()
	if err != nil {
		return 0
	}
	return int64(memory.RSS)
}
