package cluster

import "ferry/broker/cluster/link"

// Link returns the way to the other nodes, for a part that has a service of its own there. The node must have started.
func (n *Node) Link() *link.Link { return n.link }
