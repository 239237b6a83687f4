package main

import (
	"context"

	"ferry/bridge/mqtt"
)

func (g *gateway) startMQTT(ctx context.Context) error {
	config := g.config.MQTT
	if len(config.Listen) == 0 {
		return nil
	}
	router, err := g.router()
	if err != nil {
		return err
	}
	listeners, err := g.listen("mqtt.listen", config.Listen)
	if err != nil {
		return err
	}
	server, err := mqtt.New(ctx, g.broker, router, g.guard, config, g.log)
	if err != nil {
		return err
	}
	g.onStop(server.Close)
	g.admin.AddStatus("mqtt", func() any { return server.Status() })
	for i, listener := range listeners {
		server.Serve(listener, config.Listen[i])
	}
	return nil
}
