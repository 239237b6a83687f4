package clustertest

import (
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
)

// network knows where each node listens, and can cut its connections.
type network struct {
	mu        sync.Mutex
	addresses map[int32]string // of the nodes that run
	cutOff    []int32
	conns     []connection
}

type connection struct {
	net.Conn
	from, to int32
}

func (n *network) listen(id int32) (net.Listener, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.addresses == nil {
		n.addresses = make(map[int32]string)
	}
	n.addresses[id] = listener.Addr().String()
	return listener, nil
}

// dial keeps the lock while it connects, so that no connection slips past a cut.
func (n *network) dial(ctx context.Context, from, to int32) (net.Conn, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.addresses[from] == "" || n.addresses[to] == "" || slices.Contains(n.cutOff, from) || slices.Contains(n.cutOff, to) {
		return nil, fmt.Errorf("no route from node %d to node %d", from, to)
	}
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", n.addresses[to])
	if err == nil {
		n.conns = append(n.conns, connection{conn, from, to})
	}
	return conn, err
}

// cut needs mu.
func (n *network) cut(id int32) {
	n.conns = slices.DeleteFunc(n.conns, func(c connection) bool {
		if c.from != id && c.to != id {
			return false
		}
		_ = c.Close() // the node may have closed it already
		return true
	})
}

func (n *network) unplug(id int32) {
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.addresses, id)
	n.cut(id)
}

func (n *network) isolate(id int32) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.cutOff = append(n.cutOff, id)
	n.cut(id)
}

func (n *network) isolated(id int32) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Contains(n.cutOff, id)
}

func (n *network) heal() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.cutOff = nil
}
