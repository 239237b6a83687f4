package main

import (
	"context"
	"net"
	"net/url"

	"ferry/bridge/route"
	"ferry/bridge/source"
)

// router returns the router that the MQTT listener and the sources share.
func (g *gateway) router() (*route.Router, error) {
	if g.routes == nil {
		router, err := route.New(g.broker, g.config.Routes, g.log)
		if err != nil {
			return nil, err
		}
		g.routes = router
		g.admin.AddStatus("routes", func() any { return router.Status() })
	}
	return g.routes, nil
}

// startSources comes after the MQTT listeners, so that it knows their addresses.
func (g *gateway) startSources(context.Context) error {
	if len(g.config.MQTT.Sources) == 0 {
		return nil
	}
	router, err := g.router()
	if err != nil {
		return err
	}
	options := source.Options{Sources: g.config.MQTT.Sources, Broker: g.broker, Router: router, Logger: g.log}
	for _, listener := range g.bound.all()["mqtt"] {
		if u, err := url.Parse(listener); err == nil {
			if address, err := net.ResolveTCPAddr("tcp", u.Host); err == nil {
				options.Listeners = append(options.Listeners, address)
			}
		}
	}
	sources := source.Start(options)
	g.onStop(sources.Close)
	g.admin.AddStatus("sources", func() any { return sources.Status() })
	return nil
}
