package mirror

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"time"

	"ferry/bridge/mirror/internal/wire"
	"ferry/broker"
)

// quietFailures are not logged: a new topic or a change of leader causes as many.
const quietFailures = 3

var errBudgetSpent = errors.New("the daily_budget is spent")

// endStep does the scheduler's bookkeeping for a step that has ended.
func (m *mirror) endStep(ctx context.Context, s *step, err error, started time.Time, charge int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	defer signal(m.wake)
	f, t, slot := s.feed, s.target, s.feed.slot(s.class)
	traffic := m.trafficOf(f)
	traffic.steps--
	traffic.bytes -= charge
	slot.running, slot.draining = false, s.more
	f.learn(s)

	if errors.Is(err, errEntangled) {
		f.entangled, slot.draining, err = s.layout, true, nil
	}
	if s.void || (!s.recorded && !s.finished()) { // nothing was sent, so the next step may choose afresh
		s.cancel()
		s.void, slot.draining = true, true
	}
	m.advance(s)
	if s.finished() {
		slot.flight = nil
	}
	if f.sender.takeRewound() {
		t.routeTime = time.Time{}
	}
	if s.delivered {
		m.pool.Delivered()
		m.lastDelivery = time.Now()
		slot.retry = backoff{}
		m.linkWorks(started)
		m.topicWorks(t)
	}
	if errors.Is(err, broker.ErrNotLeader) && f.lease != nil { // no fault of upstream's
		slot.retry.fail(time.Now(), m.config.MaxBackoff)
	} else if err != nil && ctx.Err() == nil && !f.topic.Deleted() {
		m.failed(t, &slot.retry, err, started, s.lost)
	}
}

// advance moves the positions up to what the flight has achieved, and pins only what it still needs.
func (m *mirror) advance(s *step) {
	if s.feed.topic.Deleted() {
		s.void = true
		s.feed.ledger.stage(s.key, nil)
		return
	}
	for i, span := range s.spans {
		l := s.feed.lane(span.partition)
		l.position = max(l.position, s.reached(i))
		m.hold.Pin(l.partition, span.to)
	}
	if s.recorded || !s.void {
		s.stage()
	}
}

func (m *mirror) endRouting(ctx context.Context, t *target, r *route, err error, started time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	defer signal(m.wake)
	t.routing = false
	m.routings--
	if err == nil && t.route != nil && t.route.id == r.id && r.lags(t.route.partitions()) {
		err = errLagging
	}
	if err != nil {
		if ctx.Err() == nil {
			m.failed(t, &t.retry, err, started, false)
		}
		return
	}
	if t.route == nil || t.route.id != r.id {
		m.noteRoute(t, r)
	}
	t.route, t.routeTime = r, time.Now()
	for _, f := range t.feeds {
		f.sender.retire(noProducer) // upstream may give an id by now
	}
}

// noteRoute compares a route with the last one, of this run or an earlier one.
func (m *mirror) noteRoute(t *target, r *route) {
	value := routeValue(r)
	previous, _ := m.broker.State().Get(m.routeKey(t.name))
	if t.route != nil {
		previous = routeValue(t.route)
	}
	if bytes.Equal(previous, value) {
		return
	}
	m.ledger.stage(m.routeKey(t.name), value)
	if len(previous) != len(value) {
		return
	}
	cause := errors.New("the topic was re-created")
	if !bytes.Equal(previous[:9], value[:9]) {
		cause = errors.New("the cluster is another one")
	}
	m.counters.recreated.Add(1)
	m.notices.warn("upstream has changed; records delivered before are not sent again", cause, "topic", t.name)
}

func routeValue(r *route) []byte {
	const version = 1
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64([]byte{version}, fingerprint(r.cluster)), r.id)
}

// failed backs off the link, the topic or only the flight, whichever the error is about.
func (m *mirror) failed(t *target, retry *backoff, err error, started time.Time, underLoad bool) {
	now := time.Now()
	t.routeTime = time.Time{}
	if _, cut := errors.AsType[*wire.LinkError](err); cut {
		if m.pool.Open() == 0 {
			m.linkFailed(err, started, underLoad)
			return
		}
		if underLoad {
			m.window.collapse()
		}
	} else {
		m.linkWorks(started)
	}
	if _, held := errors.AsType[refusal](err); held {
		retry = &t.retry
		m.setRefused(t, true)
	}
	if !retry.until.After(now) {
		retry.fail(now, m.config.MaxBackoff)
	}
	if t.problem = err; retry.failures > quietFailures {
		t.reported = m.notices.warn("a topic's records wait on disk", err, "topic", t.name) || t.reported
	}
}

func (m *mirror) linkFailed(err error, started time.Time, underLoad bool) {
	if !m.link.fail(err, started, time.Now(), m.config.MaxBackoff) {
		return
	}
	if underLoad {
		m.window.collapse()
	}
	for _, t := range m.targets {
		t.routeTime = time.Time{}
	}
	m.linkReported = m.notices.warn("upstream cannot be reached; records wait on disk", err) || m.linkReported
}

func (m *mirror) linkWorks(started time.Time) {
	if outage, ended := m.link.work(started, time.Now()); ended && m.linkReported {
		m.linkReported = false
		m.log.Info("upstream is reachable again", "after", outage.Round(time.Millisecond).String())
	}
}

func (m *mirror) topicWorks(t *target) {
	for _, f := range t.feeds {
		for _, s := range f.slots {
			if s.retry.until.After(time.Now()) {
				return // another of its partitions is still in trouble
			}
		}
	}
	if t.reported {
		m.log.Info("a topic's records flow again", "topic", t.name)
	}
	t.retry, t.problem, t.reported = backoff{}, nil, false
	m.setRefused(t, false)
}

func (m *mirror) setRefused(t *target, refused bool) {
	if refused || t.refused {
		for _, f := range t.feeds {
			m.hold.SetRefused(f.topic, refused)
		}
	}
	t.refused = refused
}

// noteDisk reports whether intents are reaching the disk.
func (m *mirror) noteDisk(err error) {
	if err != nil {
		m.notices.warn("sends cannot be recorded on disk, so delivery is at least once: a restart now would repeat records", err)
	}
}

func (m *mirror) notePossibleDuplicates(topic string, records int32, why string) {
	m.counters.possibleDuplicates.Add(int64(records))
	m.notices.warn("records are sent again and may arrive twice, with the same ferry-guid", errors.New(why), "topic", topic, "records", records)
}
