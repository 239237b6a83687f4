package main

import (
	"context"
	"fmt"
	"path/filepath"

	"ferry/bridge/downlink"
	"ferry/bridge/outlet"
	"ferry/broker/progress"
	"ferry/configs"
)

// startDownlinks comes after their outlets and mirrors, so that they stop before those.
func (g *gateway) startDownlinks(context.Context) error {
	options := downlink.Options{Downlinks: g.config.Downlinks, Broker: g.broker, Logger: g.log, Outlet: g.outletOf, Lend: g.mirrors.Lend}
	options.Place, options.BootMarks = downlink.PlaceOf(filepath.Join(g.config.DataDir, "state")), downlink.BootMarks(g.config.DataDir)
	g.downlinks = downlink.Start(options)
	g.onStop(g.downlinks.Close)
	g.parts.Downlinks.Set(g.downlinks.Status)
	return nil
}

// checkOutlets refuses a downlink whose way to the devices opens only at the next start. In a cluster another node may have it.
func (g *gateway) checkOutlets(downlinks []configs.Downlink) error {
	for _, d := range downlinks {
		if g.cluster == nil && g.outletOf(d) == nil {
			return fmt.Errorf("downlink %s needs a source or an MQTT listener that is new in the file; restart the gateway", d.Name)
		}
	}
	return nil
}

func (g *gateway) reloadDownlinks(ctx context.Context, downlinks []configs.Downlink) error {
	if err := g.broker.Progress().Declare(ctx, progress.Downlink, downlink.Readers(downlinks, g.broker.SiteName())); err != nil {
		return err
	}
	if g.sources != nil {
		g.sources.SetDesired(desiredFilters(downlinks))
	}
	g.downlinks.Reload(downlinks)
	return nil
}

func (g *gateway) outletOf(d configs.Downlink) outlet.Outlet {
	switch {
	case d.Source != "" && g.sources != nil:
		return g.sources.Outlet(d.Source)
	case d.Source != "" || g.mqtt == nil:
		return nil
	case d.Retain:
		return g.mqtt.DesiredState()
	}
	return g.mqtt.Commands()
}

// desiredFilters returns, by source, the filters under which downlinks retain messages.
func desiredFilters(downlinks []configs.Downlink) map[string][]string {
	filters := map[string][]string{}
	for _, d := range downlinks {
		if d.Retain {
			filters[d.Source] = append(filters[d.Source], d.Publish...)
		}
	}
	return filters
}
