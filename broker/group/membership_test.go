package group

import (
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
)

func TestSecondMemberStartsARebalance(t *testing.T) {
	w := newWorld(t)
	a, b := w.client("a"), w.client("b")
	w.form(a)
	if b.join().joined != nil {
		t.Fatal("the newcomer was answered before the old member joined again")
	}
	w.want(a.heartbeat(), kerr.RebalanceInProgress)
	if d := w.describe("g"); string(d.Members[0].Assignment) != a.request.MemberID || d.Members[0].Metadata != nil || d.Members[1].Assignment != nil {
		t.Fatalf("described as %+v", d)
	}
	w.want(a.commit("a", 5), nil) // as a member does before it gives up its partitions
	w.want(a.sync().synced.Err, kerr.RebalanceInProgress)
	a.join()
	if a.generation != 2 || b.generation != 2 || len(a.joined.Members) != 2 || b.joined.Members != nil || b.joined.Leader != a.request.MemberID {
		t.Fatalf("leader got %+v, follower %+v", a.joined, b.joined)
	}
	w.want(a.heartbeat(), nil)
	w.want(a.commit("a", 6), kerr.RebalanceInProgress)
	if b.sync().synced != nil {
		t.Fatal("the follower was answered before the leader assigned")
	}
	a.sync()
	if string(b.synced.Assignment) != b.request.MemberID || b.synced.Protocol != "range" {
		t.Fatalf("follower got %+v", b.synced)
	}
	a.generation--
	w.want(a.heartbeat(), kerr.IllegalGeneration)
	w.want(a.commit("a", 7), kerr.IllegalGeneration)
	w.want(a.sync().synced.Err, kerr.IllegalGeneration)
	w.want(w.commitAlone("g", "a", 8), kerr.UnknownMemberID)
	w.wantOffset("g", "a", 5)
}

func TestJoinRefusals(t *testing.T) {
	for name, test := range map[string]struct {
		change func(*JoinRequest)
		want   error
	}{
		"no group":           {func(r *JoinRequest) { r.Group = "" }, kerr.InvalidGroupID},
		"long group":         {func(r *JoinRequest) { r.Group = strings.Repeat("g", 256) }, kerr.InvalidGroupID},
		"short session":      {func(r *JoinRequest) { r.SessionTimeout = 5999 * time.Millisecond }, kerr.InvalidSessionTimeout},
		"long session":       {func(r *JoinRequest) { r.SessionTimeout = 31 * time.Minute }, kerr.InvalidSessionTimeout},
		"unknown member":     {func(r *JoinRequest) { r.MemberID = "x" }, kerr.UnknownMemberID},
		"unknown group":      {func(r *JoinRequest) { r.Group, r.MemberID = "other", "x" }, kerr.UnknownMemberID},
		"other type":         {func(r *JoinRequest) { r.ProtocolType = "connect" }, kerr.InconsistentGroupProtocol},
		"no common protocol": {func(r *JoinRequest) { r.Protocols[0].Name = "sticky" }, kerr.InconsistentGroupProtocol},
		"no protocol":        {func(r *JoinRequest) { r.Group, r.Protocols = "other", nil }, kerr.InconsistentGroupProtocol},
		"many protocols":     {func(r *JoinRequest) { r.Protocols = append(r.Protocols, make([]Protocol, 32)...) }, kerr.InconsistentGroupProtocol},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			w.form(w.client("a"))
			b := w.client("b")
			test.change(&b.request)
			w.want(b.join().joined.Err, test.want)
			w.wantState(Stable, 1)
		})
	}
}

func TestPendingIDHoldsUpTheJoinUntilItLapses(t *testing.T) {
	w := newWorld(t)
	a, b := w.client("a"), w.client("b")
	a.request.RequireKnownID, b.request.RequireKnownID = true, true
	w.want(a.join().joined.Err, kerr.MemberIDRequired)
	w.want(b.join().joined.Err, kerr.MemberIDRequired)
	a.join()
	w.pass(session - 1)
	w.wantState(PreparingRebalance, 1)
	w.pass(1)
	w.want(a.joined.Err, nil)
	w.want(b.join().joined.Err, kerr.UnknownMemberID)
}

func TestSessionTimeout(t *testing.T) {
	w := newWorld(t)
	a, b := w.client("a"), w.client("b")
	w.form(a, b)
	w.keepAlive(session-1, b)
	w.wantState(Stable, 2)
	w.pass(1)
	w.want(a.heartbeat(), kerr.UnknownMemberID)
	w.want(b.heartbeat(), kerr.RebalanceInProgress)
	if b.join().joined.Leader != b.request.MemberID {
		t.Fatalf("the survivor does not lead: %+v", b.joined)
	}
	b.sync()
	for range 5 { // a commit is a sign of life too
		w.pass(session / 2)
		w.want(b.commit("a", 1), nil)
	}
	w.pass(session)
	w.wantState(Empty, 0)
}

