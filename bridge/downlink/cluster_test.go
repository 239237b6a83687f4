package downlink

import (
	"testing"
	"time"

	"ferry/broker"
	"ferry/broker/cluster/clustertest"
	"ferry/internal/clock"
)

func TestClusterReachesADeviceOnAnyNodeAndFailsOver(t *testing.T) {
	t.Parallel()
	site := clustertest.New(t, clustertest.Options{Broker: func(_ int32, o *broker.Options) {
		o.ClusterName, o.DefaultPartitions, o.DedupWindow, o.Clock = "gw", 1, 1000, clock.System
	}})
	nodes := map[int32]*node{}
	for _, member := range site.Running() {
		nodes[member.NodeID()] = startNode(t, member.Broker, testConfig())
	}
	leader := site.Leader(topicName, 0).NodeID()
	site.Settle()
	nodes[leader].reading()
	a, b := nodes[leader%3+1], nodes[(leader+1)%3+1]
	receipts := func(want ...Outcome) { t.Helper(); expectReceipts(t, a.broker, want...) }

	// The device leaves a session on one node, and is connected to another.
	a.device("pump", "set/#").Disconnect()
	device := b.device("pump", "set/#")
	produce(t, a.broker, order(time.Now(), "set/a", "1"))
	obey(t, device, "1")
	receipts(Delivered)

	produce(t, a.broker, order(time.Now(), "set/a", "2"))
	device.Next()
	site.Isolate(leader)
	next := site.Leader(topicName, 0).NodeID()
	nodes[next].reading()
	device = a.device("pump", "")
	produce(t, a.broker, order(time.Now(), "set/a", "3"))
	obey(t, device, "3")
	receipts(Delivered, Unknown, Delivered)
	device.Ping()
	for _, n := range []*node{a, b} {
		await(t, "each replica to free what has its receipt", func() bool {
			return n.broker.Progress().UnreadFrom(n.broker.Topic(topicName).Partition(0)) == 3
		})
	}
}
