package quorum

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"testing"

	"ferry/broker/cluster/control"
	"ferry/storage/state"
)

func settled(t *testing.T, nodes int) *sim {
	s := newSim(t, 1, nodes, false)
	s.settle()
	return s
}

func (s *sim) wantTopic(name string) {
	s.t.Helper()
	for _, node := range s.nodes {
		if s.box(node.ID).Machine.Metadata().Topic(name) == nil {
			s.t.Fatalf("node %d lacks topic %s", node.ID, name)
		}
	}
}

func TestIdleClusterWritesNothing(t *testing.T) {
	s := settled(t, 3)
	s.do(s.box(2), newTopic("a", 3))
	for _, down := range []bool{false, true} {
		if down {
			s.follower().crash()
		}
		s.run(100)
		for _, b := range s.boxes {
			b.synced = 0
		}
		s.run(3000)
		for _, b := range s.boxes {
			if b.synced > 0 {
				t.Errorf("node %d wrote %d times in five idle minutes (a node down: %v)", b.node, b.synced, down)
			}
		}
	}
}

func TestBlankCardDoesNotVoteAwayWhatItPromised(t *testing.T) {
	s := settled(t, 3)
	leader, behind := s.leader(), s.follower()
	wiped := s.follower(behind)
	s.isolate(behind.node)
	s.do(leader, newTopic("promised", 3))
	leader.crash()
	wiped.wipe()
	wiped.start()
	s.heal()
	for range 600 {
		if s.tick(); behind.leads() || wiped.joined() {
			t.Fatal("the node that was behind went on with the help of a blank card")
		}
	}
	s.settle()
	s.wantTopic("promised")
}

func TestBlankMajorityWaitsForTheLastCardAndGoesOnFromIt(t *testing.T) {
	s := settled(t, 3)
	s.do(s.box(3), newTopic("a", 3))
	old := s.box(1).card.clone()
	s.box(3).crash()
	for _, b := range s.boxes[:2] {
		b.wipe()
		b.start()
	}
	s.run(600)
	if first := s.box(1); first.joined() || !strings.Contains(first.waiting, "nodes [3]") {
		t.Fatalf("two blank nodes: joined is %v, and they say %q", first.joined(), first.waiting)
	}
	s.settle()
	s.wantTopic("a")
	if p := s.box(1).Machine.Metadata().Topic("a").Partitions[0]; !slices.Equal(p.ISR, []int32{3}) || p.Leader != 3 {
		t.Fatalf("only node 3 has records, and a partition is %+v", p)
	}

	s.box(1).crash()
	s.box(1).card = old // from before the new founding
	s.settle()
}

func TestSurvivorThatMayBeBehindDoesNotOverruleNodesWithRecords(t *testing.T) {
	s := settled(t, 3)
	for _, b := range s.boxes[:2] {
		b.crash()
		clear(b.card.values)
		b.start()
	}
	s.run(600)
	if last := s.box(3); len(s.histories) > 1 || !strings.Contains(last.waiting, "lost their vote") {
		t.Fatalf("%d foundings, and the survivor says %q", len(s.histories), last.waiting)
	}
}

func TestMembersThatCouldElectDoNotFoundAnew(t *testing.T) {
	for _, way := range [][2]int32{{1, 2}, {2, 1}} {
		s := settled(t, 3)
		s.cut[way] = true
		s.box(3).wipe()
		s.box(3).start()
		s.run(3 * strandedTicks)
		if s.settle(); len(s.histories) > 1 {
			t.Fatal("a link that failed one way had the cluster founded again")
		}
	}
}

func TestAnyTwoOfThreeStartAfterAPowerCut(t *testing.T) {
	for dead := range int32(3) {
		s := settled(t, 3)
		for _, b := range s.boxes {
			if b.crash(); b.node != dead+1 {
				b.start()
			}
		}
		s.do(s.leader(), newTopic("a", 3))
	}
}

func TestOldCopyOfACardBecomesANewMember(t *testing.T) {
	for name, meanwhile := range map[string]func(*sim, *box){
		"the log has grown":   func(s *sim, b *box) { s.do(b, newTopic("later", 3)) },
		"it has been started": func(s *sim, b *box) { b.restart(); s.settle(); b.crash(); s.leader().restart() },
		"it was replaced":     func(s *sim, b *box) { b.wipe(); s.settle() },
	} {
		t.Run(name, func(t *testing.T) {
			s := settled(t, 3)
			s.do(s.box(1), newTopic("a", 3))
			s.settle()
			b := s.follower()
			id, copied := b.id, b.card.clone()
			meanwhile(s, b)
			b.crash()
			b.card = copied
			s.settle()
			if p := b.Machine.Metadata().Topic("a").Partitions[0]; b.id == id || slices.Contains(p.ISR, b.node) {
				t.Fatalf("member %x is now %x, and the ISR %v", id, b.id, p.ISR)
			}
		})
	}
}

