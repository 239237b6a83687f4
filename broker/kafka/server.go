// Package kafka serves Kafka's wire protocol on top of a broker. The table in
// apis.go lists what is served, and each API has a file of its own.
package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"ferry/broker"
	"ferry/broker/auth"
	"ferry/broker/group"
)

// Defaults of Options.
const (
	defaultMaxConnections = 512
	defaultIdleTimeout    = 10 * time.Minute
	defaultRequestTimeout = 30 * time.Second
)

const (
	// shutdownGrace is how long Close lets requests in progress finish.
	shutdownGrace = 3 * time.Second
	acceptBackoff = 100 * time.Millisecond
)

// Options configure a Server. Zero limits take their defaults.
type Options struct {
	Logger *slog.Logger
	// Guard has the users and the certificates. It is required: auth.Open lets everyone in.
	Guard            *auth.Guard
	AutoCreateTopics bool
	// MaxConnections counts a TLS connection twice, as does MaxConnectionsPerAddress,
	// which is by default nine tenths of it.
	MaxConnections, MaxConnectionsPerAddress int
	// IdleTimeout closes a connection that sends no request.
	IdleTimeout time.Duration
	// RequestTimeout closes a connection that stalls inside a request or a response, or in signing in.
	RequestTimeout time.Duration
	// Groups configures the coordinator, whose logger is by default the server's.
	Groups group.Options
	// Standing is nil on a single node.
	Standing func() Standing
}

// Server answers Kafka clients on any number of listeners.
type Server struct {
	broker *broker.Broker
	groups *group.Office
	log    *slog.Logger
	opts   Options

	apis   map[int16]*api
	queue  *queue
	unsent *ledger
	// fetchLists is the memory of the partition lists of fetches in progress.
	fetchLists atomic.Int64
	counters   counters
	warnings   warnings

	// stopping ends when Close begins: waits end and no new request starts.
	// stopped ends when the grace for requests in progress is over.
	stopping, stopped context.Context
	stop, abort       context.CancelFunc
	running           sync.WaitGroup

	mu        sync.Mutex
	listeners []net.Listener
	conns     map[*conn]seat
	admitted  uint64
	// load is the weight of all connections, and loadOf that of each host's.
	load   int
	loadOf map[string]int
}

// New returns a server with no listeners.
func New(b *broker.Broker, opts Options) (*Server, error) {
	if opts.Guard == nil {
		return nil, errors.New("the Kafka listener needs a guard")
	}
	opts.MaxConnections = cmp.Or(opts.MaxConnections, defaultMaxConnections)
	opts.MaxConnectionsPerAddress = cmp.Or(opts.MaxConnectionsPerAddress, opts.MaxConnections-opts.MaxConnections/10)
	opts.IdleTimeout = cmp.Or(opts.IdleTimeout, defaultIdleTimeout)
	opts.RequestTimeout = cmp.Or(opts.RequestTimeout, defaultRequestTimeout)
	s := &Server{
		broker: b,
		log:    cmp.Or(opts.Logger, slog.Default()),
		opts:   opts,
		apis:   make(map[int16]*api, len(apis)),
		queue:  newQueue(b.Budget(), b.MaxMessageBytes()),
		unsent: newLedger(b.Budget().Size() / 4),
		conns:  make(map[*conn]seat),
		loadOf: make(map[string]int),
	}
	opts.Groups.Logger = cmp.Or(opts.Groups.Logger, s.log)
	var err error
	if s.groups, err = group.OpenOffice(b, opts.Groups); err != nil {
		return nil, err
	}
	for i := range apis {
		s.apis[apis[i].key.Int16()] = &apis[i]
	}
	s.stopping, s.stop = context.WithCancel(context.Background())
	s.stopped, s.abort = context.WithCancel(context.Background())
	return s, nil
}

// address is where clients are told to find this node.
type address struct {
	host string
	port int32
}

func parseAddress(hostPort string) (address, error) {
	host, portText, err := net.SplitHostPort(hostPort)
	if err != nil {
		return address{}, err
	}
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil || host == "" {
		return address{}, fmt.Errorf("%q is not host:port", hostPort)
	}
	return address{host, int32(port)}, nil
}

// Serve accepts connections from l, in the background, until Close closes it.
// Clients are told to reconnect to advertise (host:port) or, if that is empty,
// to the address on which they reached the listener. A listener that yields
// TLS connections is served with the guard's certificates. In a cluster,
// serve the listeners in the order of the node's endpoints.
func (s *Server) Serve(l net.Listener, advertise string) error {
	if advertise != "" {
		if _, err := parseAddress(advertise); err != nil {
			return fmt.Errorf("advertised address: %w", err)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stopping.Err() != nil {
		return net.ErrClosed
	}
	index := len(s.listeners)
	s.listeners = append(s.listeners, l)
	s.running.Go(func() { s.accept(l, index, advertise) })
	return nil
}

func (s *Server) accept(l net.Listener, index int, advertise string) {
	for {
		nc, err := l.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // Usually a lack of file descriptors, which passes.
			s.warn("cannot accept a Kafka connection", "error", err)
			time.Sleep(acceptBackoff)
			continue
		}
		if err := s.admit(nc, index, advertise); err != nil {
			s.counters.refused.Add(1)
			s.warn("refused a Kafka connection", "client", nc.RemoteAddr().String(), "error", err)
			_ = nc.Close()
		}
	}
}

// Close stops listening, answers what has been appended, and returns once
// every connection has ended. Call it before closing the broker.
func (s *Server) Close() {
	s.mu.Lock()
	s.stop()
	for _, l := range s.listeners {
		_ = l.Close()
	}
	s.mu.Unlock()
	s.eachConn(func(c *conn) { c.socket.interruptIfIdle() })

	grace := time.AfterFunc(shutdownGrace, func() {
		s.abort()
		s.eachConn(func(c *conn) { _ = c.socket.cut(errStopping) })
	})
	s.running.Wait()
	grace.Stop()
	s.abort()
	s.groups.Close()
}

func (s *Server) eachConn(fn func(*conn)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for c := range s.conns {
		fn(c)
	}
}
