package group

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
)

// actor follows the protocol as a real client does, one request at a time.
type actor struct {
	*client
	phase string // "start", "joining", "syncing" or "stable"
}

// simulation runs actors, faults and restarts against a model of the offsets.
type simulation struct {
	*world
	rng       *rand.Rand
	actors    []*actor
	crashed   []*actor
	committed map[string]int64 // by group
}

func (s *simulation) newActor(i int) *actor {
	c := s.client(fmt.Sprint("c", i))
	if i%3 == 0 {
		c = s.static(fmt.Sprint("c", i))
	}
	c.request.Group = fmt.Sprint("g", i%2)
	c.request.RequireKnownID, c.request.CanSkipAssignment = s.rng.IntN(2) == 0, s.rng.IntN(2) == 0
	c.request.Protocols = append(c.request.Protocols, subscription("sticky", "a"))
	if s.rng.IntN(2) == 0 {
		slices.Reverse(c.request.Protocols)
	}
	return &actor{c, "start"}
}

func (a *actor) waiting() bool {
	return a.phase == "joining" && a.joined == nil || a.phase == "syncing" && a.synced == nil
}

func (a *actor) step() {
	var err error
	switch {
	case a.waiting():
	case a.phase == "start":
		a.join()
		a.phase = "joining"
	case a.phase == "joining":
		if err = a.joined.Err; err == nil {
			a.phase = "syncing"
			a.sync()
		}
	case a.phase == "syncing":
		a.phase, err = "stable", a.synced.Err
	default:
		err = a.heartbeat()
	}
	if err != nil {
		a.phase = "start"
	}
	if errors.Is(err, kerr.UnknownMemberID) || errors.Is(err, kerr.FencedInstanceID) {
		a.request.MemberID = ""
	}
}

func (s *simulation) disturb() {
	i := s.rng.IntN(len(s.actors))
	a := s.actors[i]
	switch n := s.rng.IntN(100); {
	case n < 65:
		a.step()
	case n < 75:
		s.tryCommit(a)
	case n < 78 && len(s.crashed) > 0:
		s.tryCommit(s.crashed[s.rng.IntN(len(s.crashed))])
	case n < 81:
		if n == 80 {
			_ = a.leave()
		}
		s.crashed, s.actors[i] = append(s.crashed, a), s.newActor(i)
	case n < 83 && !a.waiting():
		a.request.Protocols = []Protocol{subscription("range", "a", fmt.Sprint(s.now)), subscription("sticky", "a")}
		a.phase = "start"
	case n == 83:
		s.restart()
		s.crashed = nil
		for _, a := range s.actors {
			if a.waiting() {
				a.phase = "start"
			}
		}
	case n == 84:
		s.pass(time.Duration(s.rng.Int64N(int64(2 * rebalance))))
	default:
		s.pass(time.Duration(s.rng.Int64N(int64(time.Second))))
	}
}

func (s *simulation) tryCommit(a *actor) {
	at := s.rng.Int64N(3)
	if a.commit("a", at) != nil {
		return
	}
	s.committed[a.request.Group] = at
	g := s.groups[a.request.Group]
	if g.state != Empty && (g.member(a.request.MemberID) == nil || a.generation != g.generation) {
		s.t.Fatalf("%s committed in generation %d of %d", a.request.MemberID, a.generation, g.generation)
	}
}

func (s *simulation) check() {
	var held tally
	for _, g := range s.groups {
		held.groups++
		held.members += len(g.members)
		held.pending += len(g.pending)
		held.offsets += len(g.offsets)
		for _, mem := range g.members {
			held.memberBytes += mem.size()
			if mem.onJoin != nil && g.state != PreparingRebalance || mem.onSync != nil && g.state != CompletingRebalance {
				s.t.Fatalf("%s is left waiting in a group that is %s", mem.id, g.state)
			}
			if mem.instanceID != nil && g.staticMember(mem.instanceID) != mem {
				s.t.Fatalf("instance %s has two members", *mem.instanceID)
			}
		}
		if len(g.members) > 0 && (g.state == Empty || !slices.Contains(g.members, g.leader)) {
			s.t.Fatalf("%s group of %d is led by %v", g.state, len(g.members), g.leader)
		}
		if next := g.nextDeadline(); next < g.wake || g.wake < s.wake || g.state == PreparingRebalance && next == never {
			s.t.Fatalf("%s group is due at %v, wakes at %v, the machine at %v", g.state, next, g.wake, s.wake)
		}
	}
	if held != s.held || held.members > s.limits.members || held.pending > s.limits.pending {
		s.t.Fatalf("holds %+v, counted %+v", held, s.held)
	}
	for group, at := range s.committed {
		s.wantOffset(group, "a", at)
	}
}

// settle lets the actors run undisturbed, after which each group must be stable with all of them.
func (s *simulation) settle() {
	for range 3 * rebalance / time.Second {
		for _, a := range s.actors {
			a.step()
		}
		s.pass(time.Second)
		s.check()
	}
	assigned := map[string]bool{}
	for _, a := range s.actors {
		d := s.describe(a.request.Group)
		if a.phase != "stable" || d.State != Stable || len(d.Members) != len(s.actors)/2 {
			s.t.Fatalf("%s is %s in a %s group of %d", a.request.ClientID, a.phase, d.State, len(d.Members))
		}
		assigned[string(a.synced.Assignment)] = true
	}
	if len(assigned) != len(s.actors) || assigned[""] {
		s.t.Fatalf("%d members share the assignments %v", len(s.actors), slices.Sorted(maps.Keys(assigned)))
	}
}

func TestRandomHistories(t *testing.T) {
	for seed := range uint64(150) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			w := newWorld(t, func(s *settings) {
				s.initialDelay = time.Duration(seed%2) * 3 * time.Second
				s.limits.members, s.limits.pending = 10, 4
			})
			s := &simulation{world: w, rng: rand.New(rand.NewPCG(seed, 1)), committed: map[string]int64{}}
			for i := range 8 {
				s.actors = append(s.actors, s.newActor(i))
			}
			for range 1500 {
				s.disturb()
				s.check()
			}
			s.settle()
			s.pass(2 * retention)
			if slices.ContainsFunc(s.crashed, (*actor).waiting) {
				t.Fatal("a request was never answered")
			}
			if s.flush(); s.held != (tally{}) || len(s.store) != 0 || s.wake != never {
				t.Fatalf("after everything expired: holds %+v, stores %v, wakes at %v", s.held, s.store, s.wake)
			}
		})
	}
}