func TestDamagedCardBecomesANewMember(t *testing.T) {
	for name, damage := range map[string]func(*box){
		"a changed snapshot": func(b *box) { b.card.values[b.store.head.chunkKey(0)] = []byte("other") },
		"a missing entry":    func(b *box) { delete(b.card.values, entryKey(b.store.lastIndex()-1)) },
		"a damaged journal":  func(b *box) { b.forgetful = true },
	} {
		t.Run(name, func(t *testing.T) {
			s := settled(t, 3)
			s.do(s.box(1), newTopic("a", 3))
			s.settle()
			b := s.follower()
			id := b.id
			damage(b)
			s.isolate(b.node)
			b.restart()
			s.run(5)
			b.restart() // before anyone has heard of it
			s.settle()
			if p := b.Machine.Metadata().Topic("a").Partitions[0]; b.id == id || slices.Contains(p.ISR, b.node) {
				t.Fatalf("member %x is now %x, and the ISR %v", id, b.id, p.ISR)
			}
		})
	}
}

func TestFounderIsTheNodeThatHoldsMost(t *testing.T) {
	for founder, holds := range map[int32][]Holding{
		1: {Nothing, Nothing, Nothing, Topics}, 2: {Nothing, Topics, Topics, Nothing}, 3: {Topics, Nothing, Records, Nothing},
	} {
		s := newSim(t, 1, 4, true)
		for i, b := range s.boxes {
			b.card.folder.Holds = holds[i]
		}
		id := s.box(founder).card.folder.ClusterID
		s.settle()
		if last := s.box(4); string(last.Machine.Get("founder")) != fmt.Sprint(founder) || last.Machine.Metadata().ClusterID != id {
			t.Errorf("with %v node %s founded the cluster", holds, last.Machine.Get("founder"))
		}
	}
}

func TestWhatCannotBeOneClusterIsRefused(t *testing.T) {
	t.Run("two nodes with records", func(t *testing.T) {
		s := newSim(t, 1, 3, false)
		s.box(1).card.folder.Holds, s.box(3).card.folder.Holds = Records, Records
		s.startAll()
		s.run(300)
		if err := s.box(3).refusal; len(s.histories) > 0 || err == nil || !strings.Contains(err.Error(), "nodes [1 3] each have records") {
			t.Fatalf("%d foundings, and the refusal: %v", len(s.histories), err)
		}
		s.box(3).wipe()
		s.settle()
	})
	t.Run("different lists of nodes", func(t *testing.T) {
		s := newSim(t, 1, 3, false)
		s.box(1).start()
		s.nodes = []Node{{ID: 1}, {ID: 2, Witness: true}, {ID: 3}}
		s.startAll()
		s.run(300)
		if says := s.box(1).waiting; len(s.histories) > 0 || !strings.Contains(says, "node 2 has another list") {
			t.Fatalf("%d foundings, and node 1 says %q", len(s.histories), says)
		}
	})
	t.Run("a card of another cluster", func(t *testing.T) {
		other := newSim(t, 2, 3, false)
		other.settle()
		s := settled(t, 3)
		b := s.follower()
		b.crash()
		b.card = other.box(b.node).card
		b.start()
		s.until("the card is refused", func() bool { return b.refusal != nil })
		s.do(s.leader(), newTopic("a", 3))
	})
	t.Run("a card of another node", func(t *testing.T) {
		s := settled(t, 3)
		config := Config{Self: 2, Machine: control.NewMachine(), Logger: slog.New(slog.DiscardHandler)}
		if _, err := newMember(config, s.box(2), s.box(1).card); err == nil || !strings.Contains(err.Error(), "that of node 1") {
			t.Fatal(err)
		}
	})
}

