package kafka

import (
	"context"
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"ferry/broker"
	"ferry/internal/headroom"
)

const (
	// While others wait for memory, the slowest sender that has held some for
	// senderGrace is disconnected, one in every evictionInterval.
	senderGrace      = 2 * time.Second
	evictionInterval = 200 * time.Millisecond
	// A long line cannot give each its grace in turn. When more than crowd wait, a sender goes
	// once over silentLooks looks in a row have found less than leastProgress new bytes.
	crowd         = 4
	silentLooks   = 2
	leastProgress = 128
)

var errEvicted = errors.New("the client was sending too slowly while others waited for memory")

// queue is the request queue: it admits large requests and Fetch responses in
// order of arrival as memory allows. A connection that waits is not read, which
// pushes back on its client. The queue takes at most half of the broker's
// budget, so Kafka clients cannot starve devices, or their own heartbeats.
type queue struct {
	budget  *broker.Budget
	size    int
	room    *semaphore.Weighted
	used    atomic.Int64
	waiting atomic.Int64

	mu           sync.Mutex
	senders      map[*socket]transfer
	lastEviction time.Time
	lastLook     time.Time
}

// transfer marks where a socket was when it began to fill a lease.
type transfer struct {
	began    time.Time
	received int64
	// seen is where it was at the latest look, and silent how many looks have found it there.
	seen   int64
	silent int
}

func newQueue(budget *broker.Budget, maxBatch int) *queue {
	size := min(budget.Size(), max(budget.Size()/2, bufferSize(maxBatch)))
	return &queue{
		budget:  budget,
		size:    size,
		room:    semaphore.NewWeighted(int64(size)),
		senders: make(map[*socket]transfer),
	}
}

// enter leases a buffer of at least size bytes, and cost bytes in all if that is more.
func (q *queue) enter(ctx context.Context, size, cost int) (lease, error) {
	cost = min(max(cost, bufferSize(size)), q.size)
	weight := headroom.Weigh(cost, q.size)
	if !q.room.TryAcquire(int64(weight)) {
		if err := q.await(ctx, weight); err != nil {
			return lease{}, err
		}
		weight = headroom.Reweigh(q.room, weight, cost, q.size)
	}
	if err := q.budget.Reserve(ctx, cost); err != nil {
		q.room.Release(int64(weight))
		return lease{}, err
	}
	q.used.Add(int64(cost))
	return lease{queue: q, cost: cost, weight: weight, buffer: getBuffer(size)}, nil
}

// bypass leases memory for a small request that has already arrived whole.
func (q *queue) bypass(ctx context.Context, cost int) (lease, error) {
	if cost = min(cost, q.size); cost == 0 {
		return lease{}, nil
	}
	if err := q.budget.Reserve(ctx, cost); err != nil {
		return lease{}, err
	}
	return lease{queue: q, cost: cost}, nil
}

// slack reports that the queue is at most half full and nobody waits for it, or for the broker's budget.
func (q *queue) slack() bool {
	return q.waiting.Load() == 0 && q.used.Load() <= int64(q.size/2) && q.budget.TryReserve(0)
}

func (q *queue) await(ctx context.Context, cost int) error {
	q.waiting.Add(1)
	defer q.waiting.Add(-1)
	admitted := make(chan error, 1)
	go func() { admitted <- q.room.Acquire(ctx, int64(cost)) }()
	tick := time.NewTicker(evictionInterval)
	defer tick.Stop()
	for {
		select {
		case err := <-admitted:
			return err
		case <-tick.C:
			if q.waiting.Load() > crowd {
				q.evictSilent()
			}
			q.evictSlowest()
		}
	}
}

// whileReceiving runs a read that holds memory at the client's pace.
func (q *queue) whileReceiving(s *socket, read func()) {
	q.mu.Lock()
	q.senders[s] = transfer{began: time.Now(), received: s.received.Load(), seen: s.received.Load()}
	q.mu.Unlock()
	defer func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		delete(q.senders, s)
	}()
	read()
}

func (q *queue) evictSlowest() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if time.Since(q.lastEviction) < evictionInterval/2 {
		return
	}
	var slowest *socket
	lowestRate := math.Inf(1)
	for s, t := range q.senders {
		held := time.Since(t.began)
		if rate := float64(s.received.Load()-t.received) / held.Seconds(); held >= senderGrace && rate < lowestRate {
			slowest, lowestRate = s, rate
		}
	}
	if slowest != nil {
		q.lastEviction = time.Now()
		delete(q.senders, slowest)
		_ = slowest.cut(errEvicted)
	}
}

// evictSilent counts looks instead of time, so that a pause of the gateway's own is held against nobody.
func (q *queue) evictSilent() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if time.Since(q.lastLook) < evictionInterval/2 {
		return
	}
	q.lastLook = time.Now()
	for s, t := range q.senders {
		if received := s.received.Load(); received-t.seen >= leastProgress {
			t.seen, t.silent = received, 0
		} else {
			t.silent++
		}
		if q.senders[s] = t; t.silent > silentLooks {
			delete(q.senders, s)
			_ = s.cut(errEvicted)
		}
	}
}

// lease is memory on loan from the queue. The zero value holds none.
type lease struct {
	queue  *queue
	cost   int
	weight int     // in the queue
	buffer *[]byte // nil for a request that bypassed the queue
}

func (l *lease) bytes() []byte { return *l.buffer }

// release may be called more than once.
func (l *lease) release() {
	if l.queue == nil {
		return
	}
	if l.buffer != nil {
		putBuffer(l.buffer)
		l.queue.used.Add(-int64(l.cost))
		l.queue.room.Release(int64(l.weight))
	}
	l.queue.budget.Release(l.cost)
	*l = lease{}
}
