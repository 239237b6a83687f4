package main

import (
	"context"
	"fmt"

	"ferry/broker/group"
	"ferry/broker/kafka"
)

func (g *gateway) startKafka(context.Context) error {
	config := g.config.Kafka
	listeners, err := g.listen("kafka.listen", config.Listen)
	if err != nil || len(listeners) == 0 {
		return err
	}
	server, err := kafka.New(g.broker, kafka.Options{
		Logger:                   g.log,
		Guard:                    g.guard,
		AutoCreateTopics:         config.AutoCreateTopics,
		MaxConnections:           config.MaxConnections,
		MaxConnectionsPerAddress: config.MaxPerAddress,
		IdleTimeout:              config.IdleTimeout,
		RequestTimeout:           config.RequestTimeout,
		Groups:                   group.Options{OffsetsRetention: config.OffsetsRetention, InitialRebalanceDelay: config.InitialRebalanceDelay},
	})
	if err != nil {
		return fmt.Errorf("kafka: %w", err)
	}
	g.onStop(server.Close)
	for i, l := range listeners {
		if err := server.Serve(l, config.Listen[i].Advertise); err != nil {
			return fmt.Errorf("kafka.listen: %w", err)
		}
	}
	g.catalog.SetGroups(server.Groups())
	g.admin.AddStatus("kafka", func() any { return server.Status() })
	return nil
}
