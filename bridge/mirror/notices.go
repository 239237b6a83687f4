package mirror

import (
	"log/slog"
	"strings"
	"sync"
	"time"
	"unicode"
)

const (
	firstReminder = time.Minute
	lastReminder  = 24 * time.Hour
	// A subject that has not come up for so long is news again.
	noticeMemory = 6 * time.Hour
	maxSubjects  = 64
	maxCauses    = 8 // of one subject
)

// notices logs each message and cause at once, and then ever more rarely: a week's outage takes about a dozen lines.
type notices struct {
	log *slog.Logger

	mu       sync.Mutex
	subjects map[string]*subject
}

// subject is one message about one topic, or about the link.
type subject struct {
	raised time.Time
	causes map[string]*reminder
}

type reminder struct {
	logged   time.Time
	interval time.Duration
	repeats  int
}

func newNotices(log *slog.Logger) *notices {
	return &notices{log: log, subjects: map[string]*subject{}}
}

func (n *notices) warn(message string, cause error, args ...any) bool {
	return n.raise(time.Now(), message, cause, args...)
}

// raise reports whether it logged.
func (n *notices) raise(now time.Time, message string, cause error, args ...any) bool {
	about := message
	if len(args) >= 2 && args[0] == "topic" {
		about += args[1].(string)
	}
	// A time, an address or an offset does not make another cause.
	kind := strings.Join(strings.FieldsFunc(cause.Error(), unicode.IsDigit), "")
	repeats, due := n.due(about, kind, now)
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

func (n *notices) due(about, cause string, now time.Time) (repeats int, due bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for key, old := range n.subjects {
		if now.Sub(old.raised) > noticeMemory {
			delete(n.subjects, key)
		}
	}
	s := entry(n.subjects, about, maxSubjects)
	if s.raised = now; s.causes == nil {
		s.causes = map[string]*reminder{}
	}
	r := entry(s.causes, cause, maxCauses)
	if now.Sub(r.logged) < r.interval {
		r.repeats++
		return 0, false
	}
	repeats = r.repeats
	*r = reminder{logged: now, interval: min(max(r.interval*8, firstReminder), lastReminder)}
	return repeats, true
}

// entry finds or adds a key. Those beyond the most share one entry.
func entry[T any](table map[string]*T, key string, most int) *T {
	if table[key] == nil && len(table) >= most {
		key = ""
	}
	if table[key] == nil {
		table[key] = new(T)
	}
	return table[key]
}
