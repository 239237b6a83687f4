// Package mqtt is Ferry's own MQTT 3.1, 3.1.1 and 5.0 broker.
//
// A connection is one goroutine that only waits for its socket, or none once there
// are many. When bytes arrive it borrows a worker, which parses all of them and stores their messages
// with one append. Replies wait behind the commit that makes them true, and go
// out together when it is synced. Messages for subscribers are written by a few
// senders that never wait for a socket.
//
// Locks are taken in this order: Server.writes, session.mu, output.mu, conn.mu.
// The admission's lock comes before output.mu and the registry's before conn.mu; the others come last.
package mqtt

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"ferry/bridge/mqtt/packet"
	"ferry/bridge/route"
	"ferry/broker"
	"ferry/broker/auth"
	"ferry/configs"
	"ferry/internal/clock"
)

// Server serves MQTT clients on any number of listeners.
type Server struct {
	config    configs.MQTT
	broker    *broker.Broker
	guard     *auth.Guard
	clock     clock.Clock
	log       *quietLog
	maxPacket int

	// ctx ends only when connections have had their time to finish.
	ctx        context.Context
	cancel     context.CancelFunc
	background sync.WaitGroup
	serving    sync.WaitGroup // accept loops and connections

	workers chan *worker
	parking *parking
	sending sendQueue
	commits commitWaiters

	carried  quota // bytes read and not yet handled
	greeting quota // the same, before CONNECT is accepted
	queued   quota // messages on their way to connected subscribers
	tables   quota // subscriptions, wills and topic aliases
	// large keeps held connections from taking the whole budget, which the mirror needs to make room.
	large        *semaphore.Weighted
	largeSize    int
	largeWaiting atomic.Int32

	// writes is held while stored MQTT state changes, so that memory and the
	// journal see changes in one order. Plain ingest never takes it.
	writes   sync.Mutex
	queueLog *broker.Partition
	retained retainedStore
	// loggedBytes is about what the queue log has taken since the start.
	loggedBytes atomic.Int64
	renewal     *renewal

	clients       registry
	subscriptions tree
	counters      counters
	refusals      refusals

	admission         admission
	handshakes        *semaphore.Weighted
	handshakesWaiting atomic.Int32
	closing           atomic.Int32
}

// New restores the stored sessions, wills and retained messages, and returns a server with no listener yet.
func New(ctx context.Context, b *broker.Broker, router *route.Router, guard *auth.Guard, config configs.MQTT, log *slog.Logger) (*Server, error) {
	s := &Server{
		config: config, broker: b, guard: guard, clock: b.Clock(), log: newQuietLog(log, b.Clock()),
		maxPacket:  min(b.MaxMessageBytes()+packetSlack, b.Budget().Size(), packet.MaxLength),
		handshakes: semaphore.NewWeighted(maxHandshakes),
	}
	s.divideMemory(b.Budget().Size())
	s.admission.conns, s.admission.byAddress = make(map[*conn]struct{}), make(map[netip.Prefix]int)
	s.clients.byID = make(map[string]*client)
	var err error
	if s.queueLog, err = b.InternalLog(ctx, queueLogName, int64(config.MaxQueuedBytes)); err != nil {
		return nil, fmt.Errorf("opening the MQTT queue: %w", err)
	}
	s.ctx, s.cancel = context.WithCancel(context.WithoutCancel(ctx))
	if err := s.restore(ctx); err != nil {
		s.cancel()
		return nil, fmt.Errorf("restoring MQTT sessions: %w", err)
	}
	if s.parking, err = newParking(); err != nil {
		s.cancel()
		return nil, fmt.Errorf("watching MQTT sockets: %w", err)
	}
	s.background.Go(s.parking.run)
	s.workers = make(chan *worker, min(max(2*runtime.GOMAXPROCS(0), minWorkers), maxWorkers))
	for range cap(s.workers) {
		s.workers <- newWorker(s, router)
	}
	s.sending.ready.L = &s.sending.mu
	for range senders {
		s.background.Go((&sender{server: s}).run)
	}
	s.background.Go(func() { s.everyTick(s.watchConnections) })
	s.background.Go(func() { s.everyTick(s.tendClients) })
	s.renewal = newRenewal(s)
	s.background.Go(func() { s.everyTick(s.renewal.tend) })
	return s, nil
}

func (s *Server) divideMemory(budget int) {
	s.carried.limit = int64(budget / 4)
	s.greeting.limit = int64(budget / 6)
	s.queued.limit = int64(max(budget/3, 3*s.maxPacket))
	s.tables.limit = int64(budget / 2)
	s.retained.memory.limit = int64(budget / 3)
	s.retained.bytes.limit = int64(s.config.MaxRetainedBytes)
	s.largeSize = max(budget/3, s.maxPacket)
	s.large = semaphore.NewWeighted(int64(s.largeSize))
}

func (s *Server) everyTick(do func()) {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			do()
		case <-s.ctx.Done():
			return
		}
	}
}

// Serve accepts clients in the background until Close, which also closes the
// listener. The entry says whether they speak TLS or WebSocket.
func (s *Server) Serve(listener net.Listener, entry configs.Listener) {
	e := new(endpoint)
	if entry.Secure() {
		e.tls = s.guard.TLS()
	}
	if entry.WebSocket() {
		e.web = &webEndpoint{path: entry.Path(), origins: s.config.AllowedOrigins}
	}
	a := &s.admission
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.closing {
		_ = listener.Close()
		return
	}
	a.listeners = append(a.listeners, listener)
	s.serving.Go(func() { s.accept(listener, e) })
}

func (s *Server) accept(listener net.Listener, e *endpoint) {
	for {
		socket, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // out of file descriptors, most likely
			s.log.warn("cannot accept an MQTT connection", "error", err)
			time.Sleep(acceptPause)
			continue
		}
		if wrapped, ok := socket.(*tls.Conn); ok {
			socket = wrapped.NetConn() // handshake wraps it again, around a meter
		}
		switch c := newConn(s, socket, e); {
		case !s.admit(c):
			_ = socket.Close()
		case e.plain():
			go c.serve()
		default:
			go c.open()
		}
	}
}

// watchConnections enforces every connection's deadline, which spares each read a timer.
func (s *Server) watchConnections() {
	now := s.clock.Mono()
	s.admission.mu.Lock()
	defer s.admission.mu.Unlock()
	for c := range s.admission.conns {
		c.watch(now)
	}
}

// Close stops reading, acknowledges what was stored, saves the sessions and
// closes all connections. Wills stay stored for the next run. Call it once,
// before the broker closes.
func (s *Server) Close() {
	a := &s.admission
	a.mu.Lock()
	a.closing = true
	for _, listener := range a.listeners {
		_ = listener.Close()
	}
	for c := range a.conns {
		c.stop(errShuttingDown)
	}
	a.mu.Unlock()

	// A failing disk blocks appends for as long as it fails.
	giveUp := time.AfterFunc(closeTimeout, s.cancel)
	s.serving.Wait()
	giveUp.Stop()
	s.cancel()
	s.parking.close()
	s.sending.close()
	s.background.Wait()
	for range cap(s.workers) {
		(<-s.workers).close()
	}
}
