package control

import (
	"cmp"
	"fmt"
	"slices"
)

// Join makes a node live. A node sends it when it starts, and again after it was taken for dead.
type Join struct {
	Node      int32
	Witness   bool
	Name      string
	Endpoints []string
	// A node with another Folder than before may lack records that it had
	// confirmed, and leaves each ISR that has another member.
	Process, Folder uint64
	Empty           bool // it has no records at all
}

func (c Join) change(m *Metadata) error {
	member := m.Member(c.Node)
	if member == nil {
		if len(m.Members) >= MaxMembers {
			return fmt.Errorf("%w: a cluster has at most %d nodes", ErrLimit, MaxMembers)
		}
		m.Members = append(m.Members, Member{ID: c.Node})
		slices.SortFunc(m.Members, func(a, b Member) int { return cmp.Compare(a.ID, b.ID) })
		member = m.Member(c.Node)
	}
	if member.Run != 0 && member.Process == c.Process {
		member.Live = !member.Stopped
		return nil
	}
	replaced := member.Run != 0 && member.Folder != c.Folder
	*member = Member{
		ID: c.Node, Witness: c.Witness, Name: c.Name, Endpoints: c.Endpoints,
		Run: m.Changes, Process: c.Process, Folder: c.Folder, Live: true,
	}
	if m.Coordinator.Node == c.Node {
		m.Coordinator.Node = None
	}
	m.editPartitions(func(_ PartitionID, p *Partition) {
		if p.Leader == c.Node {
			p.Leader = None // whoever is elected gets a new epoch
		}
		switch {
		case replaced && c.Empty:
			p.forget(c.Node)
		case replaced:
			p.dropUnlessLast(c.Node)
		}
		if c.Witness {
			p.unassign(c.Node, m.dataNodes())
		}
	})
	return nil
}

// Leave is a node's clean stop. Only another process of it can join again.
type Leave struct {
	Node    int32
	Process uint64
}

func (c Leave) change(m *Metadata) error {
	member := m.Member(c.Node)
	if member == nil || member.Process != c.Process {
		return ErrStale
	}
	member.Live, member.Stopped = false, true
	return nil
}

// Down declares nodes dead, unless they have started again since.
type Down struct {
	Runs map[int32]uint64
}

func (c Down) change(m *Metadata) error {
	for i, member := range m.Members {
		if run, named := c.Runs[member.ID]; named && run == member.Run {
			m.Members[i].Live = false
		}
	}
	return nil
}

// Retire removes a node that is no longer configured. Its replicas go to other nodes.
type Retire struct{ Node int32 }

func (c Retire) change(m *Metadata) error {
	if member := m.Member(c.Node); member == nil || member.Live {
		return ErrStale
	}
	if !m.CanRetire(c.Node) {
		return fmt.Errorf("%w: node %d is the last in sync for a partition", ErrIneligible, c.Node)
	}
	m.Members = slices.DeleteFunc(m.Members, func(member Member) bool { return member.ID == c.Node })
	m.editPartitions(func(_ PartitionID, p *Partition) { p.unassign(c.Node, nil) })
	return nil
}

// CanRetire reports whether every partition has another node in sync.
func (m *Metadata) CanRetire(node int32) bool {
	for _, p := range m.Partitions {
		if len(p.ISR) == 1 && p.ISR[0] == node {
			return false
		}
	}
	return true
}

// chooseCoordinator leaves the role where it is for as long as that node lives.
func (m *Metadata) chooseCoordinator() {
	if m.Live(m.Coordinator.Node) {
		return
	}
	m.Coordinator.Node = None
	nodes := m.dataNodes()
	if i := slices.IndexFunc(nodes, m.Live); i >= 0 {
		m.Coordinator = Coordinator{nodes[i], m.Coordinator.Epoch + 1}
	}
}
