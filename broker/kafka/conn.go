package kafka

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"runtime/debug"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"ferry/broker"
)

const (
	// readBufferSize is all the buffer that an idle connection keeps. A request
	// or a batch that fits is used where it lies, and skips the queue.
	readBufferSize = 4 << 10
	// minRequest is a header with no client id.
	minRequest = 10
	// maxClientID is how much of a client id is kept.
	maxClientID = 255
)

var errPanic = errors.New("internal error")

// conn is one client's connection. Its goroutine reads and serves requests one
// at a time; only Produce is answered behind its back, by acks.
type conn struct {
	server     *Server
	socket     *socket
	advertised address
	listener   int // which of the server's the client came by
	in         decoder
	acks       ackQueue
	// lease is the memory of the request being served.
	lease lease
	// ahead is nil unless the next Fetch has been foreseen. aheadPause counts those that will not be.
	ahead      *readAhead
	aheadPause int
	// clientID is that of the latest request, and saves copying it each time.
	clientID string
	// served is set once a request other than ApiVersions has been.
	served bool

	signIn signIn
	// known is set once the client, being let in, has sent a request. Until then newcomers may displace it.
	known atomic.Bool
	// stranger ends the waits of signing in when the connection is dismissed or the server stops.
	stranger       context.Context
	forgetStranger context.CancelFunc
	// offsetPacer notices a client that commits offsets in a loop.
	offsetPacer broker.Pacer
}

func newConn(s *Server, nc net.Conn, listener int, advertised address) *conn {
	c := &conn{server: s, listener: listener, advertised: advertised}
	c.socket = newSocket(nc, &s.opts)
	c.stranger, c.forgetStranger = context.WithCancel(s.stopping)
	c.in.src = bufio.NewReaderSize(c.socket, readBufferSize)
	c.acks.init(c)
	return c
}

// dismiss closes the connection of a stranger.
func (c *conn) dismiss(cause error) {
	_ = c.socket.cut(cause)
	c.forgetStranger()
}

func (c *conn) host() string {
	host, _, _ := net.SplitHostPort(c.socket.RemoteAddr().String())
	return host
}

func (c *conn) serve() {
	defer c.forgetStranger()
	defer c.socket.under.releaseBuffers()
	err := c.guarded(c.serveRequests)
	c.lease.release()
	if c.acks.flush() {
		c.socket.linger()
	} else if errors.Is(err, errNotJoined) || !c.served && c.server.stopping.Err() != nil {
		c.socket.resetOnClose()
	}
	err = c.socket.cut(err)
	c.server.unsent.forget(c.socket)
	if !isOrdinaryEnd(err) {
		c.server.counters.dropped.Add(1)
		c.server.warn("closed a Kafka connection",
			"client", c.socket.RemoteAddr().String(), "client_id", c.clientID, "error", err)
	}
}

// guarded turns a panic into an error, so that it costs only this connection.
func (c *conn) guarded(fn func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			c.server.counters.panics.Add(1)
			c.server.warn("a Kafka request met a bug in Ferry", "panic", fmt.Sprint(cause), "stack", string(debug.Stack()))
			err = errPanic
		}
	}()
	return fn()
}

func isOrdinaryEnd(err error) bool {
	for _, ordinary := range []error{io.EOF, io.ErrUnexpectedEOF, syscall.ECONNRESET, syscall.EPIPE, errIdle, errStopping} {
		if errors.Is(err, ordinary) {
			return true
		}
	}
	return false
}

func (c *conn) serveRequests() error {
	overdue := time.AfterFunc(c.server.opts.RequestTimeout, func() { c.dismiss(errSlowSignIn) })
	defer overdue.Stop()
	if err := c.handshake(); err != nil {
		return err
	}
	for c.server.stopping.Err() == nil {
		if overdue != nil && c.identity() != nil {
			overdue.Stop()
			overdue = nil
		}
		c.socket.awaitRequest()
		if _, err := c.in.src.Peek(1); err != nil {
			return err
		}
		c.socket.beginRequest()
		if err := c.serveRequest(); err != nil {
			return err
		}
		c.lease.release()
	}
	return errStopping
}

func (c *conn) serveRequest() error {
	size := c.in.beginFrame()
	if c.in.err != nil {
		return c.in.err
	}
	if size < minRequest || size > produceRequest {
		return fmt.Errorf("a request of %d bytes was announced; is the client speaking TLS, or not Kafka at all?", size)
	}
	r := &request{conn: c, ctx: c.server.stopping}
	r.key, r.version, r.correlationID = kmsg.Key(c.in.int16()), c.in.int16(), c.in.int32()
	if c.in.err != nil {
		return c.in.err
	}
	api, err := c.server.lookUp(r.key, r.version, size)
	if err != nil {
		return err
	}
	r.clientID, r.user = c.readClientID(), c.identity()
	if r.user == nil {
		if err := checkStranger(r.key, size); err != nil {
			return err
		}
	}
	c.server.counters.requests.Add(1)
	if r.key != kmsg.Produce {
		c.acks.flush() // Responses go out in the order of their requests.
	}
	if err := api.serve(c.server, r); err != nil {
		return fmt.Errorf("%s v%d: %w", r.key.Name(), r.version, err)
	}
	c.served = c.served || r.key != kmsg.ApiVersions
	return nil
}

// readClientID reads the one string that has a 16-bit length in flexible versions too.
func (c *conn) readClientID() string {
	length := max(0, int(c.in.int16()))
	kept := min(length, maxClientID)
	if id := c.in.take(kept); string(id) != c.clientID {
		c.clientID = string(id)
	}
	c.in.skip(length - kept)
	return c.clientID
}

// send writes a whole response.
func (c *conn) send(frame []byte) error {
	c.server.unsent.add(c.socket, len(frame))
	defer c.server.unsent.settle(c.socket, len(frame))
	return c.socket.send(frame)
}
