//go:build bench

// Package mqtt_test measures what MQTT connections cost in memory.
package mqtt_test

import (
	"testing"
	"time"

	"ferry/bridge/mqtt/mqtttest"
	"ferry/test/bench/load"
	"ferry/test/gateway"
	"ferry/test/peers"
)

const connections, rounds, limitMiB = 5000, 20, 64

// BenchmarkConnections measures the memory of 5,000 connections, at rest and after they have all
// published at the same moment, twenty times over. Ferry fails it beyond 64 MiB.
func BenchmarkConnections(b *testing.B) {
	sessions := func(id string) mqtttest.Hello {
		return mqtttest.Hello{ID: id, KeepAlive: 300, Resume: true, Will: &mqtttest.Message{Topic: "state/" + id, Payload: "offline"}}
	}
	for _, kind := range []struct {
		name  string
		hello func(string) mqtttest.Hello
	}{{"plain", nil}, {"sessions-and-wills", sessions}} {
		b.Run(kind.name+"/ferry", func(b *testing.B) {
			g := gateway.Start(b, "")
			acked, peak := crowd(b, g.MQTTAddr, g.Pid(), kind.hello)
			if acked.Expect(b, load.ReadTopics(b, g.KafkaAddr, "mqtt")); peak > limitMiB {
				b.Errorf("the peak was %.1f MiB", peak)
			}
		})
		// With no subscriber these keep nothing, so this is the least that they can need.
		b.Run(kind.name+"/mosquitto", func(b *testing.B) {
			m := peers.StartMosquitto(b, "persistence true\nconnection_messages false")
			crowd(b, m.Addr, m.Pid(), kind.hello)
		})
		b.Run(kind.name+"/nats", func(b *testing.B) {
			n := peers.StartNATS(b, "")
			crowd(b, n.MQTTAddr, n.Pid(), kind.hello)
		})
	}
}

func crowd(b *testing.B, addr string, pid int, hello func(string) mqtttest.Hello) (acked load.Tally, peakMiB float64) {
	fleet := load.Connect(b, addr, load.Shape{Connections: connections, Cycle: rounds, Hello: hello})
	b.ReportMetric(load.PeakMiB(b, pid), "connected-MiB")
	for range rounds {
		fleet.Each(1, 1)
		time.Sleep(250 * time.Millisecond)
	}
	peakMiB = load.PeakMiB(b, pid)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(peakMiB, "publishing-MiB")
	return fleet.Acked, peakMiB
}
