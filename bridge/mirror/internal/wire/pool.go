package wire

import (
	"context"
	"crypto/tls"
	"errors"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/sasl"
)

// maxPatienceDoublings bounds how far stalls in a row stretch the stall timeout.
const maxPatienceDoublings = 2

// Options say how to reach a cluster.
type Options struct {
	Seeds        []string
	TLS          func() (*tls.Config, error) // called for each connection; a nil result means no TLS
	SASL         sasl.Mechanism              // nil: none
	Meter        Meter
	StallTimeout time.Duration
	IdleTimeout  time.Duration
}

// Pool keeps at most one usable connection to each broker, dialled on demand.
type Pool struct {
	options Options
	ctx     context.Context
	cancel  context.CancelFunc
	workers sync.WaitGroup
	stalls  atomic.Int32 // in a row

	mu       sync.Mutex
	dials    map[string]*dial
	conns    map[*Conn]struct{} // all that are open: also those in a handshake or past their session
	last     *dial
	nextSeed int
}

// dial is one attempt to connect, shared by everyone who wants that broker.
type dial struct {
	done chan struct{}
	conn *Conn
	err  error
}

// NewPool connects to nothing yet.
func NewPool(options Options) *Pool {
	p := &Pool{options: options, dials: map[string]*dial{}, conns: map[*Conn]struct{}{}}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	return p
}

// Get returns a connection to a broker.
func (p *Pool) Get(ctx context.Context, addr string) (*Conn, error) {
	p.mu.Lock()
	if p.ctx.Err() != nil {
		p.mu.Unlock()
		return nil, newLinkError(addr, net.ErrClosed)
	}
	d := p.dials[addr]
	if d == nil || !d.alive() {
		d = &dial{done: make(chan struct{})}
		p.dials[addr] = d
		p.workers.Go(func() {
			defer close(d.done)
			d.conn, d.err = p.connect(addr)
		})
	}
	p.mu.Unlock()

	select {
	case <-d.done:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if d.err == nil {
		p.last = d
	} else if p.dials[addr] == d {
		delete(p.dials, addr)
	}
	return d.conn, d.err
}

// alive reports whether the dial is under way or its connection can be used. It puts off an idle close.
func (d *dial) alive() bool {
	select {
	case <-d.done:
	default:
		return true
	}
	c := d.conn
	if c == nil {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil || (!c.expires.IsZero() && time.Now().After(c.expires)) {
		return false
	}
	if len(c.pending) == 0 {
		c.restartWatch()
	}
	return true
}

// Any returns the connection that was used last, or else one to the first seed that answers.
func (p *Pool) Any(ctx context.Context) (*Conn, error) {
	p.mu.Lock()
	last, first := p.last, p.nextSeed
	p.mu.Unlock()
	if last != nil && last.alive() {
		return last.conn, nil
	}
	var err error
	for i := range p.options.Seeds {
		seed := (first + i) % len(p.options.Seeds)
		var conn *Conn
		if conn, err = p.Get(ctx, p.options.Seeds[seed]); err == nil {
			p.mu.Lock()
			p.nextSeed = seed
			p.mu.Unlock()
			return conn, nil
		}
	}
	return nil, err
}

// Open is the number of connections that have got through their handshake and not ended.
func (p *Pool) Open() (n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, d := range p.dials {
		select {
		case <-d.done:
			if _, open := p.conns[d.conn]; open {
				n++
			}
		default:
		}
	}
	return n
}

// Delivered tells the pool that real work got through, which restores the stall timeout.
func (p *Pool) Delivered() { p.stalls.Store(0) }

// Close ends every connection and waits for the pool's goroutines.
func (p *Pool) Close() {
	p.mu.Lock()
	p.cancel()
	p.mu.Unlock()
	for _, c := range p.snapshot() {
		c.close(net.ErrClosed)
	}
	p.workers.Wait()
}

// patience grows with stalls in a row, since a proxy on the way can hide slow progress.
func (p *Pool) patience() time.Duration {
	return p.options.StallTimeout << min(p.stalls.Load(), maxPatienceDoublings)
}

// stalled closes the idle connections too: each would take as long to prove dead.
func (p *Pool) stalled() {
	p.stalls.Add(1)
	for _, c := range p.snapshot() {
		c.mu.Lock()
		idle := len(c.pending) == 0
		c.mu.Unlock()
		if idle {
			c.close(errStalled)
		}
	}
}

func (p *Pool) snapshot() []*Conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Collect(maps.Keys(p.conns))
}

func (p *Pool) adopt(c *Conn) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil {
		return errors.New("the mirror is stopping")
	}
	p.conns[c] = struct{}{}
	return nil
}

func (p *Pool) forget(c *Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.conns, c)
}
