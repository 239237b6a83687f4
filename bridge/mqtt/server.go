// Package mqtt is Ferry's own MQTT 3.1, 3.1.1 and 5.0 broker.
//
// A connection is one goroutine that only waits for its socket. When bytes
// arrive it borrows a worker, which parses all of them and stores their messages
// with one append. Replies wait behind the commit that makes them true, and go
// out together when it is synced. Messages for subscribers are written by a few
// senders that never wait for a socket.
//
// Locks are taken in this order: Server.writes, session.mu, output.mu, conn.mu.
// The registry's lock comes before conn.mu, and the others are leaves.
package mqtt

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"ferry/bridge/mqtt/packet"
	"ferry/bridge/route"
	"ferry/broker"
	"ferry/configs"
	"ferry/internal/clock"
)

// Server serves MQTT clients on any number of listeners.
type Server struct {
	config    configs.MQTT
	broker    *broker.Broker
	clock     clock.Clock
	log       *quietLog
	maxPacket int

	// ctx ends only when connections have had their time to finish.
	ctx        context.Context
	cancel     context.CancelFunc
	background sync.WaitGroup
	serving    sync.WaitGroup // accept loops and connections

	workers chan *worker
	sending sendQueue
	commits commitWaiters

	carried quota // bytes read and not yet handled
	queued  quota // messages on their way to connected subscribers
	tables  quota // subscriptions, wills and topic aliases
	// large keeps held connections from taking the whole budget, which the mirror needs to make room.
	large *semaphore.Weighted

	// writes is held while stored MQTT state changes, so that memory and the
	// journal see changes in one order. Plain ingest never takes it.
	writes   sync.Mutex
	queueLog *broker.Partition
	retained retainedStore

	clients       registry
	subscriptions tree
	counters      counters

	mu        sync.Mutex
	closing   bool
	listeners []net.Listener
	conns     map[*conn]struct{}
	load      int // the connections' weights, summed
}

// New restores the stored sessions, wills and retained messages, and returns a server with no listener yet.
func New(ctx context.Context, b *broker.Broker, router *route.Router, config configs.MQTT, log *slog.Logger) (*Server, error) {
	s := &Server{
		config: config, broker: b, clock: b.Clock(), log: newQuietLog(log, b.Clock()),
		maxPacket: min(b.MaxMessageBytes()+packetSlack, packet.MaxLength), conns: make(map[*conn]struct{}),
	}
	s.divideMemory(b.Budget().Size())
	s.clients.byID = make(map[string]*client)
	var err error
	if s.queueLog, err = b.InternalLog(ctx, queueLogName, int64(config.MaxQueuedBytes)); err != nil {
		return nil, fmt.Errorf("opening the MQTT queue: %w", err)
	}
	s.ctx, s.cancel = context.WithCancel(context.WithoutCancel(ctx))
	if err := s.restore(); err != nil {
		s.cancel()
		return nil, fmt.Errorf("restoring MQTT sessions: %w", err)
	}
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
	return s, nil
}

func (s *Server) divideMemory(budget int) {
	s.carried.limit = int64(budget / 4)
	s.queued.limit = int64(max(budget/3, 3*s.maxPacket))
	s.tables.limit = int64(budget / 2)
	s.retained.memory.limit = int64(budget / 3)
	s.retained.bytes.limit = int64(s.config.MaxRetainedBytes)
	s.large = semaphore.NewWeighted(int64(max(budget/3, s.maxPacket)))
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
// listener. The entry says whether they speak WebSocket, and on which path.
func (s *Server) Serve(listener net.Listener, entry configs.Listener) {
	var web *webEndpoint
	if entry.Scheme() == "ws" {
		web = &webEndpoint{path: entry.Path(), origins: s.config.AllowedOrigins}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closing {
		_ = listener.Close()
		return
	}
	s.listeners = append(s.listeners, listener)
	s.serving.Go(func() { s.accept(listener, web) })
}

func (s *Server) accept(listener net.Listener, web *webEndpoint) {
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
		if c := newConn(s, socket, web); s.admit(c) {
			go c.run()
		} else {
			_ = socket.Close()
		}
	}
}

func (s *Server) admit(c *conn) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closing {
		return false
	}
	if s.load >= s.config.MaxConnections {
		s.counters.refusedConnections.Add(1)
		s.log.warn("refusing MQTT connections; raise mqtt.max_connections", "limit", s.config.MaxConnections, "remote", c.socket.RemoteAddr())
		return false
	}
	s.conns[c] = struct{}{}
	s.load += c.weight()
	s.serving.Add(1)
	return true
}

func (s *Server) forget(c *conn) {
	s.mu.Lock()
	delete(s.conns, c)
	s.load -= c.weight()
	s.mu.Unlock()
	s.serving.Done()
}

// watchConnections enforces every connection's deadline, which spares each read a timer.
func (s *Server) watchConnections() {
	now := s.clock.Mono()
	s.mu.Lock()
	defer s.mu.Unlock()
	for c := range s.conns {
		c.watch(now)
	}
}

// Close stops reading, acknowledges what was stored, saves the sessions and
// closes all connections. Wills stay stored for the next run. Call it once,
// before the broker closes.
func (s *Server) Close() {
	s.mu.Lock()
	s.closing = true
	for _, listener := range s.listeners {
		_ = listener.Close()
	}
	for c := range s.conns {
		c.stop(errShuttingDown)
	}
	s.mu.Unlock()

	// A failing disk blocks appends for as long as it fails.
	giveUp := time.AfterFunc(closeTimeout, s.cancel)
	s.serving.Wait()
	giveUp.Stop()
	s.cancel()
	s.sending.close()
	s.background.Wait()
	for range cap(s.workers) {
		(<-s.workers).close()
	}
}