func TestRebalanceTimeoutRemovesWhoeverDidNotJoin(t *testing.T) {
	w := newWorld(t)
	stuck, waiting := w.client("stuck"), w.client("waiting")
	w.form(stuck, waiting)
	w.client("new").join()
	waiting.join()
	w.keepAlive(rebalance-1, stuck)
	w.wantState(PreparingRebalance, 3)
	w.pass(1)
	w.wantState(CompletingRebalance, 2)
	w.want(waiting.joined.Err, nil)
	w.want(stuck.heartbeat(), kerr.UnknownMemberID)
}

func TestNewMemberWaitsFiveMinutesAtMost(t *testing.T) {
	w := newWorld(t)
	stuck := w.client("stuck")
	stuck.request.RebalanceTimeout = time.Hour
	w.form(stuck)
	b := w.client("b").join()
	w.keepAlive(5*time.Minute, stuck)
	w.want(b.joined.Err, kerr.UnknownMemberID)
}

func TestLeaderThatNeverAssignsIsRemoved(t *testing.T) {
	w := newWorld(t)
	a, b := w.client("a").join(), w.client("b").join()
	a.join()
	b.sync()
	w.keepAlive(rebalance, a)
	w.want(b.synced.Err, kerr.RebalanceInProgress)
	w.want(a.heartbeat(), kerr.UnknownMemberID)
	w.wantState(PreparingRebalance, 1)
}

func TestRejoinRebalancesOnlyForTheLeaderOrAChange(t *testing.T) {
	w := newWorld(t)
	a, b := w.client("a"), w.client("b")
	w.form(a, b)
	if b.join(); b.generation != 2 || b.joined.Err != nil {
		t.Fatalf("got %+v", b.joined)
	}
	w.wantState(Stable, 2)
	b.request.Protocols = []Protocol{subscription("range", "a", "b")} // as a cooperative member's second round does
	b.join()
	w.wantState(PreparingRebalance, 2)
	a.join()
	if a.join(); a.generation != 3 || len(a.joined.Members) != 2 {
		t.Fatalf("a leader that missed its answer got %+v", a.joined)
	}
	a.sync().join()
	w.wantState(PreparingRebalance, 2)
}

func TestMembersVoteForAProtocol(t *testing.T) {
	w := newWorld(t)
	offer := func(name string, protocols ...string) *client {
		c := w.client(name)
		c.request.Protocols = nil
		for _, p := range protocols {
			c.request.Protocols = append(c.request.Protocols, Protocol{p, []byte(name + p)})
		}
		return c
	}
	a := offer("a", "range", "sticky")
	w.form(a, offer("b", "rare", "sticky", "range"), offer("c", "sticky", "range"))
	if a.joined.Protocol != "sticky" || string(a.joined.Members[1].Metadata) != "bsticky" {
		t.Fatalf("got %+v", a.joined)
	}
}

func TestInitialDelayGathersMembers(t *testing.T) {
	w := newWorld(t, func(s *settings) { s.initialDelay = 3 * time.Second })
	a := w.client("a").join()
	w.pass(2 * time.Second)
	w.client("b").join()
	w.pass(3*time.Second - 1)
	w.wantState(PreparingRebalance, 2)
	w.pass(1)
	if a.generation != 1 || len(a.joined.Members) != 2 {
		t.Fatalf("got %+v", a.joined)
	}
}

func TestLeave(t *testing.T) {
	w := newWorld(t)
	a, b := w.client("a"), w.client("b")
	w.form(a, b)
	w.want(w.deleteGroup("g"), kerr.NonEmptyGroup)
	a.join()
	w.want(b.leave(), nil)
	w.want(b.leave(), kerr.UnknownMemberID)
	w.want(a.joined.Err, nil)
	w.want(a.leave(), nil)
	w.wantState(Empty, 0)
	w.want(w.deleteGroup("g"), nil)
	w.wantState(Dead, 0)
	w.want(w.deleteGroup("g"), kerr.GroupIDNotFound)
}

