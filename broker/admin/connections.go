package admin

import (
	"context"
	"net"
	"net/http"
	"slices"
	"sync"
)

const (
	maxConnections = 32
	// maxBusy leaves places that give way even when admins do not read their answers.
	maxBusy = maxConnections * 3 / 4
)

// connections bounds the open connections of all listeners. At the bound the one that has waited longest
// without an admin's request gives way, so that neither silent clients nor wrong passwords can lock out a
// health check.
type connections struct {
	mu      sync.Mutex
	waiting []net.Conn // oldest first
	busy    []net.Conn
}

func (c *connections) track(conn net.Conn, state http.ConnState) {
	if state == http.StateActive {
		if m := meterOf(conn); m != nil {
			m.greeted.Store(true)
		}
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	known := remove(&c.waiting, conn) || remove(&c.busy, conn)
	if state == http.StateNew || state == http.StateIdle && known {
		c.waiting = append(c.waiting, conn)
	}
	if len(c.waiting)+len(c.busy) > maxConnections {
		oldest := c.waiting[0] // there is one: only a new connection raises the count
		remove(&c.waiting, oldest)
		cut(oldest)
	}
}

// closeWaiting spares a stop from waiting on clients that have asked for nothing.
func (c *connections) closeWaiting() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, conn := range c.waiting {
		cut(conn)
	}
}

// cut closes a connection without TLS's farewell, which could block.
func cut(conn net.Conn) {
	if m := meterOf(conn); m != nil {
		conn = m
	}
	_ = conn.Close()
}

// admit keeps a connection from giving way until its request is answered, unless many are kept already.
func (c *connections) admit(conn net.Conn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.busy) < maxBusy && remove(&c.waiting, conn) {
		c.busy = append(c.busy, conn)
	}
}

type connKey struct{}

func withConn(ctx context.Context, conn net.Conn) context.Context {
	if m := meterOf(conn); m != nil {
		ctx, m.abandon = context.WithCancel(ctx)
	}
	return context.WithValue(ctx, connKey{}, conn)
}

func connOf(r *http.Request) net.Conn {
	conn, _ := r.Context().Value(connKey{}).(net.Conn)
	return conn
}

func remove(list *[]net.Conn, conn net.Conn) bool {
	i := slices.Index(*list, conn)
	if i >= 0 {
		*list = slices.Delete(*list, i, i+1)
	}
	return i >= 0
}
