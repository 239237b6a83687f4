package throttle

import (
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"ferry/internal/clock"
)

type dampedLog struct {
	*slog.Logger
	damper *Damper
	clock  *clock.Fake
	level  slog.LevelVar
	text   strings.Builder
}

func newDampedLog() *dampedLog {
	l := &dampedLog{clock: clock.NewFake(time.Unix(0, 0))}
	l.damper = NewDamper(slog.NewTextHandler(&l.text, &slog.HandlerOptions{Level: &l.level}), l.clock)
	l.Logger = slog.New(l.damper)
	return l
}

func TestAWeeksFaultTakesAboutTwentyLines(t *testing.T) {
	l := newDampedLog()
	for i := range 7 * 24 * 60 {
		l.With("source", "plant").Warn("cannot connect", "error", fmt.Errorf("dial from port %d: refused", i), "total", i)
		l.clock.Advance(time.Minute)
	}
	text := l.text.String()
	if lines := strings.Count(text, "\n"); lines != 22 || !strings.HasSuffix(text, "repeated=1439\n") {
		t.Errorf("%d lines:\n%s", lines, text)
	}
}

func TestWhatIsNewsPassesAtOnce(t *testing.T) {
	fault := func(l *dampedLog) { l.Warn("down", "error", "refused") }
	for name, news := range map[string]func(*dampedLog){
		"message":       func(l *dampedLog) { l.Warn("full", "error", "refused") },
		"cause":         func(l *dampedLog) { l.Warn("down", "error", "no such host") },
		"subject":       func(l *dampedLog) { l.Warn("down", "error", "refused", "node", 2) },
		"logger":        func(l *dampedLog) { l.With("source", "other").Warn("down", "error", "refused") },
		"after a lull":  func(l *dampedLog) { l.clock.Advance(forgetAfter + 1); fault(l) },
		"after Forget":  func(l *dampedLog) { l.damper.Forget(); fault(l) },
		"when debugged": func(l *dampedLog) { l.level.Set(slog.LevelDebug); fault(l) },
	} {
		l := newDampedLog()
		for range 10 * 60 {
			fault(l)
			l.clock.Advance(time.Minute)
		}
		l.text.Reset()
		fault(l)
		if news(l); strings.Count(l.text.String(), "\n") != 1 {
			t.Errorf("%s: logged %q", name, l.text.String())
		}
	}
}

func TestEndlessKindsStayBoundedAndHideNoOtherMessage(t *testing.T) {
	l := newDampedLog()
	for i := range 1000 {
		l.Warn("denied", "user", i)
	}
	l.Warn("full")
	if text := l.text.String(); strings.Count(text, "denied") != maxKinds+freeLines || !strings.Contains(text, "full") {
		t.Errorf("logged:\n%s", text)
	}
	for i := range 1000 {
		l.Warn(fmt.Sprint("damage at ", i))
	}
	if len(l.damper.messages) > maxMessages+1 {
		t.Errorf("%d messages are remembered", len(l.damper.messages))
	}
}
