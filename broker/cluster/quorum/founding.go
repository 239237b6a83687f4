package quorum

import (
	"errors"
	"fmt"
	"slices"

	pb "go.etcd.io/raft/v3/raftpb"

	"ferry/broker/cluster/control"
)

// Holding says what a data folder has to lose.
type Holding uint8

// Holdings, from least to most.
const (
	Nothing Holding = iota
	Topics
	Records
)

// Folder describes a node's data.
type Folder struct {
	ClusterID string
	Holds     Holding
}

// fits reports whether the folder can join a cluster without losing records.
func (f Folder) fits(clusterID string) bool { return f.Holds < Records || f.ClusterID == clusterID }

// peer is another node's last hello.
type peer struct {
	hello
	at int64
}

func (m *member) nodeList() string { return fmt.Sprint(m.Nodes) }

func (m *member) sayHello() {
	if m.inTouch() && m.now%helloTicks != 0 {
		return
	}
	h := hello{
		ID: m.id, Nodes: m.nodeList(), Folder: m.Folder(),
		History: m.history, Led: m.joined() && m.inTouch(), Applied: m.applied, End: m.logEnd(),
	}
	if m.joined() {
		h.Folder.ClusterID = m.Machine.Metadata().ClusterID
	}
	for _, node := range m.Nodes {
		if node.ID != m.Self {
			h.Echo, h.Knows = m.peers[node.ID].ID, m.memberOf(node.ID)
			m.world.send(node.ID, frame{hello: &h}.encode())
		}
	}
}

// recent returns a node's hello if it is new, and shows that the node hears this one.
func (m *member) recent(node int32) (hello, bool) {
	p := m.peers[node]
	return p.hello, p.Echo == m.id && m.now-p.at <= electionTicks
}

func (m *member) hearHello(h hello) {
	node := nodeOf(h.ID)
	m.peers[node] = peer{h, m.now}
	if !m.leads() && h.ID == m.memberOf(node) {
		m.heard[h.ID] = m.now // for when this member is elected
	}
	if h.Echo != m.id || h.History == 0 {
		return
	}
	ours := m.Machine.Metadata().ClusterID
	switch theirs := h.Folder.ClusterID; {
	case !m.joined():
		if folder := m.Folder(); !folder.fits(theirs) {
			m.refuseForeign(folder.ClusterID, node, theirs)
		}
	case h.History == m.history:
		if h.Applied >= m.applied && h.Knows != m.id {
			m.beginAgain("the cluster has gone on without this folder")
		}
	case !h.Led || m.inTouch() || m.now < adriftTicks:
	case theirs == ours:
		m.beginAgain("the cluster has been founded anew without this folder")
	default:
		m.refuseForeign(ours, node, theirs)
	}
}

func (m *member) refuseForeign(ours string, node int32, theirs string) {
	m.refusal = fmt.Errorf("this data folder belongs to cluster %s, and node %d to cluster %s: "+
		"their records cannot be merged, so move this folder away to join with an empty one", ours, node, theirs)
}

// seekCluster founds a cluster, but only when every configured node says that it knows of none.
func (m *member) seekCluster() {
	if s := m.sessions[m.id]; s.Process != m.process && s.Process>>32 >= m.process>>32 {
		m.beginAgain("its folder is an old copy")
	}
	hopeful := m.hopeful
	if m.waiting, m.hopeful = "", m.now; m.joined() && (m.inTouch() || m.leads()) {
		return
	}
	others, unheard := make(map[int32]hello), []int32(nil)
	for _, node := range m.Nodes {
		if h, ok := m.recent(node.ID); ok {
			others[node.ID] = h
		} else if node.ID != m.Self {
			unheard = append(unheard, node.ID)
		}
	}
	known := slices.ContainsFunc(m.Nodes, func(node Node) bool { return others[node.ID].History != 0 })
	differs := slices.IndexFunc(m.Nodes, func(node Node) bool { return others[node.ID].ID != 0 && others[node.ID].Nodes != m.nodeList() })
	switch {
	case known && !m.joined():
		m.waiting = "waiting to be admitted, for which the members need a quorum"
	case len(unheard) > 0 && m.joined():
		m.waiting = fmt.Sprintf("there is no quorum: no contact with nodes %v", unheard)
	case len(unheard) > 0:
		m.waiting = fmt.Sprintf("a new cluster needs all its nodes once: no contact with nodes %v", unheard)
	case differs >= 0:
		m.waiting = fmt.Sprintf("node %d has another list in cluster.nodes", m.Nodes[differs].ID)
	case !m.joined():
		m.foundIfChosen(others)
	default:
		var stranded bool
		if stranded, m.waiting = m.stranded(others); stranded {
			if m.hopeful = hopeful; !known || m.now-hopeful >= strandedTicks {
				m.carryOn()
			}
		}
	}
}

// foundIfChosen picks the data node that holds most, and of those the first. Every node picks the same.
func (m *member) foundIfChosen(others map[int32]hello) {
	founder, most := control.None, Nothing
	var withRecords []int32
	for _, node := range m.Nodes {
		holds := others[node.ID].Folder.Holds
		if node.ID == m.Self {
			holds = m.Folder().Holds
		}
		if holds == Records {
			withRecords = append(withRecords, node.ID)
		}
		if !node.Witness && (founder == control.None || holds > most) {
			founder, most = node.ID, holds
		}
	}
	m.waiting = fmt.Sprintf("waiting for node %d to found the cluster", founder)
	if len(withRecords) > 1 {
		m.waiting = fmt.Sprintf("nodes %v each have records of their own, and a cluster starts from those of one: "+
			"move the data folders of the others away", withRecords)
		if slices.Contains(withRecords[1:], m.Self) {
			m.refusal = errors.New(m.waiting)
		}
		return
	}
	if founder != m.Self {
		return
	}
	founding, err := m.Found()
	if err != nil {
		m.refusal = fmt.Errorf("founding the cluster: %w", err)
		return
	}
	founding.ClusterID, founding.Founder = m.Folder().ClusterID, m.Self
	for _, node := range m.Nodes {
		founding.Members = append(founding.Members, control.Member{ID: node.ID, Witness: node.Witness})
	}
	m.Logger.Info("founding the cluster", "cluster", founding.ClusterID, "topics", len(founding.Topics))
	m.found(founding.Snapshot())
}

// found begins a history in which this member is the only voter. It admits the others as it would any newcomer.
func (m *member) found(machine []byte) {
	snapshot := &pb.Snapshot{
		Data: image{m.world.random() | 1, m.sessions, machine}.encode(),
		Metadata: &pb.SnapshotMetadata{
			Index: new(m.store.lastIndex() + 1), Term: new(m.store.hard.GetTerm() + 1),
			ConfState: &pb.ConfState{Voters: []memberID{m.id}},
		},
	}
	for i := range m.writes {
		m.writes[i].responses = nil // they are for the Raft that ends here
	}
	m.write(m.store.install(snapshot), true, nil)
	if err := m.restore(snapshot); err != nil {
		panic(err) // it was made just now
	}
	m.forget()
	m.startRaft()
	_ = m.raft.Campaign() // has no error for a voter
}
