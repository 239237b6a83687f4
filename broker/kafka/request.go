package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"ferry/broker/auth"
)

const (
	// decodeCost is the most memory that kmsg takes for each byte that it decodes.
	decodeCost = 100

	// Bounds on a client's own time limit for a write. Many clients send zero,
	// or less than one sync on a slow card can take.
	minWriteWait = 5 * time.Second
	maxWriteWait = 2 * time.Minute

	// notRequested stands for authorized operations that the client did not ask for.
	notRequested = math.MinInt32
)

// request is what a handler knows besides the body.
type request struct {
	conn *conn
	// ctx ends when the server begins to stop.
	ctx           context.Context
	key           kmsg.Key
	version       int16
	correlationID int32
	clientID      string
	// user is nil only for the APIs that lead to signing in.
	user *auth.Identity
	// hangUp, if a handler sets it, closes the connection after the response, if any.
	hangUp error
}

// clientHost is the client's address as Kafka shows it.
func (r *request) clientHost() string { return "/" + r.conn.host() }

// release gives back the request's memory, which a handler must do before a
// long wait. Byte slices of the decoded body are invalid afterwards.
func (r *request) release() { r.conn.lease.release() }

// writeContext bounds the wait for a change to become durable. It outlasts
// r.ctx, so that a change that was made is also answered.
func (r *request) writeContext(timeoutMillis int32) (context.Context, context.CancelFunc) {
	return context.WithTimeout(r.conn.server.stopped, writeWait(timeoutMillis))
}

func writeWait(timeoutMillis int32) time.Duration {
	return min(max(time.Duration(timeoutMillis)*time.Millisecond, minWriteWait), maxWriteWait)
}

// decoded adapts a handler of kmsg types. A nil response closes the connection.
func decoded[R kmsg.Request](handle func(*Server, *request, R) kmsg.Response) handler {
	return func(s *Server, r *request) error {
		req, err := r.decode()
		if err != nil {
			return err
		}
		resp := handle(s, r, req.(R))
		if resp == nil {
			return cmp.Or(r.hangUp, errors.New("the request cannot be answered"))
		}
		return cmp.Or(r.respond(resp), r.hangUp)
	}
}

// decode pays for the rest of the request, then reads and decodes it.
func (r *request) decode() (kmsg.Request, error) {
	req := r.key.Request()
	req.SetVersion(r.version)
	in := &r.conn.in
	in.flexible = req.IsFlexible()
	in.skipTags()
	if in.err != nil {
		return nil, in.err
	}
	body, err := r.conn.readBody()
	if err != nil {
		return nil, err
	}
	if err := req.ReadFrom(body); err != nil {
		return nil, fmt.Errorf("%w: %w", errMalformed, err)
	}
	r.conn.noteRequest()
	return req, nil
}

func (c *conn) readBody() ([]byte, error) {
	s, size := c.server, c.in.left
	if size > readBufferSize {
		return c.readQueued(size, size*decodeCost)
	}
	body := c.in.take(size)
	if c.in.err != nil {
		return nil, c.in.err
	}
	var err error
	c.lease, err = s.queue.bypass(s.stopped, size*decodeCost)
	return body, err
}

// readQueued waits its turn for cost bytes of memory, which become the
// connection's lease, and only then reads size bytes off the socket.
func (c *conn) readQueued(size, cost int) ([]byte, error) {
	var err error
	if c.lease, err = c.server.queue.enter(c.server.stopped, size, cost); err != nil {
		return nil, err
	}
	body := c.lease.bytes()[:size]
	c.server.queue.whileReceiving(c.socket, func() { c.in.fill(body) })
	return body, c.in.err
}

func (r *request) respond(resp kmsg.Response) error {
	// A client must be able to read ApiVersions before it knows any version.
	out := beginResponse(r.correlationID, resp.IsFlexible() && r.key != kmsg.ApiVersions)
	if out.buf = resp.AppendTo(out.buf); out.buf == nil {
		return errors.New("a field of the response is too long to encode")
	}
	r.release()
	return r.conn.send(out.finish(0))
}
