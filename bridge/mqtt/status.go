package mqtt

import (
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"ferry/internal/clock"
)

// Status is the listener's section of the status report. Counts of events start at zero with each run.
type Status struct {
	Connections int `json:"connections"`
	// HeldConnections are waiting for storage to take their next message.
	HeldConnections    int64 `json:"held_connections"`
	PersistentSessions int64 `json:"persistent_sessions"`
	Subscriptions      int64 `json:"subscriptions"`
	RetainedMessages   int64 `json:"retained_messages"`
	RetainedBytes      int64 `json:"retained_bytes"`
	QueueDiskBytes     int64 `json:"queue_disk_bytes"`
	QueueMemoryBytes   int64 `json:"queue_memory_bytes"`

	Received  int64 `json:"received"`
	Delivered int64 `json:"delivered"`
	Wills     int64 `json:"wills"`
	// Refused messages can never be stored, and their publishers were told.
	Refused int64 `json:"refused"`
	// NotStored are QoS 0 messages and wills that storage did not take.
	NotStored   int64 `json:"not_stored"`
	NotRetained int64 `json:"not_retained"`
	// NotDelivered are copies that a subscriber missed by being slow or away for too long.
	NotDelivered       int64 `json:"not_delivered"`
	Expired            int64 `json:"expired"`
	EvictedSessions    int64 `json:"evicted_sessions"`
	RefusedConnections int64 `json:"refused_connections"`
	// DroppedConnections were ended for a protocol error, a denial, a limit or a timeout.
	DroppedConnections int64 `json:"dropped_connections"`
}

type counters struct {
	held, sessions                                atomic.Int64
	received, delivered, wills                    atomic.Int64
	refused, notStored, notRetained, notDelivered atomic.Int64
	expired, evicted                              atomic.Int64
	refusedConnections, droppedConnections        atomic.Int64
}

// Status reports the listener's state. It does not wait for the disk.
func (s *Server) Status() Status {
	c := &s.counters
	return Status{
		Connections: int(s.admission.count.Load()), HeldConnections: c.held.Load(), PersistentSessions: c.sessions.Load(),
		Subscriptions:    s.subscriptions.count.Load(),
		RetainedMessages: s.retained.count.Load(), RetainedBytes: s.retained.bytes.used.Load(),
		QueueDiskBytes: s.queueLog.Bytes(), QueueMemoryBytes: s.queued.used.Load(),
		Received: c.received.Load(), Delivered: c.delivered.Load(), Wills: c.wills.Load(),
		Refused: c.refused.Load(), NotStored: c.notStored.Load(), NotRetained: c.notRetained.Load(),
		NotDelivered: c.notDelivered.Load(), Expired: c.expired.Load(), EvictedSessions: c.evicted.Load(),
		RefusedConnections: c.refusedConnections.Load(), DroppedConnections: c.droppedConnections.Load(),
	}
}

const (
	logInterval  = 30 * time.Second
	maxLoggedLen = 200
)

// quietLog writes each message at most once in a logInterval. Messages must be constants.
type quietLog struct {
	*slog.Logger
	clock clock.Clock

	mu    sync.Mutex
	quiet map[string]silence
}

type silence struct {
	until   time.Duration
	skipped int
}

func newQuietLog(log *slog.Logger, clock clock.Clock) *quietLog {
	return &quietLog{Logger: log, clock: clock, quiet: make(map[string]silence)}
}

func (l *quietLog) warn(message string, args ...any) {
	now := l.clock.Mono()
	l.mu.Lock()
	last, seen := l.quiet[message]
	if seen && now < last.until {
		l.quiet[message] = silence{last.until, last.skipped + 1}
		l.mu.Unlock()
		return
	}
	l.quiet[message] = silence{until: now + logInterval}
	l.mu.Unlock()
	if last.skipped > 0 {
		args = append(args, "similar", last.skipped)
	}
	l.Warn(message, args...)
}

// excerpt bounds a client's text for the log.
func excerpt(text []byte) string { return string(text[:min(len(text), maxLoggedLen)]) }
