// Package site runs three real ferry processes as a cluster, with a proxy on
// the way from each node to each other one. Clients reach the nodes directly.
package site

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"ferry/broker/cluster"
	"ferry/internal/faultproxy"
	"ferry/test/gateway"
	"ferry/test/peers"
)

const size = 3

// Options describe a site.
type Options struct {
	// Config is the YAML that all nodes share, without the keys node, data_dir and cluster.
	Config string
	// Name, if set, is cluster.name.
	Name string
	// Witness makes node 3 one.
	Witness bool
	// Direct leaves the proxies out.
	Direct bool
	// BadCards lets a test use SetCard on each node.
	BadCards bool
	// Dir, if set, gives each node's data_dir.
	Dir func(id int32) string
}

// Site is the cluster. Its methods and its nodes' are for the test's own goroutine.
type Site struct {
	Nodes []*Node // by id, from 1

	t     testing.TB
	links map[[2]int32]*faultproxy.Proxy
}

// Node is one member.
type Node struct {
	*gateway.Gateway
	ID      int32
	Witness bool
	// Config is the YAML that it was given.
	Config string

	t testing.TB
}

// Start is New, then starts the nodes and waits until they are whole.
func Start(t testing.TB, options Options) *Site {
	t.Helper()
	s := New(t, options)
	for _, n := range s.Nodes {
		n.Start()
	}
	s.AwaitWhole()
	return s
}

// New configures the nodes. With `go test -artifacts`, their folders and logs are kept.
func New(t testing.TB, options Options) *Site {
	t.Helper()
	s, addresses := &Site{t: t, links: map[[2]int32]*faultproxy.Proxy{}}, map[int32]string{}
	for id := int32(1); id <= size; id++ {
		s.Nodes = append(s.Nodes, &Node{ID: id, Witness: options.Witness && id == size, t: t})
		addresses[id] = peers.FreeAddr(t)
	}
	for _, n := range s.Nodes {
		var members []string
		for _, other := range s.Nodes {
			address := addresses[other.ID]
			if other != n && !options.Direct {
				s.links[[2]int32{n.ID, other.ID}] = Proxy(t, address)
				address = s.Link(n, other).Addr()
			}
			members = append(members, fmt.Sprintf("{id: %d, address: %q, witness: %t}", other.ID, address, other.Witness))
		}
		name := filepath.Join(t.ArtifactDir(), fmt.Sprint("node-", n.ID))
		dir := name
		if options.Dir != nil {
			dir = options.Dir(n.ID)
		}
		n.Config = fmt.Sprintf("%s\nnode: {id: %d}\ndata_dir: %q\ncluster: {name: %q, secret: only-for-this-test, nodes: [%s]}",
			options.Config, n.ID, dir, options.Name, strings.Join(members, ", "))
		n.Gateway = gateway.New(t, n.Config)
		n.BadCard = options.BadCards
		t.Cleanup(func() { must(t, os.WriteFile(name+".log", []byte(n.Logs()), 0o600)) })
	}
	return s
}

// Proxy starts a proxy that ends with the test.
func Proxy(t testing.TB, target string) *faultproxy.Proxy {
	t.Helper()
	proxy, err := faultproxy.Listen(target)
	must(t, err)
	t.Cleanup(func() { _ = proxy.Close() })
	return proxy
}

// Node returns the node with an id.
func (s *Site) Node(id int32) *Node { return s.Nodes[id-1] }

// Gateways returns the nodes that store records.
func (s *Site) Gateways() []*Node {
	return slices.DeleteFunc(slices.Clone(s.Nodes), func(n *Node) bool { return n.Witness })
}

// Others returns all nodes but one.
func (s *Site) Others(n *Node) []*Node {
	return slices.DeleteFunc(slices.Clone(s.Nodes), func(other *Node) bool { return other == n })
}

// Link returns the proxy of the connections that from opens.
func (s *Site) Link(from, to *Node) *faultproxy.Proxy { return s.links[[2]int32{from.ID, to.ID}] }

// Heal lets every link pass again.
func (s *Site) Heal() {
	for _, link := range s.links {
		link.SetMode(faultproxy.Pass)
	}
}

