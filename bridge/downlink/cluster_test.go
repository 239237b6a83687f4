package downlink

import (
	"testing"
	"time"

	"ferry/bridge/mirror"
	"ferry/broker"
	"ferry/broker/cluster/clustertest"
	"ferry/broker/kafka/kafkatest"
	"ferry/configs"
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

type syncedClock struct{ clock.Clock }

func (syncedClock) Synchronised() bool { return true }

func TestACommandOutlastsACrashOfEachNodeInTurn(t *testing.T) {
	t.Parallel()
	up := kafkatest.Start(t, func(c *kafkatest.Config) {
		c.Broker = func(o *broker.Options) { o.DefaultPartitions, o.DedupWindow, o.Clock = 1, 0, syncedClock{clock.System} }
	})
	_, err := up.Broker.EnsureTopic(t.Context(), topicName)
	must(t, err)
	central, config := configs.NewMirror("central", up.Addr), testConfig()
	central.Linger, config.Mirror, config.Expiry = 0, "central", time.Hour
	site := clustertest.New(t, clustertest.Options{Broker: func(_ int32, o *broker.Options) {
		o.ClusterName, o.DefaultPartitions, o.Clock, o.Readers = "gw", 1, syncedClock{clock.System}, mirror.Readers([]configs.Mirror{central})
	}})
	nodes := map[int32]*node{}
	for _, member := range site.Running() {
		nodes[member.NodeID()] = startNode(t, member.Broker, config, central)
	}
	site.Leader(broker.TopicReceipts, 0)
	site.Settle()
	leader := site.Leader(broker.TopicReceipts, 0).NodeID()
	other := nodes[leader%3+1]
	other.device("pump", "set/#").Disconnect()
	nodes[leader].reading()
	await(t, "the other nodes to be older than the doubt about the time", func() bool {
		now := other.broker.Time().Bounds()
		return now.Known && now.Mono-other.set.seniority.began() > 2*now.Latest.Sub(now.Earliest)+time.Second
	})
	produce(t, up.Broker.Broker, order(time.Now(), "set/a", "1"))
	produced := clock.System.Mono()
	nodes[leader].holds(1)

	for _, id := range []int32{leader%3 + 1, (leader+1)%3 + 1, leader} {
		site.Kill(id)
		nodes[id].stop()
		nodes[id] = startNode(t, site.Start(id).Broker, config, central)
		site.Settle()
		await(t, "the node to inherit the seniority", func() bool { return nodes[id].set.seniority.began() < produced })
	}
	nodes[leader].reading()
	produce(t, up.Broker.Broker, order(time.Now(), "set/a", "2"))
	obey(t, nodes[leader%3+1].device("pump", ""), "1", "2")
}
