package admin

import (
	"net"
	"net/http"
	"slices"
	"sync"
)

const maxConnections = 32

// connections bounds the open connections of all listeners. At the bound the one that has waited longest
// without a request gives way, so that silent clients cannot lock out a health check.
type connections struct {
	mu      sync.Mutex
	waiting []net.Conn // oldest first
	busy    []net.Conn
}

func (c *connections) track(conn net.Conn, state http.ConnState) {
	c.mu.Lock()
	defer c.mu.Unlock()
	known := remove(&c.waiting, conn) || remove(&c.busy, conn)
	switch {
	case state == http.StateNew, state == http.StateIdle && known:
		c.waiting = append(c.waiting, conn)
	case state == http.StateActive && known:
		c.busy = append(c.busy, conn)
	}
	if len(c.waiting)+len(c.busy) > maxConnections {
		oldest := c.waiting[0] // there is one: only a new connection raises the count
		remove(&c.waiting, oldest)
		_ = oldest.Close()
	}
}

// closeWaiting spares a stop from waiting on clients that have asked for nothing.
func (c *connections) closeWaiting() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, conn := range c.waiting {
		_ = conn.Close()
	}
}

func remove(list *[]net.Conn, conn net.Conn) bool {
	i := slices.Index(*list, conn)
	if i >= 0 {
		*list = slices.Delete(*list, i, i+1)
	}
	return i >= 0
}
