//go:build bench

package versus

import (
	"fmt"
	"testing"
	"time"

	"ferry/broker"
	"ferry/test/bench/load"
	"ferry/test/peers"
)

const warmUp, measured = 500 * time.Millisecond, 3 * time.Second

// traffic is a fleet and how many messages each connection has in flight.
type traffic struct {
	load.Shape
	window int
}

var (
	windowed = traffic{load.Shape{Connections: 50}, 16}
	lockstep = traffic{load.Shape{Connections: 200}, 1}
)

func (tr traffic) String() string {
	return fmt.Sprintf("%d connections × window %d", tr.Connections, tr.window)
}

// publish adds one round on a new server to c, and checks that the server has all that it acknowledged.
func (c *cost) publish(t testing.TB, who contender, tr traffic) {
	within(t, func(t testing.TB) {
		s := who.start(t)
		fleet := load.Connect(t, s.addr, tr.Shape)
		fleet.For(warmUp, tr.window)
		c.meter(t, s.pid, func() int { return fleet.For(measured, tr.window) })
		if s.readBack != nil {
			fleet.Acked.Expect(t, s.readBack(fleet.Acked.Count))
			c.peakMiB[len(c.peakMiB)-1] = load.PeakMiB(t, s.pid)
		}
	})
}

// race has the contenders take turns, so that a change in the machine's speed hits them all.
func race(b *testing.B, title string, tr traffic, contenders ...contender) []cost {
	names, costs := make([]string, len(contenders)), make([]cost, len(contenders))
	for range *rounds {
		for i, who := range contenders {
			if names[i] = who.name; wanted(who.name) {
				costs[i].publish(b, who, tr)
			}
		}
	}
	compare(title, names, costs)
	return costs
}

func BenchmarkMQTT(b *testing.B) {
	for _, tr := range []traffic{windowed, lockstep} {
		b.Run(fmt.Sprintf("%dx%d", tr.Connections, tr.window), func(b *testing.B) {
			race(b, fmt.Sprint("MQTT QoS 1, ", tr), tr, ferry, mosquitto, mosquittoNoDelay, nats, natsSynced, sink)
		})
	}
}

// BenchmarkSlowSync has strace hold up every sync, as an SD card would.
func BenchmarkSlowSync(b *testing.B) {
	const delay = 20 * time.Millisecond
	var perSync series
	slowed := contender{"Ferry", func(t testing.TB) server {
		g := startFerry(t, roomy,
			peers.Program(t, "strace", "strace"), "--daemonize", "--follow-forks", "--seccomp-bpf", "--output=/dev/null", "--signal=none",
			"--trace=fsync,fdatasync,msync", fmt.Sprint("--inject=fsync,fdatasync,msync:delay_exit=", delay.Microseconds()))
		return server{g.MQTTAddr, g.Pid(), func(acked int) load.Tally {
			var status struct{ Broker broker.Status }
			g.Status(&status)
			perSync = append(perSync, float64(acked)/float64(status.Broker.Storage.Syncs))
			return load.ReadTopics(t, g.KafkaAddr)
		}}
	}}
	rate := race(b, fmt.Sprintf("Syncs slowed by %v, %v", delay, windowed), windowed, slowed)[0].rate
	limit := float64(windowed.Connections*windowed.window) / delay.Seconds()
	if rate.median() > limit {
		b.Fatal("the syncs were not slowed")
	}
	fmt.Printf("\nThat is %.0f%% of the limit of %s a second, with %s messages a sync.\n", 100*rate.median()/limit, figure(limit), perSync)
}

// BenchmarkIdleMemory measures each server a few seconds after a start on an empty folder.
func BenchmarkIdleMemory(b *testing.B) {
	table("Idle on an empty folder", "", "RSS, MiB", "Peak RSS, MiB")
	for _, who := range []contender{ferry, mosquitto, nats} {
		within(b, func(t testing.TB) {
			pid := who.start(t).pid
			time.Sleep(5 * time.Second)
			row(who.name, load.ResidentMiB(t, pid), load.PeakMiB(t, pid))
		})
	}
}
