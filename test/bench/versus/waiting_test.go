//go:build bench

package versus

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"ferry/internal/faultproxy"
	"ferry/internal/readings"
	"ferry/test/bench/load"
	"ferry/test/device"
	"ferry/test/peers"
)

// restartable is a server that keeps its data and its port.
type restartable interface {
	Launch()
	Kill()
	Pid() int
}

// BenchmarkBacklog fills a server while its uplink is down, and then kills it, again and again.
// Ferry's backlog is then drained into a second Ferry and read back there.
// This file sorts last, as a disk can stay slow for a while after the gigabytes that it writes.
func BenchmarkBacklog(b *testing.B) {
	table("Start to first acknowledgement after SIGKILL", "", "Waiting", "Milliseconds", "CPU µs to store one", "Peak RSS, MiB", "Drained a second", "CPU µs to drain one")
	if wanted("NATS") {
		within(b, func(t testing.TB) {
			n := peers.StartNATS(t, "")
			s := subscribed(t, n.MQTTAddr, n.Pid())
			filled, restarts, acked := fillAndKill(t, n, n.MQTTAddr, 1_000_000)
			acked.Expect(t, s.readBack(acked.Count))
			row("NATS", 1e6, restarts, filled.microseconds[0], filled.peakMiB[0], "", "")
		})
	}
	for _, waiting := range []int{1_000_000, 10_000_000} {
		within(b, func(t testing.TB) { ferryBacklog(t, waiting) })
	}
}

func ferryBacklog(t testing.TB, waiting int) {
	link, err := faultproxy.Listen("")
	must(t, err)
	defer link.Close()
	link.SetMode(faultproxy.Down)
	centre := peers.FreeAddr(t)
	link.SetTarget(centre)
	g := startFerry(t, fmt.Sprintf("%smirrors: [{name: central, brokers: [%q], max_backoff: 100ms}]", roomy, link.Addr()))
	filled, restarts, acked := fillAndKill(t, g, g.MQTTAddr, waiting)

	direct := peers.FreeAddr(t)
	startFerry(t, fmt.Sprintf("%skafka: {listen: ['tcp://%s', {url: 'tcp://%s', advertise: %q}]}", roomy, direct, centre, link.Addr()))
	var drained cost
	drained.meter(t, g.Pid(), func() int {
		link.SetMode(faultproxy.Pass)
		deadline := time.Now().Add(30 * time.Minute)
		var status struct{ Mirrors []struct{ Backlog int64 } }
		for g.Status(&status); status.Mirrors[0].Backlog > 0; g.Status(&status) {
			if time.Sleep(100 * time.Millisecond); time.Now().After(deadline) {
				t.Fatalf("%d records do not drain", status.Mirrors[0].Backlog)
			}
		}
		return acked.Count
	})
	acked.Expect(t, load.ReadTopics(t, direct, "mqtt"))
	row("Ferry", float64(waiting), restarts, filled.microseconds[0], float64(g.PeakRSS())/(1<<20), drained.rate[0], drained.microseconds[0])
}

// fillAndKill kills the server right after a burst each time, so that it always has something to recover.
func fillAndKill(t testing.TB, s restartable, addr string, waiting int) (filled cost, milliseconds series, acked load.Tally) {
	reading := readings.Generate(1, 1, 1)[0]
	burst := func(count int) int {
		fleet := load.Connect(t, addr, windowed.Shape)
		defer fleet.Close()
		fleet.Acked = acked
		count = fleet.Each(count/windowed.Connections, windowed.window)
		acked = fleet.Acked
		return count
	}
	filled.meter(t, s.Pid(), func() int { return burst(waiting) })
	for range *rounds {
		s.Kill()
		began := time.Now()
		s.Launch()
		for err := publishOne(addr, reading); err != nil; err = publishOne(addr, reading) {
			if time.Sleep(time.Millisecond); time.Since(began) > peers.Patience {
				t.Fatal(err)
			}
		}
		milliseconds = append(milliseconds, time.Since(began).Seconds()*1000)
		acked.Add(reading.Payload)
		burst(20_000)
	}
	return filled, milliseconds, acked
}

func publishOne(addr string, reading readings.Reading) error {
	p, err := device.Connect(addr, "first")
	if err != nil {
		return err
	}
	return errors.Join(p.Publish(reading.Topic, reading.Payload), p.Close())
}
