// Package sockets bounds the memory that the kernel holds for clients' connections, which a
// control group's cap counts and Go's limit does not see.
//
// A connection starts with small buffers, and busy ones share an allowance for larger ones (growth.go).
// Clients that do not read can still leave too much unsent, so among thousands the buffers are measured, and
// beyond the limit those clients are reset (sweep.go). Others are reset only in a pool beyond its FullCapacity.
//
// Pool.mu comes after every lock of a listener, and nothing waits while it is held. Conn.perishing is taken last.
package sockets

import (
	"context"
	"log/slog"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// objectCost is the kernel's memory for a socket that has been used and has empty queues, as measured on 64-bit Linux 6.12.
const objectCost = 4 << 10

var pageSize = os.Getpagesize()

// Capacity returns how many sockets fit in so much of the kernel's memory. It sets aside a page for each, since
// the kernel charges one for the smallest message, and a plant may send thousands before any can be read.
func Capacity(bytes int64) int { return int(bytes / int64(objectCost+pageSize)) }

// FullCapacity returns how many sockets fit with their receive buffers full, beside an allowance for busy ones.
// Among so many, a client that reads what it is sent is never reset. The figure holds for pages of up to 16 KiB.
func FullCapacity(bytes int64, allowance int) int {
	return int(max(bytes-int64(allowance), 0) / (objectCost + smallestBuffer))
}

// Pool is one limit for the connections of any number of listeners. Outside Linux it limits nothing.
type Pool struct {
	limit     int64
	allowance int
	log       *slog.Logger
	now       func() time.Duration

	// unmeasured is the most that writes may have added since the last check.
	unmeasured atomic.Int64

	mu sync.Mutex
	// conns have descriptors that stay open for as long as they are listed.
	conns map[*Conn]struct{}
	// closing counts those among them that their user has closed.
	closing int

	granted, share int
	rebalanced     time.Duration

	timer  *time.Timer // nil while the connections are too few to exceed the limit
	resets int64
}

// NewPool returns a pool that keeps its sockets and their buffers to limit bytes. Busy buffers may grow by allowance together.
func NewPool(limit int64, allowance int, log *slog.Logger) *Pool {
	start := time.Now()
	now := func() time.Duration { return time.Since(start) }
	return &Pool{limit: limit, allowance: allowance, log: log, now: now, share: largestBuffer, conns: make(map[*Conn]struct{})}
}

// Status is the "sockets" section of the gateway's status.
type Status struct {
	Connections int   `json:"connections"`
	LimitBytes  int64 `json:"limit_bytes"`
	// Resets counts the connections that were ended for their buffers since the start.
	Resets int64 `json:"resets"`
	// Evictions counts the newcomers that were refused for lack of memory. The pool leaves it to its caller.
	Evictions int64 `json:"evictions"`
}

// Status reports the pool's present state.
func (p *Pool) Status() Status {
	p.mu.Lock()
	defer p.mu.Unlock()
	return Status{Connections: len(p.conns), LimitBytes: p.forBuffers(), Resets: p.resets}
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
	p := l.pool
	c := &Conn{TCPConn: tcp, pool: p}
	if raw, err := tcp.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { c.fd = int(fd) }) // fails only for a closed connection
	}
	setReceiveBuffer(c.fd, smallestBuffer) // which ends the kernel's own tuning
	c.in.size.Store(smallestBuffer)
	c.out.size.Store(smallestBuffer)
	c.in.at, c.out.at = p.now(), p.now()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.conns[c] = struct{}{}
	if p.timer == nil && p.couldExceed() {
		p.timer = time.AfterFunc(checkInterval, p.tick)
	}
	return c, nil
}

// has and remove need p.mu.
func (p *Pool) has(c *Conn) bool {
	_, listed := p.conns[c]
	return listed
}

func (p *Pool) remove(c *Conn) {
	if p.has(c) {
		delete(p.conns, c)
		p.granted -= c.in.grant() + c.out.grant()
	}
}
