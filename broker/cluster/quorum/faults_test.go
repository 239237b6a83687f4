package quorum

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"testing"

	"ferry/broker/cluster/control"
	"ferry/storage/state"
)

func eachSeed(t *testing.T, seeds uint64, test func(t *testing.T, seed uint64)) {
	if os.Getenv("FERRY_LONG") != "" {
		seeds *= 100
	}
	for seed := range seeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) { test(t, seed) })
	}
}

// counter is a workload: whoever takes itself for the coordinator writes a rising number.
type counter struct {
	*sim
	last, acknowledged int
	seen               map[*member]int
}

func (c *counter) value(b *box) int {
	n, _ := strconv.Atoi(string(b.Machine.Get("counter"))) // zero at first
	return n
}

func (c *counter) work() {
	for _, b := range c.boxes {
		if !b.runs() {
			continue
		}
		if value := c.value(b); value < c.seen[b.member] && b.joined() {
			c.t.Fatalf("node %d went back from %d to %d: a write was repeated or overtaken", b.node, c.seen[b.member], value)
		} else {
			c.seen[b.member] = value
		}
		meta := b.Machine.Metadata()
		for i := c.rand.IntN(3); i > 0 && b.present(meta) && meta.Coordinator.Node == b.node; i-- {
			c.last++
			n := c.last
			write := control.Write{Node: b.node, Role: control.Role{Epoch: meta.Coordinator.Epoch}, Ops: []state.Op{{Key: "counter", Value: fmt.Append(nil, n)}}}
			err := b.propose(control.Encode(write), func(err error) {
				if err == nil {
					c.acknowledged = max(c.acknowledged, n)
				} else if !errors.Is(err, control.ErrFenced) && !errors.Is(err, ErrUnknown) {
					c.t.Errorf("write %d: %v", n, err)
				}
			})
			if err != nil {
				c.t.Fatal(err)
			}
		}
	}
}

// disturb causes or ends one fault that loses no card.
func (s *sim) disturb() {
	b, other := s.boxes[s.rand.IntN(len(s.boxes))], s.boxes[s.rand.IntN(len(s.boxes))]
	switch s.rand.IntN(12) {
	case 0:
		b.crash()
	case 1:
		b.restart()
	case 2:
		for _, b := range s.boxes {
			b.restart()
		}
	case 3:
		b.frozen = true
	case 4:
		b.stalled = true
	case 5:
		s.isolate(b.node)
	case 6:
		s.cut[[2]int32{b.node, other.node}] = true
	case 7:
		s.loss, s.delay = s.rand.Float64()/3, s.rand.Float64()*0.9
	default:
		s.heal()
		s.startAll()
	}
}

// allVote reports whether every card, as it is on disk, knows that all present cards are voters.
func (s *sim) allVote() bool {
	return !slices.ContainsFunc(s.boxes, func(b *box) bool {
		return b.member == nil || len(b.unsynced) > 0 || slices.ContainsFunc(s.boxes, func(other *box) bool {
			return other.member == nil || !slices.Contains(b.conf.Voters, other.id)
		})
	})
}

func TestNothingAcknowledgedIsLostWhileOneCardFailsAtATime(t *testing.T) {
	eachSeed(t, 4, func(t *testing.T, seed uint64) {
		s := newSim(t, seed, []int{3, 3, 2, 5}[seed%4], seed%4 == 1)
		c := counter{sim: s, seen: make(map[*member]int)}
		s.settle()
		for range 60 {
			if b := s.boxes[s.rand.IntN(len(s.boxes))]; s.rand.IntN(3) == 0 && s.allVote() {
				folder := b.card.folder
				if b.wipe(); s.rand.IntN(2) == 0 {
					b.card.folder = folder // only the state is lost
				}
				b.start()
			}
			s.disturb()
			for range s.rand.IntN(50) {
				c.work()
				s.tick()
			}
		}
		s.settle()
		if value := c.value(s.boxes[0]); c.acknowledged == 0 || value < c.acknowledged {
			t.Fatalf("the counter is %d, and %d was acknowledged", value, c.acknowledged)
		}
		if len(s.histories) > 1 && len(s.boxes) > 2 {
			t.Fatalf("the cluster was founded %d times", len(s.histories))
		}
		for _, b := range s.boxes {
			if keys := len(b.card.values); keys > 8*int(b.compactEntries)+8 {
				t.Errorf("node %d stores %d keys", b.node, keys)
			}
		}
	})
}

func TestFoundingRacesEndInOneCluster(t *testing.T) {
	eachSeed(t, 50, func(t *testing.T, seed uint64) {
		s := newSim(t, seed, 2+int(seed%2), seed%4 == 3)
		keeper := s.box(1 + int32(s.rand.IntN(2)))
		keeper.card.folder = Folder{"old", Records}
		s.startAll()
		for range 12 {
			if b := s.boxes[s.rand.IntN(len(s.boxes))]; b != keeper && s.rand.IntN(3) == 0 {
				b.wipe()
				b.start()
			}
			s.disturb()
			s.run(s.rand.IntN(8))
		}
		s.settle()
		for _, b := range s.boxes {
			if id, founder := b.Machine.Metadata().ClusterID, string(b.Machine.Get("founder")); id != "old" || founder != fmt.Sprint(keeper.node) {
				t.Fatalf("node %d is in cluster %s of node %s, and node %d has the records", b.node, id, founder, keeper.node)
			}
		}
	})
}

func TestPartitionsHaveLeadersWithinThreeSecondsOfADeath(t *testing.T) {
	slowest := 0
	eachSeed(t, 30, func(t *testing.T, seed uint64) {
		s := newSim(t, seed, 3, seed%2 == 0)
		s.settle()
		s.do(s.box(1), newTopic("a", 3))
		s.run(int(seed % 7))
		victim := s.leader() // the worst case
		if seed%3 == 0 {
			victim = s.follower()
		}
		victim.crash()
		ticks := s.until("the others have taken over", func() bool {
			return !slices.ContainsFunc(s.boxes, func(b *box) bool {
				if b == victim {
					return false
				}
				if !b.inTouch() {
					t.Errorf("node %d lost touch, and so stopped leading", b.node)
				}
				return b.Machine.Metadata().Live(victim.node)
			})
		})
		if slowest = max(slowest, ticks); ticks > 30 {
			t.Fatalf("it took %d ticks", ticks)
		}
	})
	t.Logf("at most %d ticks", slowest)
}
