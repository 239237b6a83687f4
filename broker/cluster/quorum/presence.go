package quorum

import "ferry/broker/cluster/control"

// presence keeps this process's place among the live members.
type presence struct {
	joining bool // a Join is pending
	leaving bool
}

// present reports whether this process's Join has been applied, and so all that came before it.
func (m *member) present(meta *control.Metadata) bool {
	self := meta.Member(m.Self)
	return self != nil && self.Folder == m.id && self.Process == m.process
}

// announce proposes a Join at the start, and whenever the node has been taken for dead.
func (m *member) announce() {
	meta := m.Machine.Metadata()
	if m.presence.joining || m.presence.leaving || !m.joined() || m.present(meta) && meta.Live(m.Self) {
		return
	}
	join := m.Join
	join.Node, join.Folder, join.Process, join.Empty = m.Self, m.id, m.process, m.Folder().Holds < Records
	m.presence.joining = true
	if m.propose(control.Encode(join), func(error) { m.presence.joining = false }) != nil {
		m.presence.joining = false // the next tick tries again
	}
}

// leave proposes that the node's roles go to others.
func (m *member) leave(done func(error)) error {
	m.presence.leaving = true
	return m.propose(control.Encode(control.Leave{Node: m.Self, Process: m.process}), done)
}
