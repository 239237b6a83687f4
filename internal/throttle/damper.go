package throttle

import (
	"context"
	"hash/maphash"
	"log/slog"
	"strings"
	"sync"
	"time"
	"unicode"

	"ferry/internal/clock"
)

const (
	// freeLines of a kind pass at once. The pauses then grow from firstPause to lastPause.
	freeLines  = 10
	firstPause = time.Minute
	lastPause  = 24 * time.Hour
	// A kind that has not come up for so long is news again.
	forgetAfter = time.Hour
	maxMessages = 256
	maxKinds    = 16 // of one message
)

// Damper is a log handler that passes a line which keeps coming ever more rarely, so that
// a week's fault takes about twenty. A line is of another kind if it has another message,
// logger, subject or cause. With debug lines enabled, every line passes.
type Damper struct {
	next   slog.Handler
	logger string // the attributes and groups that were added to it
	*history
}

type history struct {
	clock clock.Clock
	seed  maphash.Seed

	mu       sync.Mutex
	messages map[uint64]map[uint64]*repeats // by message, then by kind
}

type repeats struct {
	seen, opens, pause time.Duration
	passed, held       int
}

// NewDamper returns a Damper that passes lines on to next.
func NewDamper(next slog.Handler, clock clock.Clock) *Damper {
	return &Damper{next: next, history: &history{clock: clock, seed: maphash.MakeSeed(), messages: map[uint64]map[uint64]*repeats{}}}
}

// Forget makes every line news again.
func (d *Damper) Forget() {
	d.mu.Lock()
	defer d.mu.Unlock()
	clear(d.messages)
}

// Enabled implements slog.Handler.
func (d *Damper) Enabled(ctx context.Context, level slog.Level) bool {
	return d.next.Enabled(ctx, level)
}

// WithAttrs implements slog.Handler.
func (d *Damper) WithAttrs(attrs []slog.Attr) slog.Handler {
	return &Damper{d.next.WithAttrs(attrs), d.logger + slog.GroupValue(attrs...).String(), d.history}
}

// WithGroup implements slog.Handler.
func (d *Damper) WithGroup(name string) slog.Handler {
	return &Damper{d.next.WithGroup(name), d.logger + name, d.history}
}

// Handle implements slog.Handler. A line that follows held ones counts them as "repeated".
func (d *Damper) Handle(ctx context.Context, r slog.Record) error {
	if d.next.Enabled(ctx, slog.LevelDebug) {
		return d.next.Handle(ctx, r)
	}
	held, due := d.due(maphash.String(d.seed, d.logger+r.Message), maphash.String(d.seed, kindOf(r)))
	if !due {
		return nil
	}
	if held > 0 {
		r = r.Clone()
		r.AddAttrs(slog.Int("repeated", held))
	}
	return d.next.Handle(ctx, r)
}

func kindOf(r slog.Record) string {
	var kind []string
	r.Attrs(func(a slog.Attr) bool {
		switch a.Key {
		case "topic", "node", "group", "route", "user", "limit":
			kind = append(kind, a.Value.String())
		case "error", "cause", "reason": // a time, an address or an offset does not make another cause
			kind = append(kind, strings.FieldsFunc(a.Value.String(), unicode.IsDigit)...)
		}
		return true
	})
	return strings.Join(kind, "\n")
}

func (h *history) due(message, kind uint64) (held int, due bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := h.clock.Mono()
	if h.messages[message][kind] == nil {
		h.expire(now)
	}
	message = placeIn(h.messages, message, maxMessages)
	if h.messages[message] == nil {
		h.messages[message] = map[uint64]*repeats{}
	}
	kinds := h.messages[message]
	kind = placeIn(kinds, kind, maxKinds)
	if kinds[kind] == nil || now-kinds[kind].seen > forgetAfter {
		kinds[kind] = new(repeats)
	}
	return kinds[kind].note(now)
}

func (h *history) expire(now time.Duration) {
	for message, kinds := range h.messages {
		for kind, r := range kinds {
			if now-r.seen > forgetAfter {
				delete(kinds, kind)
			}
		}
		if len(kinds) == 0 {
			delete(h.messages, message)
		}
	}
}

// placeIn gives the keys for which a table has no room one place to share.
func placeIn[T any](table map[uint64]T, key uint64, most int) uint64 {
	if _, known := table[key]; !known && len(table) >= most {
		return 0
	}
	return key
}

func (r *repeats) note(now time.Duration) (held int, due bool) {
	if r.seen = now; now < r.opens {
		r.held++
		return 0, false
	}
	if r.passed++; r.passed >= freeLines {
		r.pause = min(max(4*r.pause, firstPause), lastPause)
		r.opens = now + r.pause
	}
	held, r.held = r.held, 0
	return held, true
}
