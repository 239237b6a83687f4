package cluster

import (
	"context"

	"ferry/broker"
	"ferry/broker/cluster/link"
)

// Peers implements broker.Cluster.
func (n *Node) Peers() broker.Peers { return peers{n} }

type peers struct{ node *Node }

func (p peers) IDs() (ids []int32) {
	for _, other := range p.node.Nodes() {
		if other.ID != p.node.opts.NodeID {
			ids = append(ids, other.ID)
		}
	}
	return ids
}

func (p peers) Open(ctx context.Context, node int32, service string) (broker.Stream, error) {
	stream, err := p.node.link.Open(ctx, node, service)
	if err != nil {
		return nil, err
	}
	return stream, nil
}

func (p peers) Handle(service string, handler func(context.Context, broker.Stream)) {
	p.node.link.Handle(service, func(ctx context.Context, stream *link.Stream) { handler(ctx, stream) })
}
