package kafka

import (
	"cmp"
	"errors"
	"fmt"
	"net"

	"ferry/broker/auth"
)

// tlsWeight is how many plain connections a TLS one counts as, for its buffers.
const tlsWeight = 2

var errDisplaced = errors.New("a new client took the place of this one, which had not signed in and sent a request")

// seat is a connection's share of the limits.
type seat struct {
	host   string // an IPv4 address or an IPv6 /64
	weight int
	// order tells the oldest.
	order uint64
}

// admit starts serving a connection, if need be in place of older ones that are still strangers.
func (s *Server) admit(nc net.Conn, listener int, advertise string) error {
	advertised, err := parseAddress(cmp.Or(advertise, nc.LocalAddr().String()))
	if err != nil {
		return err
	}
	c := newConn(s, nc, listener, advertised)
	place := seat{host: auth.Network(nc.RemoteAddr().String()).String(), weight: 1}
	if c.socket.under != nil {
		place.weight = tlsWeight
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.makeRoom(place); err != nil {
		c.forgetStranger()
		return err
	}
	s.admitted++
	place.order = s.admitted
	s.conns[c] = place
	s.load += place.weight
	s.loadOf[place.host] += place.weight
	s.running.Go(func() {
		c.serve()
		s.mu.Lock()
		defer s.mu.Unlock()
		s.vacate(c)
	})
	return nil
}

// makeRoom and the functions below it need s.mu.
func (s *Server) makeRoom(place seat) error {
	if s.stopping.Err() != nil {
		return errStopping
	}
	for s.loadOf[place.host]+place.weight > s.opts.MaxConnectionsPerAddress {
		if !s.displace(place.host) {
			return fmt.Errorf("its address has all that kafka.max_connections_per_address allows, %d", s.opts.MaxConnectionsPerAddress)
		}
	}
	for s.load+place.weight > s.opts.MaxConnections {
		if !s.displace("") {
			return fmt.Errorf("all that kafka.max_connections allows, %d, are in use", s.opts.MaxConnections)
		}
	}
	return nil
}

// displace closes the oldest stranger's connection from a host, or from any if that is empty.
func (s *Server) displace(host string) bool {
	var oldest *conn
	for c, place := range s.conns {
		if !c.known.Load() && (host == "" || place.host == host) && (oldest == nil || place.order < s.conns[oldest].order) {
			oldest = c
		}
	}
	if oldest != nil {
		oldest.dismiss(errDisplaced)
		s.vacate(oldest)
	}
	return oldest != nil
}

func (s *Server) vacate(c *conn) {
	place, seated := s.conns[c]
	if !seated {
		return
	}
	delete(s.conns, c)
	s.load -= place.weight
	if s.loadOf[place.host] -= place.weight; s.loadOf[place.host] == 0 {
		delete(s.loadOf, place.host)
	}
}
