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
	s.compareMark(serial{})
	s.resume(s.now())
	s.begin([]extent{e})
	return s
}

func (s *steps) now() clock.Bounds {
	return clock.Bounds{Mono: s.time, Known: true, Earliest: simEpoch.Add(s.time), Latest: simEpoch.Add(s.time)}
}

func (s *steps) read(offset int64, stamped time.Duration) { s.give(offset, "set/a", stamped, never) }

// give reads a command that the log did not have at the moment after, and reports whether there was room.
func (s *steps) give(offset int64, topic string, stamped, after time.Duration) bool {
	record := order(simEpoch.Add(stamped), topic, "x")
	record.Offset = offset
	a, _ := s.rules.read(0, &record)
	a.after = after
	return s.take(a, s.now())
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

// restart returns the table that a cluster's node, or a gateway after a boot, makes of this one's ledger.
func (s *steps) restart(joinedAt time.Duration, end int64) *steps {
	next := &steps{table: newTable(&s.rules, 2<<20, 0, false), rules: s.rules, time: s.time}
	ops, _ := s.changes(true)
	for _, op := range ops {
		next.load(op.Key, op.Value)
	}
	next.resume(next.now())
	next.joinedAt = joinedAt
	next.begin([]extent{{log: 1, end: end, endAtStart: end}})
	next.parts[0].behind = false
	return next
}

func TestAFailoverKeepsTheCommandsThatCameSinceTheNodeStarted(t *testing.T) {
	t.Parallel()
	s := newSteps("central", extent{log: 1})
	s.parts[0].behind = false
	stamps := []time.Duration{time.Second, 10 * time.Second}
	for offset, stamp := range stamps {
		s.time = stamp
		s.read(int64(offset), stamp)
	}
	s.offer(outlet.Subscriber{ID: "pump"})
	s.time = 20 * time.Second
	s = s.restart(5*time.Second, 2)
	for offset, stamp := range stamps {
		s.read(int64(offset), stamp)
	}
	s.review(clock.Bounds{Mono: s.time}) // this node learns the time only now
	if sent := s.offer(onlinePump); sent != 1 || len(s.decided) != 1 || s.decided[0].Offset != 0 || s.decided[0].Outcome != Unknown {
		t.Errorf("%d were sent, and %d decided", sent, len(s.decided))
	}
}

func TestACleanStopVouchesForOneRunOnly(t *testing.T) {
	t.Parallel()
	s := newSteps("central", extent{log: 1})
	s.noteStop()
	s = s.restart(never, 1)
	s.read(0, 0)
	if sent := s.offer(onlinePump); sent != 1 {
		t.Errorf("%d were sent after a clean stop", sent)
	}
	if ops, _ := s.changes(false); ops[len(ops)-1].Key != startKey || s.start.Stopped {
		t.Errorf("the ledger still says stopped after %v", ops)
	}
}

// A command that went sooner would look, to a card that is restored before its timestamp, like one sent after the start.
func TestACommandWaitsForItsTimestamp(t *testing.T) {
	t.Parallel()
	const lead = 30 * time.Second
	s := newSteps("central", extent{log: 1})
	s.parts[0].behind = false
	s.give(0, "set/a", lead, 0)
	for s.offer(onlinePump) == 0 && len(s.open) > 0 {
		s.time += time.Second
	}
	if s.time != lead-skew || len(s.decided) > 0 {
		t.Errorf("it was sent or ended after %v", s.time)
	}
}

func TestACommandThatLooksNewClearsNoOther(t *testing.T) {
	t.Parallel()
	s := newSteps("central", extent{log: 1, end: 2})
	s.parts[0].behind, s.time = false, 20*time.Second
	s.read(0, 10*time.Second) // by a fast clock
	s.offer(outlet.Subscriber{ID: "pump"})
	s.read(1, -time.Second)
	if s.offer(onlinePump); len(s.decided) != 1 || s.decided[0].Offset != 1 || s.decided[0].Outcome != Unknown {
		t.Errorf("the second is not in doubt: %d were decided", len(s.decided))
	}
}

func TestCommandsThatWaitForTheirTimestampMakeRoom(t *testing.T) {
	t.Parallel()
	s := newSteps("central", extent{log: 1})
	s.parts[0].behind = false
	for offset := range int64(maxCommands) {
		s.give(offset, "set/a", 50*time.Second, 0)
	}
	s.time = maxStandstill
	taken := s.give(maxCommands, "set/b", s.time, s.time)
	if s.review(s.now()); taken || len(s.decided) != maxCommands/8 {
		t.Errorf("%d gave way", len(s.decided))
	}
}
