package downlink

import (
	"testing"
	"time"

	"ferry/bridge/outlet"
	"ferry/internal/clock"
)

// steps drives a table by hand, for orders of events that a running gateway meets only by chance.
type steps struct {
	*table
	rules rules
	time  time.Duration
}

func newSteps(mirror string, e extent) *steps {
	s := &steps{rules: rules{Downlink: testConfig(), maxPayload: 100}}
	s.rules.Mirror = mirror
	s.table = newTable(&s.rules, 2<<20, 0, false)
	s.resume(s.now())
	s.begin([]extent{e})
	return s
}

func (s *steps) now() clock.Bounds {
	return clock.Bounds{Mono: s.time, Known: true, Earliest: simEpoch.Add(s.time), Latest: simEpoch.Add(s.time)}
}

func (s *steps) read(offset int64, stamped time.Duration) {
	record := order(simEpoch.Add(stamped), "set/a", "x")
	record.Offset = offset
	a, _ := s.rules.read(0, &record)
	s.take(a, s.now())
}

// offer returns how many commands go to these subscribers.
func (s *steps) offer(subscribers ...outlet.Subscriber) int {
	view := outlet.View{Subscribers: [][]outlet.Subscriber{subscribers}}
	return len(s.plan(s.review(s.now()), []outlet.View{view}, s.now())[0])
}

var onlinePump = outlet.Subscriber{ID: "pump", Connection: 1}

func TestAFastClockDoesNotMakeAnOldCommandNewToANewCard(t *testing.T) {
	t.Parallel()
	s := newSteps("central", extent{log: 1, end: 2})
	s.time = 20 * time.Second
	s.read(0, 10*time.Second)
	sent := s.offer(onlinePump)
	s.read(1, 50*time.Second)
	s.parts[0].behind = false
	if sent += s.offer(onlinePump); sent != 0 || s.decided[0].Outcome != Unknown {
		t.Errorf("%d were sent, and the first is %+v", sent, s.decided[0].entry)
	}
}

func TestABacklogThatFillsTheTableIsOfferedWhole(t *testing.T) {
	t.Parallel()
	s := newSteps("central", extent{log: 1, end: maxCommands + 1, unused: true})
	for offset := range int64(maxCommands + 1) {
		s.read(offset, 0)
		s.time += 2 * maxStandstill / maxCommands
	}
	if sent := s.offer(onlinePump); sent != maxCommands {
		t.Errorf("%d were sent", sent)
	}
}

func TestAnImageFromBeforeAnOutcomeIsOld(t *testing.T) {
	t.Parallel()
	s := newSteps("", extent{log: 1, unused: true})
	s.read(0, 0)
	image := &table{serial: s.serial}
	s.offer()
	image.compareMark(s.serial)
	if s.decided[0].Outcome != NoSubscriber || !image.forgetful {
		t.Errorf("the image is trusted after %+v", s.decided[0].entry)
	}
}

func TestTheFirstCommandOfANewLocalTopicIsDelivered(t *testing.T) {
	t.Parallel()
	s := newSteps("", extent{log: 1, end: 1, endAtStart: 1, unused: true})
	s.read(0, 0)
	if sent := s.offer(onlinePump); sent != 1 {
		t.Errorf("%d were sent", sent)
	}
}
