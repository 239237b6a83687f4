package replica

import (
	"slices"
	"testing"
	"time"

	"ferry/broker"
	"ferry/broker/cluster/control"
)

// scripted runs a story in a cluster that has settled. Node 1 leads the ledger's partition.
func scripted(t *testing.T, story func(w *world, l *ledger, d *device)) {
	err := simulate(t, 1, sabotage{}, new(tally), func(w *world) {
		w.converge()
		story(w, w.ledgers[0], w.senders[0].(*device))
	})
	if err != nil {
		t.Fatal(err)
	}
}

func (w *world) wantISR(l *ledger, isr ...int32) {
	if got := w.meta().Partition(l.id).ISR; !slices.Equal(got, isr) {
		w.failf("the ISR is %v, want %v", got, isr)
	}
}

func (w *world) submit(d *device) {
	for d.attempt == nil {
		d.send(w, true)
	}
}

func (w *world) stream(follower, leader int32) *stream {
	return w.streams[slices.IndexFunc(w.streams, func(s *stream) bool { return s.follower.id == follower && s.leader.id == leader })]
}

func TestLaggingFollowerLeavesAndRejoinsUnderLoad(t *testing.T) {
	scripted(t, func(w *world, l *ledger, d *device) {
		s := w.stream(3, 1)
		s.stalled = true
		w.clock.Advance(time.Hour)
		w.round()
		w.wantISR(l, 1, 2, 3) // it lacks nothing

		w.submit(d)
		began := w.now()
		for !d.idle() {
			w.round()
		}
		if waited := w.now() - began; waited < maxLag || waited > maxLag+time.Second {
			w.failf("the acknowledgement took %v", waited)
		}
		w.wantISR(l, 1, 2)

		// The high watermark is ahead of each of its fetches, until the leader holds it back.
		s.stalled = false
		for range 10 {
			w.submit(d)
			w.sync(w.nodes[0])
			for range 3 {
				w.exchange(w.stream(2, 1))
				w.sync(w.nodes[1])
			}
			w.do(func() { w.exchange(s); w.sync(w.nodes[2]); w.decide(w.nodes[0], false) })
		}
		w.wantISR(l, 1, 2, 3)
	})
}

func TestLeaderThatLostRecordsStandsDown(t *testing.T) {
	scripted(t, func(w *world, l *ledger, d *device) {
		n := w.nodes[0]
		earlier := n.disk.Kill()
		w.submit(d)
		w.converge()
		w.stop(n, earlier)
		w.start(n, false)
		w.must(w.commit(control.Prefer{Node: 1}))
		w.learn(n, len(w.history)-1, true)
		w.learn(w.nodes[1], len(w.history)-1, true)
		// No step is checked until it has resigned: it is in sync by control's word alone.
		s := w.stream(2, 1)
		w.sendFetch(s)
		w.deliverFetch(s, &s.fetches)
		for len(n.proposals) > 0 {
			w.decide(n, false)
		}
		w.wantISR(l, 2, 3)
		w.converge()
	})
}

func TestHurryReachesFollowers(t *testing.T) {
	scripted(t, func(w *world, l *ledger, _ *device) {
		n := w.nodes[0]
		commit, err := n.AppendLocal(w.ctx, []broker.Message{{Partition: l.on(n), Record: (&source{name: "blocked"}).record(w)}})
		w.must(err)
		w.sync(n)
		exchange := func() {
			for range 3 {
				w.exchange(w.stream(2, 1))
				w.exchange(w.stream(3, 1))
			}
		}
		if exchange(); l.end != 0 {
			w.failf("followers synced before their commit interval was over")
		}
		commit.Hurry(1)
		if exchange(); l.end != 1 {
			w.failf("followers were not hurried")
		}
	})
}
