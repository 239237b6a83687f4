// Package sockets bounds the memory that the kernel holds for clients' connections, which a
// control group's cap counts and Go's limit does not see.
//
// A connection starts with small buffers, and busy ones share an allowance for larger ones (growth.go).
// Even the small ones would be too much if thousands were full, so what they really hold is
// measured, and beyond the limit those with the most bytes stuck the longest are reset (sweep.go).
// The limit and the number of connections also follow the memory that is left (capacity.go).
package sockets

import (
	"context"
	"log/slog"
	"math"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"ferry/internal/throttle"
)

// unlimited is the capacity of a pool that has not been fitted.
const unlimited = math.MaxInt32

// Pool is one limit for the connections of any number of listeners. Outside Linux it limits nothing.
type Pool struct {
	largestLimit int
	limit        atomic.Int32
	log          *slog.Logger
	now          func() time.Duration

	// unmeasured is the most that new connections and writes may have added since the last check.
	unmeasured atomic.Int64
	checks     atomic.Uint32

	mu sync.Mutex
	// conns have descriptors that stay open for as long as they are listed.
	conns []*Conn
	// closing counts those among them that their user has closed.
	closing  int
	accepted uint64
	capacity int
	margin   int64
	capped   bool

	// As of the last Fit.
	short         bool
	acceptedAtFit uint64

	granted, share int
	rebalanced     time.Duration

	timer     *time.Timer // nil while the clients cannot exceed the limit by sending
	nextSweep time.Duration
	// held is what the last check found, and lowest the least that the machine's sockets have held since.
	held, lowest int64

	resets, evictions             int64
	resetWarning, evictionWarning throttle.Gate
}

// NewPool returns a pool that keeps its connections' buffers to about limit bytes, which must be under 2 GiB.
func NewPool(limit int, log *slog.Logger) *Pool {
	start := time.Now()
	p := &Pool{largestLimit: limit, log: log, share: largestBuffer, capacity: unlimited}
	p.limit.Store(int32(limit))
	p.now = func() time.Duration { return time.Since(start) }
	return p
}

// Status is the "sockets" section of the gateway's status.
type Status struct {
	Connections int   `json:"connections"`
	LimitBytes  int64 `json:"limit_bytes"`
	// Resets and Evictions count the connections that were ended since the start: for their buffers, and for their number.
	Resets    int64 `json:"resets"`
	Evictions int64 `json:"evictions"`
}

// Status reports the pool's present state.
func (p *Pool) Status() Status {
	p.mu.Lock()
	defer p.mu.Unlock()
	return Status{Connections: len(p.conns), LimitBytes: p.mostHeld(), Resets: p.resets, Evictions: p.evictions}
}

// Listen opens a TCP listener that yields a *Conn for each client.
func (p *Pool) Listen(ctx context.Context, network, address string) (net.Listener, error) {
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) { prepareListener(int(fd)) })
	}}
	config.SetMultipathTCP(false) // its sockets ignore some of the options
	l, err := config.Listen(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return listener{l.(*net.TCPListener), p}, nil
}

type listener struct {
	*net.TCPListener
	pool *Pool
}

func (l listener) Accept() (net.Conn, error) {
	tcp, err := l.AcceptTCP()
	if err != nil {
		return nil, err
	}
	c := &Conn{TCPConn: tcp, pool: l.pool}
	if raw, err := tcp.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { c.fd = int32(fd) }) // fails only for a closed connection
	}
	prepareConn(int(c.fd))
	l.pool.mu.Lock()
	l.pool.add(c)
	if len(l.pool.conns)-newcomers-evictionBatch > l.pool.capacity {
		l.pool.keepToCapacity()
	}
	l.pool.mu.Unlock()
	l.pool.expect(smallestBuffer)
	return c, nil
}

// add and the methods below it need p.mu.
func (p *Pool) add(c *Conn) {
	p.accepted++
	c.index, c.number = int32(len(p.conns)), p.accepted
	p.conns = append(p.conns, c)
	c.in.size.Store(smallestBuffer)
	c.out.size.Store(smallestBuffer)
	if c.TCPConn == nil {
		p.closing++
	}
	c.in.at, c.out.at = p.now(), p.now()
	p.watch()
}

// reset frees a connection's queues at once. Its user finds out at the next read or write, and closes it.
func (p *Pool) reset(c *Conn, cause error) {
	c.cause.Store(&cause)
	disconnect(int(c.fd))
	p.remove(c)
}

// remove moves the last connection into c's place.
func (p *Pool) remove(c *Conn) {
	last := len(p.conns) - 1
	p.conns[c.index] = p.conns[last]
	p.conns[c.index].index = c.index
	p.conns[last], p.conns, c.index = nil, p.conns[:last], unlisted
	p.granted -= c.in.grant() + c.out.grant()
	if c.TCPConn == nil {
		p.closing--
		closeDescriptor(int(c.fd))
	}
}
