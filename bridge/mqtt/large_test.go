package mqtt

import (
	"strings"
	"testing"

	"ferry/bridge/mqtt/mqtttest"
	"ferry/bridge/mqtt/packet"
)

func TestClientsThatStallInALargePacketGiveWay(t *testing.T) {
	r := newRig(t)
	m := msg{Topic: "a", Payload: strings.Repeat("x", 1000<<10), QoS: 1}
	encoded := m.Append(nil, v5)
	var stalled []*mqtttest.Client
	for range 12 {
		c := r.connect(v5, hello{})
		c.Send(encoded[:100])
		stalled = append(stalled, c)
		if len(stalled) == 1 {
			r.await("the first holds memory", func() bool { return r.server.carried.used.Load() == 0 && !r.largeIsFree() })
		}
	}
	r.await("some wait", func() bool { return r.server.largeWaiting.Load() > 0 })
	c := r.connect(v5, hello{})
	c.Send(encoded)
	c.Expect("PUBACK 1")
	stalled[0].ExpectDropped(packet.QuotaExceeded)
}

func (r *rig) largeIsFree() bool {
	all := int64(r.server.broker.Budget().Size() / 3)
	free := r.server.large.TryAcquire(all)
	if free {
		r.server.large.Release(all)
	}
	return free
}

func TestTheLineForLargePacketsIsBounded(t *testing.T) {
	r := newRig(t)
	all := int64(r.server.broker.Budget().Size() / 3)
	_ = r.server.large.Acquire(t.Context(), all)
	r.server.largeWaiting.Store(maxLargeWaiting)
	c := r.connect(v5, hello{})
	c.Send(msg{Topic: "a", Payload: strings.Repeat("x", 100<<10)}.Append(nil, v5)[:100])
	c.ExpectDropped(packet.ServerBusy)
}
