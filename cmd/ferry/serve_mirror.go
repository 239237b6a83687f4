package main

import (
	"context"

	"ferry/bridge/mirror"
)

func (g *gateway) startMirrors(context.Context) error {
	mirrors, err := mirror.Start(g.broker, g.config.Mirrors, g.log)
	if err != nil {
		return err
	}
	g.mirrors = mirrors
	g.onStop(mirrors.Close)
	g.admin.AddStatus("mirrors", func() any { return mirrors.Status() })
	g.admin.Handle("POST /api/mirrors/", mirrors.Handler())
	return nil
}
