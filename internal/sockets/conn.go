package sockets

import (
	"errors"
	"net"
	"sync/atomic"
)

// unlisted is the index of a connection that has left its pool.
const unlisted = -1

var (
	errStuck   = errors.New("the connection's bytes were waiting while memory was short")
	errEvicted = errors.New("there were too many connections for the memory")
)

// Conn is a connection whose buffers follow its traffic.
type Conn struct {
	*net.TCPConn // nil in the stand-in for a closed one
	pool         *Pool
	fd, index    int32
	in, out      direction
	number       uint64                // in order of arrival
	cause        atomic.Pointer[error] // of its reset
	settled      atomic.Bool

	// written is what has been reported to the pool since its check number lastCheck.
	written, lastCheck atomic.Uint32
}

func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.TCPConn.Read(p)
	c.Received(n)
	return n, c.explain(err)
}

func (c *Conn) Write(p []byte) (int, error) {
	c.Sending(len(p))
	n, err := c.TCPConn.Write(p)
	return n, c.explain(err)
}

func (c *Conn) explain(err error) error {
	if cause := c.cause.Load(); err != nil && cause != nil {
		return *cause
	}
	return err
}

// Settle says that the client has signed in, so that strangers give way before it. It does nothing for a nil connection.
func (c *Conn) Settle() {
	if c != nil {
		c.settled.Store(true)
	}
}

// Received must follow a read that bypasses Read. It does nothing for a nil connection.
func (c *Conn) Received(n int) {
	if c != nil && n > 0 {
		c.note(&c.in, n)
	}
}

// Sending must precede a write that bypasses Write. It does nothing for a nil connection.
func (c *Conn) Sending(n int) {
	if c == nil {
		return
	}
	c.note(&c.out, n)
	if check := c.pool.checks.Load(); c.lastCheck.Swap(check) != check {
		c.written.Store(0)
	}
	// However much it writes, a connection leaves only so much behind.
	if n = min(n, mostUnsent-int(c.written.Load())); n > 0 {
		c.written.Add(uint32(n))
		c.pool.expect(n)
	}
}

// Close keeps an account of bytes that the client has yet to take, which the kernel would hold for minutes.
func (c *Conn) Close() error {
	p := c.pool
	p.mu.Lock()
	if c.index != unlisted {
		p.remove(c)
		p.adoptUnsent(c)
	}
	p.mu.Unlock()
	return c.TCPConn.Close()
}
