//go:build bench

package mqtt_test

import (
	"fmt"
	"net"
	"os"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"ferry/bridge/mqtt/mqtttest"
	"ferry/internal/readings"
	"ferry/test/gateway"
	"ferry/test/peers"
)

const warmUp, measured = time.Second, 5 * time.Second

// server is a broker under load. check makes sure that it has kept what it acknowledged.
type server struct {
	addr  string
	pid   int
	check func(acked int)
}

func (s server) dial() (net.Conn, error) { return net.Dial("tcp", s.addr) }

func eachServer(b *testing.B, measure func(*testing.B, server)) {
	b.Run("ferry", func(b *testing.B) {
		g := gateway.Start(b, "storage: {max_bytes: 8GiB}")
		measure(b, server{g.MQTTAddr, g.Pid(), func(acked int) { checkStored(b, g, acked) }})
	})
	// With no subscriber Mosquitto keeps nothing, so this is the least work that it can do.
	b.Run("mosquitto", func(b *testing.B) {
		m := peers.StartMosquitto(b, "persistence true\nset_tcp_nodelay true\nconnection_messages false")
		measure(b, server{m.Addr, m.Pid(), func(int) {}})
	})
}

func checkStored(b *testing.B, g *gateway.Gateway, acked int) {
	client, err := kgo.NewClient(kgo.SeedBrokers(g.KafkaAddr))
	if err != nil {
		b.Fatal(err)
	}
	defer client.Close()
	ends, err := kadm.NewClient(client).ListEndOffsets(b.Context(), "mqtt")
	stored := 0
	ends.Each(func(end kadm.ListedOffset) { stored += int(end.Offset) })
	if err != nil || stored != acked {
		b.Fatalf("%d messages were acknowledged and %d stored (%v)", acked, stored, err)
	}
}

// connectAll gives each publisher count readings of one device.
func connectAll(b *testing.B, dial func() (net.Conn, error), connections, count int, hello func(id string) mqtttest.Hello) (publishers []*publisher) {
	all, err := readings.Load()
	if err != nil {
		b.Fatal(err)
	}
	devices := readings.ByTopic(all)
	for i := range connections {
		device := devices[i%len(devices)]
		messages := make([]readings.Reading, count)
		for j := range messages {
			messages[j] = device[(i/len(devices)*count+j)%len(device)]
		}
		socket, err := dial()
		if err != nil {
			b.Fatal(err)
		}
		publishers = append(publishers, newPublisher(b, socket, hello(fmt.Sprint("device-", i)), messages))
	}
	return publishers
}

func plain(id string) mqtttest.Hello { return mqtttest.Hello{ID: id, KeepAlive: 300} }

// BenchmarkPublish measures acknowledged QoS 1 messages for a fixed time, by connections and window.
func BenchmarkPublish(b *testing.B) {
	for _, load := range []struct{ connections, window int }{{50, 16}, {200, 1}, {1, 1}, {1, 256}} {
		b.Run(fmt.Sprintf("%dx%d", load.connections, load.window), func(b *testing.B) {
			eachServer(b, func(b *testing.B, s server) {
				publishers := connectAll(b, s.dial, load.connections, 1024, plain)
				runFor := func(d time.Duration) int {
					end := time.Now().Add(d)
					return runAll(b, publishers, func(p *publisher) error {
						return p.run(load.window, func() bool { return time.Now().Before(end) })
					})
				}
				early := runFor(warmUp)
				start, serverCPU, ownCPU := time.Now(), cpuTime(b, s.pid), cpuTime(b, os.Getpid())
				acked := runFor(measured)
				b.ReportMetric(0, "ns/op")
				b.ReportMetric(float64(acked)/time.Since(start).Seconds(), "msg/s")
				b.ReportMetric(float64((cpuTime(b, s.pid)-serverCPU).Microseconds())/float64(acked), "server-µs/msg")
				b.ReportMetric(float64((cpuTime(b, os.Getpid())-ownCPU).Microseconds())/float64(acked), "generator-µs/msg")
				b.ReportMetric(peakMiB(b, s.pid), "peak-MiB")
				s.check(early + acked)
			})
		})
	}
}

// BenchmarkConnections measures the memory of 5,000 connections, at rest and after they have all
// published at the same moment, twenty times over. Ferry fails it beyond 64 MiB.
func BenchmarkConnections(b *testing.B) {
	const connections, rounds, limitMiB = 5000, 20, 64
	sessions := func(id string) mqtttest.Hello {
		return mqtttest.Hello{ID: id, KeepAlive: 300, Resume: true, Will: &mqtttest.Message{Topic: "state/" + id, Payload: "offline"}}
	}
	for _, kind := range []struct {
		name  string
		hello func(string) mqtttest.Hello
	}{{"plain", plain}, {"sessions-and-wills", sessions}} {
		b.Run(kind.name, func(b *testing.B) {
			eachServer(b, func(b *testing.B, s server) {
				publishers := connectAll(b, s.dial, connections, rounds, kind.hello)
				b.ReportMetric(peakMiB(b, s.pid), "connected-MiB")
				acked, serverCPU := 0, cpuTime(b, s.pid)
				for round := range rounds {
					acked += runAll(b, publishers, func(p *publisher) error { return p.run(1, func() bool { return p.sent <= round }) })
					time.Sleep(250 * time.Millisecond)
				}
				peak := peakMiB(b, s.pid)
				b.ReportMetric(0, "ns/op")
				b.ReportMetric(float64((cpuTime(b, s.pid)-serverCPU).Microseconds())/float64(acked), "server-µs/msg")
				b.ReportMetric(peak, "publishing-MiB")
				if s.check(acked); peak > limitMiB {
					b.Errorf("the peak was %.1f MiB", peak)
				}
			})
		})
	}
}
