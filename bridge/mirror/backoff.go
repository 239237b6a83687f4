package mirror

import (
	"log/slog"
	"math/rand/v2"
	"sync"
	"time"
)

const firstBackoff = 100 * time.Millisecond

// backoff spaces retries out.
type backoff struct {
	failures int
	until    time.Time
}

// fail starts a wait that doubles up to longest, less up to half at random so that the gateways
// of a fleet do not all come back at once.
func (b *backoff) fail(now time.Time, longest time.Duration) {
	wait := min(firstBackoff<<min(b.failures, 20), longest)
	b.failures++
	b.until = now.Add(wait - rand.N(wait/2))
}

// link is the state of the way to upstream as a whole.
type link struct {
	backoff
	cause    error     // nil while it works
	since    time.Time // when it last went down or came up
	failedAt time.Time
	outages  int64
}

// fail notes the failure of work that began at started, and reports whether it is news: one broken
// connection fails everything that was using it.
func (l *link) fail(cause error, started, now time.Time, longest time.Duration) bool {
	if started.Before(l.failedAt) {
		return false
	}
	if l.cause == nil {
		if now.Sub(l.since) >= longest { // a link that works only for moments keeps its backoff
			l.failures = 0
		}
		l.since = now
		l.outages++
	}
	l.cause, l.failedAt = cause, now
	l.backoff.fail(now, longest)
	return true
}

// work notes that upstream answered work that began at started, and returns the outage that this ends.
func (l *link) work(started, now time.Time) (outage time.Duration, ended bool) {
	if l.cause == nil || started.Before(l.failedAt) {
		return 0, false
	}
	outage, l.cause, l.since = now.Sub(l.since), nil, now
	return outage, true
}

const (
	firstReminder = time.Minute
	lastReminder  = 24 * time.Hour
	// A notice that has not come up for so long is news again.
	noticeMemory = 6 * time.Hour
	maxNotices   = 64
)

// notices logs each message and cause at once, and then ever more rarely: a week's outage takes about a dozen lines.
type notices struct {
	log *slog.Logger

	mu   sync.Mutex
	seen map[string]*notice
}

type notice struct {
	raised, logged time.Time
	interval       time.Duration
	repeats        int
}

func (n *notices) warn(message string, cause error, args ...any) bool {
	return n.raise(time.Now(), message, cause, args...)
}

// raise reports whether it logged.
func (n *notices) raise(now time.Time, message string, cause error, args ...any) bool {
	key := message + cause.Error()
	if len(args) >= 2 && args[0] == "topic" {
		key += args[1].(string)
	}
	repeats, due := n.due(key, now)
	if !due {
		return false
	}
	args = append(args, "cause", cause.Error())
	if repeats > 0 {
		args = append(args, "repeats", repeats)
	}
	n.log.Warn(message, args...)
	return true
}

func (n *notices) due(key string, now time.Time) (repeats int, due bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for k, old := range n.seen {
		if now.Sub(old.raised) > noticeMemory {
			delete(n.seen, k)
		}
	}
	if n.seen[key] == nil && len(n.seen) >= maxNotices {
		key = "" // all others share one allowance
	}
	entry := n.seen[key]
	if entry == nil {
		n.seen[key] = &notice{raised: now, logged: now, interval: firstReminder}
		return 0, true
	}
	if entry.raised = now; now.Sub(entry.logged) < entry.interval {
		entry.repeats++
		return 0, false
	}
	repeats = entry.repeats
	entry.logged, entry.interval, entry.repeats = now, min(entry.interval*8, lastReminder), 0
	return repeats, true
}
