package main

import (
	"context"
	"os"
	"sync"
	"time"

	"ferry/broker/admin"
	"ferry/internal/monitor"
)

func (g *gateway) startAdmin(ctx context.Context) error {
	g.catalog = admin.NewCatalog(g.broker)
	listeners, err := g.listen("http.listen", g.config.HTTP.Listen)
	if err != nil || len(listeners) == 0 {
		return err
	}
	started := time.Now()
	g.admin.AddStatus("process", func() any {
		return monitor.Process{
			Version:          buildVersion(),
			Node:             g.config.Node.Name,
			PID:              os.Getpid(),
			UptimeSeconds:    int64(time.Since(started).Seconds()),
			Listeners:        g.bound.all(),
			MemoryBytes:      admin.ResidentBytes(),
			MemoryLimitBytes: int64(g.config.MemoryLimit),
			CPUSeconds:       admin.CPUTime().Seconds(),
		}
	})
	g.admin.AddCatalog(g.catalog)
	watcher := monitor.New(g.broker, g.admin, g.catalog)
	var sampling sync.WaitGroup
	sampling.Go(func() { watcher.Run(ctx) })
	g.onStop(sampling.Wait)
	for _, listener := range listeners {
		g.admin.Serve(listener)
	}
	g.onStop(g.admin.Close)
	return nil
}