func TestNodesAreAddedAndRetiredByRollingRestarts(t *testing.T) {
	s := settled(t, 3)
	s.do(s.box(1), newTopic("a", 3))
	roll := func() {
		for _, node := range s.nodes {
			s.box(node.ID).restart()
			s.run(60)
		}
		s.until("the cluster is whole", s.whole)
	}
	s.add(false).start()
	roll()
	s.box(2).crash()
	s.nodes = slices.Delete(slices.Clone(s.nodes), 1, 2)
	roll()
	for _, p := range s.box(4).Machine.Metadata().Partitions {
		if !slices.Equal(slices.Sorted(slices.Values(p.Replicas)), []int32{1, 3, 4}) {
			t.Fatalf("a partition is %+v", p)
		}
	}
}

func TestControllerWithAStalledCardIsReplaced(t *testing.T) {
	s := settled(t, 3)
	stalled, other := s.leader(), s.follower()
	stalled.stalled = true
	s.do(other, newTopic("a", 3))
	s.run(stallTicks - 10)
	if !stalled.leads() {
		t.Fatal("a pause of four seconds cost the lead")
	}
	s.until("it is taken for dead", func() bool { return !other.Machine.Metadata().Live(stalled.node) })
	s.settle()
}

func TestPreferredLeaderReturnsAfterAWhileInSync(t *testing.T) {
	s := settled(t, 3)
	topic := newTopic("a", 3)
	s.do(s.box(1), topic)
	id := control.PartitionID{Topic: topic.ID}
	partition := func() *control.Partition { return s.box(2).Machine.Metadata().Partition(id) }
	s.box(1).crash()
	s.until("node 2 leads", func() bool { return partition() != nil && partition().Leader == 2 })
	s.settle()
	s.run(2 * preferTicks)
	p := partition()
	s.do(s.box(2), control.ChangeISR{
		Partition: id, Leader: 2, Epoch: p.Epoch, Version: p.Version, ISR: p.Replicas,
		Runs: map[int32]uint64{1: s.box(2).Machine.Metadata().Member(1).Run},
	})
	if ticks := s.until("node 1 leads", func() bool { return partition().Leader == 1 }); ticks < preferTicks-2 || ticks > preferTicks+5 {
		t.Fatalf("it took %d ticks", ticks)
	}
}

func TestLeavingControllerIsSucceededAtOnce(t *testing.T) {
	s := settled(t, 3)
	leaving, left := s.leader(), false
	if err := leaving.leave(func(err error) { left = err == nil }); err != nil {
		t.Fatal(err)
	}
	s.until("it has left", func() bool { return left })
	if ticks := s.until("it has abdicated", func() bool { return !leaving.abdicate() && s.leader() != leaving }); ticks >= electionTicks {
		t.Fatalf("it took %d ticks", ticks)
	}
	if s.run(100); s.leader().Machine.Metadata().Live(leaving.node) {
		t.Fatal("it joined again")
	}
}

func TestPendingProposalsAreBounded(t *testing.T) {
	s := settled(t, 3)
	b := s.follower()
	s.isolate(b.node)
	if err := b.propose(make([]byte, MaxCommandBytes+1), nil); !errors.Is(err, ErrTooLarge) {
		t.Fatal(err)
	}
	accepted, answered := 0, 0
	for ; b.propose(make([]byte, 16<<10), func(error) { answered++ }) == nil; accepted++ {
		if accepted > maxPendingBytes>>14 {
			t.Fatal("the queue has no bound")
		}
	}
	if s.settle(); answered != accepted {
		t.Fatalf("%d of %d proposals have an outcome", answered, accepted)
	}
}

func TestLargeStateReachesABlankCardAndSurvivesARestart(t *testing.T) {
	s := settled(t, 3)
	role := s.box(1).Machine.Metadata().Coordinator
	writer, value := s.box(role.Node), bytes.Repeat([]byte{7}, 3*chunkBytes)
	s.do(writer, control.Write{Node: role.Node, Role: control.Role{Epoch: role.Epoch}, Ops: []state.Op{{Key: "group/\xff", Value: value}}})
	b := s.follower(writer)
	b.wipe()
	s.settle()
	if b.restart(); !bytes.Equal(b.Machine.Get("group/\xff"), value) {
		t.Fatal("the value is not in the stored snapshot")
	}

	b.crash()
	b.card.values["group/stale"] = []byte{1}
	if err := Release(t.Context(), b.card, "group/"); err != nil || len(b.card.values) != 1 || !bytes.Equal(b.card.values["group/\xff"], value) {
		t.Fatalf("the released card has %d keys: %v", len(b.card.values), err)
	}
}

func (c *card) Sync(_ context.Context, ops []state.Op, _ bool) error {
	c.apply(ops)
	return nil
}

func (*card) Drain(context.Context) error { return nil }
