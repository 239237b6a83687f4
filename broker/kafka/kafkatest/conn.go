package kafkatest

import (
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	responseTimeout = 30 * time.Second
	maxResponse     = 64 << 20
)

// Conn sends requests exactly as given, with none of a client's retries or
// version negotiation. It works with any Kafka broker.
type Conn struct {
	net.Conn
	t              testing.TB
	sent, received int32
}

// Dial opens a connection that closes with the test.
func Dial(t testing.TB, addr string) *Conn {
	t.Helper()
	nc, err := net.Dial("tcp", addr)
	if err != nil {
		t.Fatal(err)
	}
	return Wrap(t, nc)
}

// Wrap is Dial for a connection that is already open.
func Wrap(t testing.TB, nc net.Conn) *Conn {
	t.Cleanup(func() { _ = nc.Close() })
	return &Conn{Conn: nc, t: t}
}

// Frame encodes a request with its size and header.
func Frame(req kmsg.Request, correlationID int32) []byte {
	return kmsg.NewRequestFormatter(kmsg.FormatterClientID("kafkatest")).AppendRequest(nil, req, correlationID)
}

// Do sends a request and returns its response.
func (c *Conn) Do(req kmsg.Request) kmsg.Response {
	c.t.Helper()
	c.Send(req)
	return c.Receive(req)
}

// Send sends a request without waiting.
func (c *Conn) Send(req kmsg.Request) {
	c.t.Helper()
	if err := c.TrySend(req); err != nil {
		c.t.Fatalf("sending %s: %v", kmsg.NameForKey(req.Key()), err)
	}
}

// TrySend is Send for a connection that the broker may close.
func (c *Conn) TrySend(req kmsg.Request) error {
	id := int32(0)
	if produce, ok := req.(*kmsg.ProduceRequest); !ok || produce.Acks != 0 {
		c.sent++
		id = c.sent
	}
	_, err := c.Write(Frame(req, id))
	return err
}

// Receive reads the next response, which must be to req.
func (c *Conn) Receive(req kmsg.Request) kmsg.Response {
	c.t.Helper()
	resp, err := c.TryReceive(req)
	if err != nil {
		c.t.Fatalf("awaiting %s v%d: %v", kmsg.NameForKey(req.Key()), req.GetVersion(), err)
	}
	return resp
}

// TryReceive is Receive for a connection that the broker may close.
func (c *Conn) TryReceive(req kmsg.Request) (kmsg.Response, error) {
	_ = c.SetReadDeadline(time.Now().Add(responseTimeout))
	var prefix [4]byte
	if _, err := io.ReadFull(c, prefix[:]); err != nil {
		return nil, err
	}
	size := binary.BigEndian.Uint32(prefix[:])
	if size > maxResponse {
		return nil, fmt.Errorf("a response of %d bytes", size)
	}
	frame := kbin.Reader{Src: make([]byte, size)}
	if _, err := io.ReadFull(c, frame.Src); err != nil {
		return nil, err
	}
	c.received++
	if id := frame.Int32(); id != c.received {
		return nil, fmt.Errorf("got the response to request %d, want %d", id, c.received)
	}
	resp := req.ResponseKind()
	if resp.IsFlexible() && req.Key() != kmsg.ApiVersions.Int16() {
		kmsg.SkipTags(&frame)
	}
	return resp, resp.ReadFrom(frame.Src)
}
