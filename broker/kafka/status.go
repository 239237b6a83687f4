package kafka

import (
	"sync"
	"sync/atomic"
	"time"

	"ferry/broker/group"
)

// Status is the listener's section of the gateway's status. Counts are since the start.
type Status struct {
	Listeners      []string `json:"listeners"`
	Connections    int      `json:"connections"`
	MaxConnections int      `json:"max_connections"`
	// RefusedConnections were turned away on arrival. DroppedConnections were
	// closed for a bad request or for being too slow, or after one of Panics.
	RefusedConnections int64 `json:"refused_connections"`
	DroppedConnections int64 `json:"dropped_connections"`
	Panics             int64 `json:"panics"`

	Requests        int64 `json:"requests"`
	QueuedRequests  int64 `json:"queued_requests"`
	QueueBytes      int64 `json:"queue_bytes"`
	MaxQueueBytes   int64 `json:"max_queue_bytes"`
	WaitingFetches  int64 `json:"waiting_fetches"`
	ProducedRecords int64 `json:"produced_records"`
	ProducedBytes   int64 `json:"produced_bytes"`
	RefusedBatches  int64 `json:"refused_batches"`
	FetchedBytes    int64 `json:"fetched_bytes"`

	Groups group.Status `json:"groups"`
}

type counters struct {
	refused, dropped, panics                         atomic.Int64
	requests, waitingFetches, fetchedBytes, foreseen atomic.Int64
	producedRecords, producedBytes, refusedBatches   atomic.Int64
}

// Status reports the listener's present state.
func (s *Server) Status() Status {
	status := Status{
		Listeners:          []string{},
		MaxConnections:     s.opts.MaxConnections,
		RefusedConnections: s.counters.refused.Load(),
		DroppedConnections: s.counters.dropped.Load(),
		Panics:             s.counters.panics.Load(),
		Requests:           s.counters.requests.Load(),
		QueuedRequests:     s.queue.waiting.Load(),
		QueueBytes:         s.queue.used.Load(),
		MaxQueueBytes:      int64(s.queue.size),
		WaitingFetches:     s.counters.waitingFetches.Load(),
		ProducedRecords:    s.counters.producedRecords.Load(),
		ProducedBytes:      s.counters.producedBytes.Load(),
		RefusedBatches:     s.counters.refusedBatches.Load(),
		FetchedBytes:       s.counters.fetchedBytes.Load(),
		Groups:             s.groups.Status(),
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	status.Connections = len(s.conns)
	for _, l := range s.listeners {
		status.Listeners = append(status.Listeners, l.Addr().String())
	}
	return status
}

// Groups returns the coordinator's office, for those who show its groups.
func (s *Server) Groups() *group.Office { return s.groups }

const warningInterval = 10 * time.Second

// warnings remembers when each message was last logged.
type warnings struct {
	mu   sync.Mutex
	last map[string]time.Time
}

// warn logs a constant message at most once in warningInterval.
func (s *Server) warn(message string, args ...any) {
	w := &s.warnings
	w.mu.Lock()
	defer w.mu.Unlock()
	if time.Since(w.last[message]) < warningInterval {
		return
	}
	if w.last == nil {
		w.last = make(map[string]time.Time)
	}
	w.last[message] = time.Now()
	s.log.Warn(message, args...)
}
