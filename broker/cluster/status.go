package cluster

import (
	"ferry/broker"
	"ferry/broker/cluster/control"
	"ferry/broker/cluster/quorum"
)

// Status is the cluster as this node sees it.
type Status struct {
	ClusterID string `json:"cluster_id"`
	// Joined says that this process is a member, and its broker has the cluster's topics.
	Joined bool `json:"joined"`
	Quorum bool `json:"quorum"`
	// Controller and Coordinator are -1 where there is none.
	Controller  int32 `json:"controller"`
	Coordinator int32 `json:"coordinator"`
	// Waiting says why the node has not joined, or has no quorum.
	Waiting string       `json:"waiting,omitempty"`
	Nodes   []NodeStatus `json:"nodes"`

	Partitions      int `json:"partitions"`
	Leading         int `json:"leading"`
	UnderReplicated int `json:"under_replicated"`
	Offline         int `json:"offline"`
	// Salvaged counts the times that a partition's whole ISR was wiped, and records may have been lost.
	Salvaged int `json:"salvaged"`
}

// NodeStatus is one entry of cluster.nodes.
type NodeStatus struct {
	ID      int32  `json:"id"`
	Name    string `json:"name"`
	Address string `json:"address"`
	Witness bool   `json:"witness"`
	Live    bool   `json:"live"`
	Voter   bool   `json:"voter"`
	Self    bool   `json:"self"`
}

// Status returns the cluster as it stands. The caller must not change Nodes.
func (n *Node) Status() Status { return n.stage.Load().status }

// ID implements broker.Cluster.
func (n *Node) ID() string { return n.stage.Load().status.ClusterID }

// Nodes implements broker.Cluster.
func (n *Node) Nodes() []broker.Node { return *n.nodes.Load() }

func (n *Node) describe(view quorum.View) Status {
	meta := view.Metadata
	s := Status{
		ClusterID: meta.ClusterID, Joined: view.Present, Quorum: view.InTouch,
		Controller: view.Controller, Coordinator: meta.Coordinator.Node, Waiting: view.Waiting,
	}
	if view.Refusal != nil {
		s.Waiting = view.Refusal.Error()
	}
	for _, m := range n.opts.Members {
		node := NodeStatus{ID: m.ID, Address: m.Address, Witness: m.Witness, Voter: view.Votes(m.ID), Self: m.ID == n.opts.NodeID}
		if member := meta.Member(m.ID); member != nil {
			node.Name, node.Live = member.Name, member.Live && view.Present
		}
		s.Nodes = append(s.Nodes, node)
	}
	for _, p := range meta.Partitions {
		s.Partitions++
		s.Salvaged += int(p.Salvaged)
		if len(p.ISR) < len(p.Replicas) {
			s.UnderReplicated++
		}
		if p.Leader == control.None {
			s.Offline++
		} else if p.Leader == n.opts.NodeID && view.Present {
			s.Leading++
		}
	}
	return s
}

func (n *Node) dataNodes(meta *control.Metadata) (nodes []broker.Node) {
	for _, m := range n.opts.Members {
		if m.Witness {
			continue
		}
		node := broker.Node{ID: m.ID}
		if member := meta.Member(m.ID); member != nil {
			node.Alive, node.Endpoints = member.Live, member.Endpoints
		}
		nodes = append(nodes, node)
	}
	return nodes
}
