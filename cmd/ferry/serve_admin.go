package main

import (
	"context"
	"os"
	"time"

	"github.com/shirou/gopsutil/v3/process"
)

// processStatus is the "process" section of /api/status.
type processStatus struct {
	Version          string              `json:"version"`
	Node             string              `json:"node"`
	PID              int                 `json:"pid"`
	UptimeSeconds    int64               `json:"uptime_seconds"`
	Listeners        map[string][]string `json:"listeners"`
	MemoryBytes      int64               `json:"memory_bytes"` // resident; 0 where the system does not tell
	MemoryLimitBytes int64               `json:"memory_limit_bytes"`
}

func (g *gateway) startAdmin(context.Context) error {
	listeners, err := g.listen("http.listen", g.config.HTTP.Listen)
	if err != nil {
		return err
	}
	started := time.Now()
	g.admin.AddStatus("process", func() any {
		return processStatus{
			Version:          buildVersion(),
			Node:             g.config.Node.Name,
			PID:              os.Getpid(),
			UptimeSeconds:    int64(time.Since(started).Seconds()),
			Listeners:        g.bound.all(),
			MemoryBytes:      residentBytes(),
			MemoryLimitBytes: int64(g.config.MemoryLimit),
		}
	})
	for _, listener := range listeners {
		g.admin.Serve(listener)
	}
	g.onStop(g.admin.Close)
	return nil
}

func residentBytes() int64 {
	memory, err := (&process.Process{Pid: int32(os.Getpid())}).MemoryInfo()
	if err != nil {
		return 0
	}
	return int64(memory.RSS)
}