// Client returns a Kafka client that knows every gateway, is quick to retry, and is closed with the test.
func (s *Site) Client(options ...kgo.Opt) *kgo.Client {
	s.t.Helper()
	var seeds []string
	for _, n := range s.Gateways() {
		seeds = append(seeds, n.KafkaAddr)
	}
	client, err := kgo.NewClient(append([]kgo.Opt{
		kgo.SeedBrokers(seeds...), kgo.MetadataMinAge(100 * time.Millisecond),
		kgo.AlwaysRetryEOF(), // or a node that is killed before its first answer is taken to want SASL
		kgo.RetryBackoffFn(func(int) time.Duration { return 100 * time.Millisecond }),
	}, options...)...)
	must(s.t, err)
	s.t.Cleanup(client.Close)
	return client
}

// AwaitWhole waits until every node sees all as live voters, and every replica in sync.
func (s *Site) AwaitWhole() {
	s.t.Helper()
	peers.Eventually(s.t, "the cluster to be whole", func() error {
		for _, n := range s.Nodes {
			c := n.Cluster()
			absent := slices.ContainsFunc(c.Nodes, func(m cluster.NodeStatus) bool { return !m.Live || !m.Voter })
			if absent || !c.Joined || !c.Quorum || c.Partitions == 0 || c.UnderReplicated+c.Offline > 0 {
				return fmt.Errorf("node %d sees %+v", n.ID, c)
			}
		}
		return nil
	})
}

// AwaitPreferred is AwaitWhole, and then waits until each partition's first replica leads it.
func (s *Site) AwaitPreferred(topics ...string) {
	s.t.Helper()
	s.AwaitWhole()
	for _, n := range s.Gateways() {
		n.AwaitPartitions("the preferred replicas to lead", func(p kadm.PartitionDetail) bool {
			return p.Leader == p.Replicas[0] && len(p.ISR) == len(p.Replicas)
		}, topics...)
	}
}

// Cluster returns the cluster as this node sees it.
func (n *Node) Cluster() cluster.Status {
	n.t.Helper()
	var status struct{ Cluster cluster.Status }
	n.Status(&status)
	return status.Cluster
}

// Partitions returns this node's answer to a Metadata request, by topic and index.
func (n *Node) Partitions(topics ...string) (partitions []kadm.PartitionDetail, err error) {
	client, err := kgo.NewClient(kgo.SeedBrokers(n.KafkaAddr))
	if err != nil {
		return nil, err
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(n.t.Context(), 10*time.Second)
	defer cancel()
	request := kmsg.NewPtrMetadataRequest()
	for _, name := range topics {
		request.Topics = append(request.Topics, kmsg.MetadataRequestTopic{Topic: &name})
	}
	response, err := request.RequestWith(ctx, client.SeedBrokers()[0])
	if err != nil {
		return nil, err
	}
	for _, topic := range response.Topics {
		if len(topic.Partitions) == 0 {
			return nil, fmt.Errorf("node %d has error %d for %s", n.ID, topic.ErrorCode, *topic.Topic)
		}
		for _, p := range topic.Partitions {
			partitions = append(partitions, kadm.PartitionDetail{
				Topic: *topic.Topic, Partition: p.Partition, Leader: p.Leader, LeaderEpoch: p.LeaderEpoch, Replicas: p.Replicas, ISR: p.ISR,
			})
		}
	}
	return partitions, nil
}

// AwaitPartitions waits until this node shows every partition of the topics as wanted, and returns them.
func (n *Node) AwaitPartitions(what string, wanted func(kadm.PartitionDetail) bool, topics ...string) (partitions []kadm.PartitionDetail) {
	n.t.Helper()
	n.Await(what, func() (err error) {
		partitions, err = n.Partitions(topics...)
		for _, p := range partitions {
			if !wanted(p) {
				return fmt.Errorf("node %d shows %+v", n.ID, p)
			}
		}
		return err
	})
	return partitions
}

// Wipe gives a node that is not running a blank card.
func (n *Node) Wipe() { must(n.t, os.RemoveAll(n.DataDir)) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
