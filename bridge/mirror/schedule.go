package mirror

import (
	"cmp"
	"context"
	"slices"
	"time"

	"ferry/storage/batch"
)

const (
	maxSteps = 16 // at once, for priority topics and again for the others
	// A backlog is spread over about this many flights, so that some use the link while others wait for replies.
	busyFlights  = 4
	minAllowance = 512
	// lingerRecords are worth sending at once.
	lingerRecords = 1000
	// routeLife is how often a busy mirror looks for new partitions upstream.
	routeLife = time.Minute
)

// candidate is a flight that could take a step, or begin.
type candidate struct {
	feed    *feed
	class   int32
	slot    *slot
	layout  layout
	spans   []span
	backlog int64
}

// traffic is the steps of one kind, priority or not, that are running or could.
type traffic struct {
	outbox       *outbox
	steps, bytes int // running

	candidates     []candidate
	total, largest int64 // backlogs, of running classes too
}

// round is one look at what there is to do.
type round struct {
	*mirror
	ctx  context.Context
	now  time.Time
	next time.Time // when to look again if nothing happens; zero: never
}

func (m *mirror) run(ctx context.Context) {
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		topicsChanged := false
		select {
		case <-m.wake:
		case <-timer.C:
		case <-m.topics:
			topicsChanged = true
		case <-ctx.Done():
			return
		}
		if next := m.schedule(ctx, topicsChanged); next.IsZero() {
			timer.Stop()
		} else {
			timer.Reset(time.Until(next))
		}
	}
}

func (m *mirror) schedule(ctx context.Context, topicsChanged bool) (next time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if topicsChanged || m.stale {
		m.stale = false
		m.refreshFeeds()
	}
	r := round{mirror: m, ctx: ctx, now: time.Now()}
	if m.closing || r.waits(m.link.until) {
		return r.next
	}
	if m.urgent.steps+m.normal.steps == 0 && m.link.cause == nil && m.pool.Open() == 0 {
		m.window.restart()
	}
	for _, t := range []*traffic{&m.urgent, &m.normal} {
		t.candidates, t.total, t.largest = t.candidates[:0], 0, 0
	}
	m.paused = false
	for _, f := range m.feeds {
		r.survey(f)
	}
	r.launch(&m.urgent)
	r.launch(&m.normal)
	return r.next
}

// waits reports whether a time is still to come, and if so arranges a round for it.
func (r *round) waits(until time.Time) bool {
	if !until.After(r.now) {
		return false
	}
	if r.next.IsZero() || until.Before(r.next) {
		r.next = until
	}
	return true
}

func (m *mirror) trafficOf(f *feed) *traffic {
	if f.priority {
		return &m.urgent
	}
	return &m.normal
}

// survey finds a feed's candidates.
func (r *round) survey(f *feed) {
	if f.ended() {
		return
	}
	spans, local := r.owed(f)
	parked := false
	for _, s := range f.slots {
		parked = parked || (s.flight != nil && !s.running)
	}
	if (len(spans) == 0 && !parked) || !r.affords(f) || !r.routed(f) {
		return
	}
	l := f.layoutFor(local)
	byClass := map[int32][]span{}
	for class, s := range f.slots {
		if s.flight != nil {
			byClass[class] = nil
		}
	}
	if f.sender.admits(l) {
		for _, s := range spans {
			byClass[s.partition%l.classes] = append(byClass[s.partition%l.classes], s)
		}
	}
	t := r.trafficOf(f)
	for class, spans := range byClass {
		c := candidate{feed: f, class: class, slot: f.slot(class), layout: l, spans: spans}
		for _, s := range spans {
			c.backlog += s.to - s.from
		}
		if len(spans) == 0 {
			c.backlog = lingerRecords // a flight of another layout, of unknown size
		}
		if r.waits(c.slot.retry.until) {
			continue
		}
		t.total, t.largest = t.total+c.backlog, max(t.largest, c.backlog)
		small := c.slot.flight == nil && !c.slot.draining && !f.priority && c.backlog < lingerRecords
		if !c.slot.running && (!small || !r.waits(c.slot.started.Add(r.config.Linger))) {
			t.candidates = append(t.candidates, c)
		}
	}
}

func (m *mirror) budgetLeft(f *feed) (int, time.Duration) {
	return m.meter.left(len(m.config.Priority) > 0 && !f.priority)
}

