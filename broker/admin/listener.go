package admin

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"sync/atomic"
)

// maxGreeting bounds a TLS handshake and the first request's head together.
// crypto/tls would buffer 256 KiB of certificates for anyone.
const maxGreeting = 64 << 10

var errLongGreeting = errors.New("the TLS handshake and the first request are too long")

// meteredListener puts a meter under a TLS connection, whose handshake has not run.
type meteredListener struct {
	net.Listener
	config *tls.Config
}

func (l meteredListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if secure, ok := conn.(*tls.Conn); ok {
		conn = tls.Server(&meter{Conn: secure.NetConn(), left: maxGreeting}, l.config)
	}
	return conn, err
}

// meter lies between TLS and the network.
type meter struct {
	net.Conn
	left    int
	greeted atomic.Bool
	// abandon ends the handshake's wait for the private key.
	abandon context.CancelFunc
}

// meterOf returns nil for a connection without TLS.
func meterOf(conn net.Conn) *meter {
	if secure, ok := conn.(*tls.Conn); ok {
		return secure.NetConn().(*meter)
	}
	return nil
}

func (m *meter) Read(p []byte) (int, error) {
	if m.greeted.Load() {
		return m.Conn.Read(p)
	}
	if m.left == 0 {
		return 0, errLongGreeting
	}
	n, err := m.Conn.Read(p[:min(len(p), m.left)])
	m.left -= n
	return n, err
}

func (m *meter) Close() error {
	m.abandon()
	return m.Conn.Close()
}
