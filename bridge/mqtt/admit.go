package mqtt

import (
	"container/list"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"

	"ferry/bridge/mqtt/packet"
	"ferry/broker/auth"
)

var errGaveWay = packet.Errorf(packet.ServerBusy, "it had not signed in and its place was needed")

// admission counts connections against the limits, each by its weight.
type admission struct {
	count atomic.Int32 // of conns

	mu        sync.Mutex
	closing   bool
	listeners []net.Listener
	conns     map[*conn]struct{}
	load      int
	byAddress map[netip.Prefix]int
	strangers list.List // of *conn that have not signed in, oldest first
}

// place is a connection's entry in the admission, whose lock guards it.
type place struct {
	address  netip.Prefix
	weight   int
	stranger *list.Element
}

// admit counts c in. At a limit, those that have not signed in give way, so that idle sockets cannot keep devices out.
func (s *Server) admit(c *conn) bool {
	a := &s.admission
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.closing {
		return false
	}
	c.place = place{address: auth.Network(c.socket.RemoteAddr().String()), weight: c.endpoint.weight()}
	for a.byAddress[c.place.address] >= s.config.ConnectionsPerAddress() {
		if !a.evict(func(other *conn) bool { return other.place.address == c.place.address }) {
			return s.turnAway(c, "mqtt.max_connections_per_address")
		}
	}
	for a.load >= s.config.MaxConnections {
		if !a.evict(func(*conn) bool { return true }) {
			return s.turnAway(c, "mqtt.max_connections")
		}
	}
	a.conns[c] = struct{}{}
	a.count.Add(1)
	a.load += c.place.weight
	a.byAddress[c.place.address] += c.place.weight
	c.place.stranger = a.strangers.PushBack(c)
	s.serving.Add(1)
	return true
}

func (s *Server) turnAway(c *conn, limit string) bool {
	s.counters.refusedConnections.Add(1)
	s.log.warn("refusing MQTT connections", "limit", limit, "remote", c.socket.RemoteAddr())
	return false
}

func (a *admission) evict(eligible func(*conn) bool) bool {
	for e := a.strangers.Front(); e != nil; e = e.Next() {
		if c := e.Value.(*conn); eligible(c) {
			a.vacate(c)
			c.giveWay()
			return true
		}
	}
	return false
}

func (a *admission) vacate(c *conn) {
	p := &c.place
	if p.stranger != nil {
		a.strangers.Remove(p.stranger)
	}
	a.load -= p.weight
	if a.byAddress[p.address] -= p.weight; a.byAddress[p.address] == 0 {
		delete(a.byAddress, p.address)
	}
	p.weight, p.stranger = 0, nil
}

// settle secures the place of a connection that has signed in, unless it has just lost it.
func (a *admission) settle(c *conn) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if c.place.stranger != nil {
		a.strangers.Remove(c.place.stranger)
		c.place.stranger = nil
	}
	return c.place.weight > 0
}

func (s *Server) forget(c *conn) {
	a := &s.admission
	a.mu.Lock()
	delete(a.conns, c)
	a.count.Add(-1)
	a.vacate(c)
	a.mu.Unlock()
	s.serving.Done()
}
