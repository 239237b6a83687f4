package mqtt

import (
	"testing"

	"ferry/bridge/mqtt/mqtttest"
)

func TestParkedConnectionsWaitForAWorkerWithoutAGoroutine(t *testing.T) {
	r := newRig(t)
	p := r.server.parking
	count := func() (parked, inLine int) {
		p.mu.Lock()
		defer p.mu.Unlock()
		return len(p.parked), len(p.line)
	}
	var clients []*mqtttest.Client
	for range int(parkAbove) + 3*wakeBatch {
		clients = append(clients, r.dial(v3))
	}
	const wanted = 2*wakeBatch + 1
	r.await("they are parked", func() bool { parked, _ := count(); return parked >= 3*wakeBatch })
	var taken []*worker
	for range cap(r.server.workers) {
		taken = append(taken, <-r.server.workers)
	}
	for _, c := range clients {
		c.Connect(hello{})
	}
	r.await("they are in line", func() bool { _, inLine := count(); return inLine >= wanted })
	for _, w := range taken {
		r.server.workers <- w
	}
	for _, c := range clients {
		c.Expect("CONNACK")
	}
}