func TestStaticMemberRestartsWithoutARebalance(t *testing.T) {
	w := newWorld(t)
	old, other := w.static("a"), w.static("b")
	w.form(old, other)
	fresh := w.static("a").join()
	if fresh.generation != old.generation || !fresh.joined.SkipAssignment || fresh.joined.Leader != fresh.request.MemberID {
		t.Fatalf("got %+v", fresh.joined)
	}
	if got := fresh.sync().synced.Assignment; string(got) != old.request.MemberID {
		t.Fatalf("got assignment %q", got)
	}
	w.restart()
	w.want(other.heartbeat(), nil)
	w.want(fresh.heartbeat(), nil)
	w.want(old.heartbeat(), kerr.FencedInstanceID)
	w.want(old.commit("a", 1), kerr.FencedInstanceID)
	w.want(old.leave(), kerr.FencedInstanceID)
	w.want(old.join().joined.Err, kerr.FencedInstanceID)

	ancient := w.static("a")
	ancient.request.CanSkipAssignment = false
	if got := ancient.join().joined; got.Leader != fresh.request.MemberID || got.Members != nil {
		t.Fatalf("a client that cannot skip was told to assign: %+v", got)
	}
	w.want(w.leave("g", []Identity{{InstanceID: ancient.request.InstanceID}})[0], nil)
	w.wantState(PreparingRebalance, 1)
}

func TestStaticMemberRestartsDuringARebalance(t *testing.T) {
	w := newWorld(t)
	a, old := w.static("a").join(), w.static("b").join()
	a.join()
	old.sync()
	second := w.static("b").join()
	w.want(old.synced.Err, kerr.FencedInstanceID)
	w.wantState(PreparingRebalance, 2) // the leader was about to assign to the old id
	w.static("b").join()
	w.want(second.joined.Err, kerr.FencedInstanceID)
}

func TestAbsentStaticMemberKeepsItsPlaceButNotTheLead(t *testing.T) {
	w := newWorld(t)
	absent := w.static("a")
	absent.request.SessionTimeout = 20 * time.Minute
	w.form(absent)
	b := w.client("b").join()
	w.pass(rebalance)
	if b.joined.Leader != b.request.MemberID || len(b.joined.Members) != 2 {
		t.Fatalf("got %+v", b.joined)
	}
}

func TestMembersCarryOnAfterARestart(t *testing.T) {
	w := newWorld(t)
	a, b := w.client("a"), w.client("b")
	w.form(a, b)
	w.pass(session - 1)
	w.restart()
	w.keepAlive(session-1, a)
	w.wantState(Stable, 2)
	w.want(a.commit("a", 1), nil)
	if got := a.sync().synced.Assignment; string(got) != a.request.MemberID {
		t.Fatalf("got assignment %q", got)
	}
	w.pass(1)
	w.wantState(PreparingRebalance, 1)
}

func TestGroupTooLargeToStoreJoinsAgainAfterARestart(t *testing.T) {
	w := newWorld(t, func(s *settings) { s.maxRecordBytes = 40 })
	a := w.client("a")
	w.form(a)
	w.want(a.commit("a", 3), nil)
	w.restart()
	w.want(a.heartbeat(), kerr.UnknownMemberID)
	w.pass(retention - 1)
	w.restart()
	w.wantOffset("g", "a", 3)
	w.pass(startGrace)
	w.wantState(Dead, 0)
}

func TestMembershipLimits(t *testing.T) {
	w := newWorld(t, func(s *settings) { s.limits = tally{groups: 2, members: 2, pending: 2, memberBytes: 500, offsets: 9} })
	in := func(group string) *client {
		c := w.client("c")
		c.request.Group = group
		return c
	}
	refused := func(err error, limit string) {
		t.Helper()
		if w.want(err, kerr.GroupMaxSizeReached); !strings.HasPrefix(w.refusal, limit) {
			t.Fatalf("logged the limit %q, want %q", w.refusal, limit)
		}
	}
	a, b := in("g"), in("h").join()
	w.form(a)
	refused(in("g").join().joined.Err, "members")
	refused(in("i").join().joined.Err, "groups")
	w.want(b.leave(), nil)
	big := in("i") // takes the place of h, which is unused
	big.request.Protocols[0].Metadata = make([]byte, 500)
	refused(big.join().joined.Err, "bytes")
	w.wantState(Stable, 1)

	a.join()
	w.sync(SyncRequest{
		Group: "g", Identity: a.request.Identity, Generation: a.generation,
		Assignments: map[string][]byte{a.request.MemberID: make([]byte, 500)},
	}, func(result SyncResult) { a.synced = &result })
	refused(a.synced.Err, "bytes")

	var asked []*client
	for range 3 {
		c := in("i")
		c.request.RequireKnownID = true
		asked = append(asked, c.join())
		w.pass(1)
	}
	w.want(asked[0].join().joined.Err, kerr.UnknownMemberID)
	w.want(asked[1].leave(), nil)
	w.want(asked[2].join().joined.Err, nil)
}
