package group

// Summary is a group as it is listed.
type Summary struct {
	ID           string
	State        State
	ProtocolType string
}

// Description is a group in full. Only a stable one shows its protocol and
// subscriptions. During a rebalance, members show their previous assignments.
type Description struct {
	Summary
	Protocol string
	Members  []Member
}

// Member describes a member. Its slices are shared and must not be changed.
type Member struct {
	Identity
	ClientID   string
	ClientHost string
	Metadata   []byte
	Assignment []byte
}

func (g *group) summary() Summary {
	return Summary{ID: g.id, State: g.state, ProtocolType: g.protocolType}
}

func (g *group) describeMembers(inFull bool) []Member {
	members := make([]Member, len(g.members))
	for i, mem := range g.members {
		members[i] = Member{Identity: Identity{mem.id, mem.instanceID}, ClientID: mem.clientID, ClientHost: mem.clientHost, Assignment: mem.assignment}
		if inFull {
			members[i].Metadata = mem.protocol(g.protocol).Metadata
		}
	}
	return members
}

func (m *machine) describe(id string) Description {
	g := m.groups[id]
	if g == nil {
		return Description{Summary: Summary{ID: id, State: Dead}}
	}
	d := Description{Summary: g.summary(), Members: g.describeMembers(g.state == Stable)}
	if g.state == Stable {
		d.Protocol = g.protocol
	}
	return d
}
