//go:build bench

// Package versus runs Ferry and its peers in turn under the same loads, and prints tables for docs/benchmarks.md.
package versus

import (
	"flag"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"ferry/bridge/mqtt/mqtttest"
	"ferry/bridge/mqtt/packet"
	"ferry/test/bench/load"
	"ferry/test/gateway"
	"ferry/test/peers"
)

const roomy = "storage: {max_bytes: 16GiB}\n"

// server is an MQTT broker that keeps what it acknowledges.
type server struct {
	addr     string
	pid      int
	readBack func(expected int) load.Tally
}

type contender struct {
	name  string
	start func(testing.TB) server
}

var (
	ferry = contender{"Ferry", func(t testing.TB) server { return ferryServer(t, startFerry(t, roomy)) }}
	// Users run Mosquitto both ways, and Ferry is to be compared with the quicker.
	mosquitto        = contender{"Mosquitto", func(t testing.TB) server { return mosquittoServer(t, "") }}
	mosquittoNoDelay = contender{"Mosquitto, no delay", func(t testing.TB) server { return mosquittoServer(t, "set_tcp_nodelay true") }}
	nats             = contender{"NATS", func(t testing.TB) server { return natsServer(t, "") }}
	natsSynced       = contender{"NATS, sync always", func(t testing.TB) server { return natsServer(t, "sync_interval: always") }}
)

var ferryBinary = flag.String("ferry", "", "measure this binary in place of the one built from the tree")

func program(t testing.TB) string {
	if *ferryBinary != "" {
		return *ferryBinary
	}
	return gateway.Build(t)
}

// startFerry runs a gateway, under another program if one is given.
func startFerry(t testing.TB, config string, under ...string) *gateway.Gateway {
	g := gateway.New(t, config)
	g.Program = append(under, program(t))
	g.Start()
	return g
}

func ferryServer(t testing.TB, g *gateway.Gateway) server {
	return server{g.MQTTAddr, g.Pid(), func(int) load.Tally { return load.ReadTopics(t, g.KafkaAddr) }}
}

func mosquittoServer(t testing.TB, setting string) server {
	m := peers.StartMosquitto(t, "persistence true\nmax_queued_messages 0\nconnection_messages false\n"+setting)
	return subscribed(t, m.Addr, m.Pid())
}

func natsServer(t testing.TB, jetStream string) server {
	n := peers.StartNATS(t, jetStream)
	return subscribed(t, n.MQTTAddr, n.Pid())
}

// subscribed has a broker keep every reading for a persistent session that is offline, as it would for an
// uplink that is down. That is the cheapest way to make either peer keep them: NATS writes one stream.
func subscribed(t testing.TB, addr string, pid int) server {
	hello := mqtttest.Hello{ID: "uplink", Resume: true}
	c := mqtttest.Dial(t, addr, packet.V311)
	c.Connect(hello)
	c.Expect("CONNACK")
	c.Subscribe("plant/#", 1)
	c.Next()
	c.Disconnect()
	return server{addr, pid, func(expected int) (read load.Tally) {
		c := mqtttest.Dial(t, addr, packet.V311)
		defer c.Close()
		c.Connect(hello)
		for read.Count < expected {
			switch p := c.Next(); p.Type {
			case 0: // the connection has ended
				return read
			case packet.TypePublish:
				read.Add([]byte(p.Payload))
				c.Ack(packet.TypePuback, p.ID)
			}
		}
		return read
	}}
}

// scope is a testing.TB whose servers and files go when it ends, so that a round leaves nothing to the next.
type scope struct {
	testing.TB
	cleanups []func()
}

func within(t testing.TB, fn func(testing.TB)) {
	s := &scope{TB: t}
	defer func() {
		for _, cleanup := range slices.Backward(s.cleanups) {
			cleanup()
		}
		unix.Sync() // or the next server would pay for this one's writes
	}()
	fn(s)
}

func (s *scope) Cleanup(fn func()) { s.cleanups = append(s.cleanups, fn) }

func (s *scope) TempDir() string {
	dir := s.TB.TempDir()
	s.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
