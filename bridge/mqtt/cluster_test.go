package mqtt

import (
	"context"
	"testing"

	"ferry/broker"
	"ferry/storage/state"
)

// relay is a cluster that notes which appends had to wait for their records, and keeps only the ops.
type relay struct {
	broker.Cluster
	rig    *rig
	waited chan bool
}

func (c *relay) SharedState(broker.Role) broker.State { return c.rig.broker.State() }

func (c *relay) Propose(ctx context.Context, cmd broker.Command) error {
	return c.rig.broker.Apply(ctx, cmd)
}

func (c *relay) Forward(ctx context.Context, _ []broker.Message, ops []state.Op, order broker.OpsOrder) (*broker.Commit, error) {
	c.waited <- len(ops) > 0 && order == broker.OpsAfter
	return c.rig.broker.State().Write(ctx, ops...)
}

func TestInAClusterOnlyAStoredQoS2IdentifierWaitsForItsRecord(t *testing.T) {
	cluster := &relay{waited: make(chan bool, 1)}
	r := newRig(t, func(r *rig) {
		cluster.rig, r.tune = r, func(o *broker.Options) { o.Cluster, o.ManualUpkeep = cluster, true }
	})
	stored, clean := r.connect(v3, hello{ID: "stored", Resume: true}), r.connect(v3, hello{ID: "clean"})
	for i, c := range []struct {
		stored, retain bool
		qos            byte
	}{{true, false, 2}, {true, true, 2}, {true, true, 1}, {false, true, 2}} {
		client := clean
		if c.stored {
			client = stored
		}
		m := msg{Topic: "a", Payload: "x", QoS: c.qos, Retain: c.retain, ID: uint16(i + 1)}
		if _, err := client.Write(m.Append(nil, v3)); err != nil {
			t.Fatal(err)
		}
		if waited := <-cluster.waited; waited != (c.stored && c.qos == 2) {
			t.Errorf("%+v: waited is %v", c, waited)
		}
	}
}
