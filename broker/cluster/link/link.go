// Package link carries the traffic between the nodes of a cluster: streams
// and calls to named services, over TLS in which both ends prove the cluster's
// secret. Each stream has its own connection, so none waits behind another.
//
// Link.mu, caller.mu and Stream.sending each guard one thing, and none is taken while another is held.
package link

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"sync"
	"time"

	"ferry/internal/admission"
	"ferry/internal/memory"
)

const (
	// timeout is how long a node may be silent while it owes an answer. TCP
	// would take minutes to find that a connection leads nowhere.
	timeout = 3 * time.Second
	// maxStrangers bounds the connections that have proved nothing yet. The
	// oldest makes way, so that idle ones cannot lock the nodes out.
	maxStrangers = 32
	// maxHandshake bounds what one of them may send: TLS's handshake, the proof and the greeting.
	maxHandshake = 16 << 10
	// maxPeerStreams bounds the streams with one node, likewise.
	maxPeerStreams = 32
)

// DialFunc connects to a node.
type DialFunc func(ctx context.Context, node int32, address string) (net.Conn, error)

// Options configure a Link.
type Options struct {
	Self      int32
	Addresses map[int32]string // of every node
	Key       *Key
	MaxFrame  int
	Dial      DialFunc // by default TCP
	Logger    *slog.Logger
}

// Link is one node's end of all its connections. It is safe for concurrent use.
type Link struct {
	opts    Options
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
	// strangers has a control of its own, so that a crowd of clients cannot keep the nodes apart.
	strangers *admission.Protocol

	mu       sync.Mutex
	handlers map[string]func(context.Context, *Stream)
	streams  map[int32][]*Stream
	callers  map[callee]*caller
}

// New returns a link that can open streams at once, and accepts them after Serve.
func New(opts Options) *Link {
	opts.Logger = cmp.Or(opts.Logger, slog.New(slog.DiscardHandler))
	if opts.Dial == nil {
		opts.Dial = func(ctx context.Context, _ int32, address string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", address)
		}
	}
	l := &Link{
		opts: opts, handlers: make(map[string]func(context.Context, *Stream)),
		streams: make(map[int32][]*Stream), callers: make(map[callee]*caller),
		strangers: admission.New(memory.NewBudget(memory.DefaultLimit)).Protocol("cluster", maxStrangers, maxStrangers),
	}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	return l
}

// Handle has handler serve each stream that is opened to the service. The
// stream is closed when it returns, and its context ends when the stream is closed.
func (l *Link) Handle(service string, handler func(context.Context, *Stream)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.handlers[service] = handler
}

// Serve accepts streams in the background until Close, which closes the listener.
func (l *Link) Serve(listener net.Listener) {
	context.AfterFunc(l.ctx, func() { _ = listener.Close() }) // nothing more can be done with it
	accepted := func(conn net.Conn) {
		// It cannot be refused, since every place is a stranger's.
		place, _ := l.strangers.Admit(conn.RemoteAddr(), admission.Cost{Weight: 1}, func() { _ = conn.Close() })
		l.running.Go(func() { l.serve(conn, place) })
	}
	l.running.Go(func() { admission.Accept(listener, accepted, func(error) {}) })
}

func (l *Link) serve(conn net.Conn, place *admission.Place) {
	meter := l.strangers.Meter(conn, maxHandshake)
	s := l.newStream(tls.Server(meter, l.opts.Key.tls))
	defer s.Close()
	handler, err := l.admit(s)
	meter.EndHandshake()
	meter.Release()
	place.Leave()
	if err != nil {
		if l.ctx.Err() == nil {
			l.opts.Logger.Warn("refused a connection to the cluster address", "remote", conn.RemoteAddr().String(), "error", err)
		}
		return
	}
	l.track(s)
	handler(s.ctx, s)
}

// admit has the other end prove the secret, and answers its greeting.
func (l *Link) admit(s *Stream) (func(context.Context, *Stream), error) {
	s.SetDeadline(time.Now().Add(timeout))
	defer s.SetDeadline(time.Time{})
	if err := l.opts.Key.proveAsServer(s); err != nil {
		return nil, err
	}
	frame, err := readFrame(s.conn, nil, maxGreeting)
	if err != nil {
		return nil, err
	}
	g, err := parseGreeting(frame)
	l.mu.Lock()
	handler := l.handlers[g.service]
	l.mu.Unlock()
	switch _, listed := l.opts.Addresses[g.from]; {
	case err != nil:
	case g.to != l.opts.Self:
		err = fmt.Errorf("the address of node %d leads to node %d: check cluster.nodes and node.id", g.to, l.opts.Self)
	case !listed || g.from == l.opts.Self:
		err = fmt.Errorf("node %d has no other node %d in its cluster.nodes", l.opts.Self, g.from)
	case handler == nil:
		err = fmt.Errorf("node %d does not serve %.32q", l.opts.Self, g.service)
	}
	if err != nil {
		return nil, errors.Join(err, s.Send([]byte(err.Error())))
	}
	s.peer = g.from
	return handler, s.Send()
}

// Open starts a stream to a node's service. ctx bounds only the opening.
func (l *Link) Open(ctx context.Context, node int32, service string) (*Stream, error) {
	address, listed := l.opts.Addresses[node]
	if !listed {
		return nil, fmt.Errorf("node %d is not in cluster.nodes", node)
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	defer context.AfterFunc(l.ctx, cancel)()
	conn, err := l.opts.Dial(ctx, node, address)
	if err != nil {
		return nil, fmt.Errorf("node %d: %w", node, err)
	}
	s := l.newStream(tls.Client(conn, l.opts.Key.tls))
	s.peer = node
	l.track(s)
	keep := context.AfterFunc(ctx, s.Close)
	err = l.opts.Key.proveAsClient(s)
	if err == nil {
		err = s.greet(greeting{l.opts.Self, node, service})
	}
	if !keep() {
		err = ctx.Err()
	}
	if err != nil {
		s.Close()
		return nil, fmt.Errorf("node %d at %s: %w", node, address, err)
	}
	return s, nil
}

func (s *Stream) greet(g greeting) error {
	if err := s.Send(g.encode()); err != nil {
		return err
	}
	refusal, err := readFrame(s.conn, nil, maxGreeting)
	if len(refusal) > 0 {
		return errors.New(string(refusal))
	}
	return err
}

func (l *Link) newStream(conn *tls.Conn) *Stream {
	s := &Stream{conn: conn, maxFrame: l.opts.MaxFrame}
	s.ctx, s.cancel = context.WithCancel(l.ctx)
	context.AfterFunc(s.ctx, s.Close)
	return s
}

// track lists a stream for Drop.
func (l *Link) track(s *Stream) {
	l.mu.Lock()
	defer l.mu.Unlock()
	open := slices.DeleteFunc(l.streams[s.peer], func(s *Stream) bool { return s.ctx.Err() != nil })
	if len(open) >= maxPeerStreams {
		open[0].Close()
	}
	l.streams[s.peer] = append(open, s)
}

// Drop closes every stream with a node, so that nobody goes on waiting for one that is dead.
func (l *Link) Drop(node int32) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, s := range l.streams[node] {
		s.Close()
	}
	delete(l.streams, node)
}

// Close ends all streams and calls, and waits for the handlers.
func (l *Link) Close() {
	l.mu.Lock()
	l.cancel()
	l.mu.Unlock()
	l.running.Wait()
}
