package kafka

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"

	"ferry/broker/auth"
)

const (
	// maxHandshake bounds what a stranger can make crypto/tls buffer, which is otherwise 256 KiB.
	maxHandshake = 32 << 10
	tlsRecord    = 16 << 10
)

var errLongHandshake = fmt.Errorf("the handshake is over %d bytes", maxHandshake)

// underTLS lies between TLS and the network. A write that times out would ruin
// a TLS connection, so while sparing is set it keeps the rest for later instead.
type underTLS struct {
	net.Conn
	// handshakeLeft is negative once the handshake is over.
	handshakeLeft int
	handshakeRead int
	buffers       auth.Buffers
	sparing       bool
	spared        []byte
}

func (u *underTLS) Read(p []byte) (int, error) {
	if err := u.buffers.Note(len(p), u.handshakeRead); err != nil {
		return 0, err
	}
	switch {
	case u.handshakeLeft < 0:
		return u.Conn.Read(p)
	case u.handshakeLeft == 0:
		return 0, errLongHandshake
	}
	n, err := u.Conn.Read(p[:min(len(p), u.handshakeLeft)])
	u.handshakeLeft -= n
	u.handshakeRead += n
	return n, err
}

// releaseBuffers is for when the client has signed in or gone.
func (u *underTLS) releaseBuffers() {
	if u != nil {
		u.buffers.Release()
	}
}

func (u *underTLS) Write(p []byte) (n int, err error) {
	if u.spared == nil {
		if n, err = u.Conn.Write(p); !u.sparing || !errors.Is(err, os.ErrDeadlineExceeded) {
			return n, err
		}
	}
	u.spared = append(u.spared, p[n:]...)
	return len(p), nil
}

// flush writes what was spared.
func (u *underTLS) flush() error {
	if u == nil || u.spared == nil {
		return nil
	}
	_, err := u.Conn.Write(u.spared)
	u.spared = nil
	return err
}

// offer writes pieces to secure, the connection above u, until the deadline leaves some bytes spared.
func (u *underTLS) offer(secure net.Conn, pieces net.Buffers) (sent int, err error) {
	u.sparing = true
	defer func() { u.sparing = false }()
	for _, piece := range pieces {
		for len(piece) > 0 && u.spared == nil {
			n, err := secure.Write(piece[:min(len(piece), tlsRecord)])
			if sent, piece = sent+n, piece[n:]; err != nil {
				return sent, err
			}
		}
	}
	return sent, nil
}

// handshake secures a TLS connection, and takes the user from its certificate if that names one.
func (c *conn) handshake() error {
	secure, ok := c.socket.Conn.(*tls.Conn)
	if !ok {
		return nil
	}
	if err := secure.HandshakeContext(c.stranger); err != nil {
		if c.stranger.Err() != nil {
			return errStopping
		}
		return fmt.Errorf("TLS handshake: %w", err)
	}
	c.socket.under.handshakeLeft = -1
	c.signIn.user = c.server.opts.Guard.Certificate(new(secure.ConnectionState()))
	return nil
}
