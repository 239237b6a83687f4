//go:build interop

package cluster

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"

	"ferry/test/gateway"
	"ferry/test/peers"
	"ferry/test/site"
)

func TestEitherGatewayGoesOnWithTheWitness(t *testing.T) {
	t.Parallel()
	s := site.Start(t, site.Options{Config: loadConfig, Witness: true})
	load, readers := startLoad(t, s, 1), startGroup(t, s)
	for _, n := range s.Nodes {
		load.awaitProgress()
		n.Kill()
		load.awaitProgress()
		if n.ID == 2 {
			n.Wipe()
		}
		n.Start()
		s.AwaitWhole()
	}
	log := settle(t, s, load)
	readers.finish(s, log)
	checkReplicas(t, s, load.streams, len(log))
	if records := export(t, s.Node(3).DataDir, nil); len(records) > 0 {
		t.Errorf("the witness has %d records", len(records))
	}
}

// The single node is not the one with the lowest id, and loses its card once the others are in sync.
func TestASingleNodeBecomesTheFirstMember(t *testing.T) {
	t.Parallel()
	upstream := startCentre(t, false)
	config := loadConfig + fmt.Sprintf("mirrors: [%s]", upstream.mirror())
	s := site.New(t, site.Options{Config: config})
	first := s.Node(2)
	first.Configure(config + fmt.Sprintf("\nnode: {id: 2}\ndata_dir: %q", first.DataDir))
	first.Start()
	load, readers := startLoad(t, s, 1), startGroup(t, s)
	load.awaitProgress()
	readers.awaitCommit()
	first.Await("the mirror to have a position", func() error {
		var status nodeStatus
		if first.Status(&status); status.Mirrors[0].Records == 0 {
			return errors.New("it has sent nothing")
		}
		return nil
	})

	first.Stop()
	first.Configure(first.Config)
	for _, n := range s.Nodes {
		n.Start()
	}
	s.AwaitWhole()
	first.AwaitPartitions("three replicas", func(p kadm.PartitionDetail) bool { return p.Replicas[0] == first.ID && len(p.ISR) == 3 }, allTopics...)
	load.awaitProgress()
	first.Kill()
	first.Wipe()
	load.awaitProgress()
	first.Start()

	log := settle(t, s, load)
	readers.finish(s, log)
	checkMirrored(t, load.streams, log, upstream.records(t, s))
	checkReplicas(t, s, load.streams, len(log))
}

var describedPartition = regexp.MustCompile(`Partition: (\d+)\s+Leader: (\S+)\s+Replicas: (\S+)\s+Isr: (\S+)`)

func TestToolsShowLeaderReplicasAndISR(t *testing.T) {
	t.Parallel()
	s := site.Start(t, site.Options{Config: "topics: [{name: other, partitions: 1}]"})
	peers.Tool(t, peers.Topics, "--bootstrap-server", s.Node(3).KafkaAddr, "--create", "--topic", orders, "--replica-assignment", "1:2:3,2:3:1,3:1:2")
	expect := func(want ...string) {
		t.Helper()
		args := []string{"--bootstrap-server", s.Node(1).KafkaAddr, "--describe", "--topic", orders}
		for tool, out := range map[string]string{
			"kafka-topics": peers.Tool(t, peers.Topics, args...),
			"ferry topics": peers.Run(t, gateway.Command(t, append([]string{"topics"}, args...)...)),
		} {
			var got []string
			for _, match := range describedPartition.FindAllStringSubmatch(out, -1) {
				got = append(got, strings.Join(match[1:], " "))
			}
			if !slices.Equal(got, want) {
				t.Errorf("%s shows %q, want %q:\n%s", tool, got, want, out)
			}
		}
	}
	s.AwaitPreferred(orders)
	expect("0 1 1,2,3 1,2,3", "1 2 2,3,1 2,3,1", "2 3 3,1,2 3,1,2")

	s.Node(2).Kill()
	for _, n := range s.Others(s.Node(2)) {
		n.AwaitPartitions("node 2 to leave", func(p kadm.PartitionDetail) bool { return !slices.Contains(p.ISR, 2) }, orders)
	}
	expect("0 1 1,2,3 1,3", "1 3 2,3,1 3,1", "2 3 3,1,2 3,1")
}