func (r *round) affords(f *feed) bool {
	left, renewal := r.budgetLeft(f)
	if left > 0 {
		return true
	}
	r.paused = true
	r.notices.warn("records wait on disk", errBudgetSpent, "renewed_in", renewal.Round(time.Second).String())
	r.waits(r.now.Add(renewal))
	return false
}

// routed reports whether the feed's route is known, and sees to it if not.
func (r *round) routed(f *feed) bool {
	t := f.target
	if r.waits(t.retry.until) {
		return false
	}
	known := !t.routeTime.IsZero()
	if (!known || r.now.Sub(t.routeTime) > routeLife) && !t.routing && r.routings < maxSteps {
		t.routing = true
		r.routings++
		m, ctx, started := r.mirror, r.ctx, r.now
		m.workers.Go(func() {
			found, err := m.findRoute(ctx, t.name, f.topic)
			m.endRouting(ctx, t, found, err, started)
		})
	}
	// While the link is in use, an old route serves until the new one comes.
	return known && (!t.routing || r.trafficOf(f).steps > 0)
}

// launch starts candidates, the one that has waited longest first, until the window is full.
func (r *round) launch(t *traffic) {
	slices.SortFunc(t.candidates, func(a, b candidate) int {
		return cmp.Or(a.slot.started.Compare(b.slot.started), cmp.Compare(b.backlog, a.backlog))
	})
	window, steps := r.window.size(), maxSteps
	if t == &r.normal && r.urgent.steps > 0 { // the backlog gives way, but never stops
		window, steps = window/busyFlights, 1
	}
	for _, c := range t.candidates {
		if c.slot.flight == nil && !c.feed.sender.admits(c.layout) {
			continue
		}
		share := max(float64(c.backlog)/float64(min(t.total, busyFlights*t.largest)), 1.0/(2*busyFlights))
		left, _ := r.budgetLeft(c.feed)
		left -= r.urgent.bytes + r.normal.bytes
		allowance := max(min(int(float64(window)*share), left), minAllowance)
		// Classes advance in proportion to their backlogs, so that none is left to drain alone.
		scale := max(float64(c.backlog)/float64(t.largest), 1.0/(2*busyFlights))
		o := r.newOrder(c.feed, allowance, int(float64(r.workshop.maxRecords())*scale), c.backlog)
		charge := int(float64(max(o.rawLimit, c.feed.recordBytes)) * o.ratio)
		if t.steps >= steps || (t.steps > 0 && (t.bytes+charge > window*5/4 || left <= 0)) {
			return
		}
		r.start(c, o, t, charge)
	}
}

// newOrder sizes a step for allowance wire bytes, within maxRaw bytes of memory.
func (m *mirror) newOrder(f *feed, allowance, maxRaw int, backlog int64) order {
	k := f.target.recall()
	o := order{
		route: f.target.route, allowance: allowance, ratio: f.ratio, readSize: f.readSize, codec: m.codec,
		stamp: stamp{now: m.broker.Clock().Now().UnixMilli(), level: k.stampLevel},
	}
	o.ceiling, _ = m.budgetLeft(f)
	if k.codec != unsetCodec {
		o.codec = k.codec
	} else if o.codec == batch.Zstd && !o.route.zstd {
		o.codec = batch.Gzip
	}
	likely := float64(backlog)*float64(f.recordBytes)*2 + 4096
	o.rawLimit = int(min(float64(allowance)/o.ratio, float64(maxRaw), likely))
	o.batchLimit = int(min(float64(k.maxBatch)/o.ratio, maxAssembly))
	return o
}

func (r *round) start(c candidate, o order, t *traffic, charge int) {
	if c.slot.flight == nil {
		c.slot.flight = r.newFlight(c, o.route)
	}
	c.slot.running, c.slot.started = true, r.now
	t.steps++
	t.bytes += charge
	m, ctx, started := r.mirror, c.feed.ctx, r.now
	s := &step{flight: c.slot.flight, order: o}
	m.workers.Go(func() {
		err := s.run(ctx)
		m.endStep(ctx, s, err, started, charge)
	})
}

func (m *mirror) newFlight(c candidate, r *route) *flight {
	slices.SortFunc(c.spans, func(a, b span) int { return cmp.Compare(a.to-a.from, b.to-b.from) })
	for _, s := range c.spans {
		m.hold.Pin(c.feed.lane(s.partition).partition, s.to)
	}
	return &flight{
		intent: intent{destination: r.destination(c.feed), partitions: r.partitions(), spans: c.spans},
		m:      m, feed: c.feed, target: c.feed.target, key: m.intentKey(c.feed, c.class),
		class: c.class, layout: c.layout,
	}
}
