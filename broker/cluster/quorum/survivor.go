package quorum

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	pb "go.etcd.io/raft/v3/raftpb"
)

// strandedTicks gives two members that hear each other every chance of an election.
const strandedTicks = 100

// logEnd orders logs as an election does.
type logEnd struct{ Term, Index uint64 }

func (e logEnd) compare(other logEnd) int {
	return cmp.Or(cmp.Compare(e.Term, other.Term), cmp.Compare(e.Index, other.Index))
}

func (m *member) logEnd() logEnd {
	last := m.store.lastIndex()
	return logEnd{must(m.store.Term(last)), last}
}

// stranded is for a member without a leader that hears every configured node.
// It reports whether lost cards have made a quorum impossible, and this member
// has the best of what is left; otherwise it says why it waits.
//
// A commit is on two cards or more, so with one lost nothing is. With more
// lost something may be, which does no harm only if their records are gone too.
func (m *member) stranded(others map[int32]hello) (yes bool, waiting string) {
	var lost, fellows []hello
	for _, id := range m.conf.Voters {
		if h, configured := others[nodeOf(id)]; configured && h.ID != id {
			lost = append(lost, h)
		} else if !configured && id != m.id {
			return false, fmt.Sprintf("there is no quorum, and the voter %d is not in cluster.nodes", nodeOf(id))
		}
	}
	for _, h := range others {
		if h.History != 0 {
			fellows = append(fellows, h)
		}
	}
	// One fellow can commit nothing once this member has left. Two might.
	electable := slices.Contains(m.conf.Voters, m.id) && 2*len(lost) < len(m.conf.Voters)
	if len(lost) == 0 || electable || len(fellows) > 1 || slices.ContainsFunc(fellows, m.yieldsTo) {
		return false, "waiting for the cluster's members to elect a controller"
	}
	if len(lost) > 1 && slices.ContainsFunc(lost, func(h hello) bool { return h.Folder.Holds == Records }) {
		return false, "there is no quorum: several nodes have lost their vote and kept records, which this node may know too little about"
	}
	return true, "waiting to see whether the remaining members can elect a controller"
}

func (m *member) yieldsTo(fellow hello) bool {
	return fellow.Led || fellow.History != m.history ||
		cmp.Or(fellow.End.compare(m.logEnd()), cmp.Compare(fellow.ID, m.id)) > 0
}

// carryOn founds the cluster anew from this member's state.
func (m *member) carryOn() {
	m.Logger.Warn("lost cards have left the cluster without a quorum; it goes on from this node's state")
	m.applyRest()
	m.found(m.Machine.Snapshot())
}

// applyRest applies the commands of the whole log, committed or not, for a history that ends here.
func (m *member) applyRest() {
	if m.applied == m.store.lastIndex() {
		return
	}
	for _, e := range must(m.store.Entries(m.applied+1, m.store.lastIndex()+1, math.MaxUint64)) {
		if m.applied++; e.GetType() == pb.EntryNormal {
			m.applyCommand(e.Data)
		} else if change := parseMembership(e.Data); change.GetType() == pb.ConfChangeAddLearnerNode {
			m.conf = &pb.ConfState{Voters: m.conf.Voters, Learners: append(slices.Clone(m.conf.Learners), change.GetNodeId())} // its commands count
		}
	}
}
