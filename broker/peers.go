package broker

import "context"

// Peers are the other data nodes, for a part that has a service of its own on each. A lone broker has none.
type Peers interface {
	IDs() []int32
	// Open starts a stream to a node's service. ctx bounds only the opening.
	Open(ctx context.Context, node int32, service string) (Stream, error)
	// Handle has handler serve each stream that a peer opens to the service. Its context ends with the stream.
	Handle(service string, handler func(context.Context, Stream))
}

// Stream carries frames between two nodes, in order and both ways.
type Stream interface {
	// Peer returns the id of the node at the other end.
	Peer() int32
	// Send writes the parts as one frame. It is safe for concurrent use.
	Send(parts ...[]byte) error
	// Recv returns the next frame, in buf if that has the capacity. It is for one caller at a time.
	Recv(buf []byte) ([]byte, error)
	// Close ends the stream, and interrupts Send and Recv.
	Close()
}

// Peers returns the way to the other nodes. A cluster's node must have started.
func (b *Broker) Peers() Peers {
	if b.Clustered() {
		return b.opts.Cluster.Peers()
	}
	return noPeers{}
}

type noPeers struct{}

func (noPeers) IDs() []int32                                        { return nil }
func (noPeers) Open(context.Context, int32, string) (Stream, error) { return nil, ErrUnavailable }
func (noPeers) Handle(string, func(context.Context, Stream))        {}
