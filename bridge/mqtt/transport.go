package mqtt

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync/atomic"
	"time"

	"ferry/bridge/mqtt/packet"
	"ferry/broker/auth"
	"ferry/internal/headroom"
)

// endpoint is what one listener puts between the socket and MQTT.
type endpoint struct {
	tls *tls.Config // nil for none
	web *webEndpoint
}

func (e *endpoint) plain() bool { return e.tls == nil && e.web == nil }

// weight is how many plain connections one of these costs in memory.
func (e *endpoint) weight() int {
	switch {
	case e.plain():
		return 1
	case e.tls != nil && e.web != nil:
		return twoLayerWeight
	}
	return oneLayerWeight
}

var errLongHandshake = errors.New("the handshake is too long")

// meteredSocket bounds what a handshake reads, and shows when it waits for the client.
type meteredSocket struct {
	net.Conn
	allowance int // negative once the handshake is over
	spent     int // of the allowance
	buffers   auth.Buffers
	waiting   atomic.Bool
	slowTicks int // belongs to the watch
}

func (m *meteredSocket) Read(p []byte) (int, error) {
	if err := m.buffers.Note(len(p), m.spent); err != nil {
		return 0, packet.Errorf(packet.ServerBusy, "%v", err)
	}
	switch {
	case m.allowance < 0:
		return m.Conn.Read(p)
	case m.allowance == 0:
		return 0, errLongHandshake
	}
	m.waiting.Store(true)
	n, err := m.Conn.Read(p[:min(len(p), m.allowance)])
	m.waiting.Store(false)
	m.allowance -= n
	m.spent += n
	return n, err
}

// releaseBuffers is for when the client has signed in or gone.
func (m *meteredSocket) releaseBuffers() {
	if m != nil {
		m.buffers.Release()
	}
}

// watchHandshake ends a handshake whose client dawdles while others wait for a turn.
func (c *conn) watchHandshake() {
	if m := c.metered; m != nil && m.waiting.Load() {
		if m.slowTicks++; m.slowTicks > handshakePatience && c.server.handshakesWaiting.Load() > 0 {
			c.giveWay()
		}
	}
}

// handshake puts TLS and WebSocket on the socket. That takes far more memory than
// the connection will afterwards, so only a few run at once, and none for a silent client.
func (c *conn) handshake() error {
	if err := awaitFirstByte(c.socket); err != nil {
		return err
	}
	s := c.server
	ctx, cancel := c.waitContext()
	defer cancel()
	s.handshakesWaiting.Add(1)
	err := s.handshakes.Acquire(ctx, 1)
	s.handshakesWaiting.Add(-1)
	if err != nil {
		return err
	}
	defer s.handshakes.Release(1)
	headroom.Pace(ctx, maxHandshakeSize)

	_ = c.socket.SetWriteDeadline(time.Now().Add(connectTimeout))
	var carrier net.Conn = c.metered
	if config := c.endpoint.tls; config != nil {
		c.metered.buffers = s.guard.Buffers()
		c.tls = tls.Server(carrier, config)
		if err := c.tls.Handshake(); errors.Is(err, io.EOF) {
			return err
		} else if err != nil {
			return packet.Errorf(packet.ProtocolError, "TLS handshake: %.200s", err.Error())
		}
		carrier = c.tls
	}
	var stream io.ReadWriter = carrier
	if web := c.endpoint.web; web != nil {
		if stream, err = web.upgrade(carrier); err != nil {
			return err
		}
	}
	c.stream, c.metered.allowance = stream, -1
	return c.socket.SetWriteDeadline(time.Time{})
}

// close closes the socket. Doing so with unread bytes resets the connection,
// which can cost the client its last replies, so the server lingers when it is the one to hang up.
func (c *conn) close(linger bool) {
	defer c.socket.Close()
	_ = c.socket.SetDeadline(time.Now().Add(lingerTime))
	defer c.server.closing.Add(-1)
	if c.server.closing.Add(1) > maxLingering || c.gaveWay.Load() {
		return
	}
	if web, ok := c.stream.(*webStream); ok {
		web.close()
		return
	}
	if c.tls != nil {
		_ = c.tls.CloseWrite()
	}
	if tcp, ok := c.socket.(interface{ CloseWrite() error }); ok && linger && tcp.CloseWrite() == nil {
		var discard [512]byte
		for {
			if _, err := c.socket.Read(discard[:]); err != nil {
				break
			}
		}
	}
}
