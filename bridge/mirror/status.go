package mirror

import (
	"cmp"
	"slices"
	"sync/atomic"
	"time"

	"ferry/broker"
)

// The states of a link.
const (
	linkIdle       = "idle"
	linkConnecting = "connecting"
	linkUp         = "up"
	linkDown       = "down"
	linkPaused     = "paused"
	linkOrphaned   = "orphaned"
)

// The guarantees, strongest first.
const (
	exactlyOnce     = "exactly-once"
	whileRemembered = "exactly-once-while-remembered"
	atLeastOnce     = "at-least-once"
)

var guarantees = []string{"", exactlyOnce, whileRemembered, atLeastOnce}

// Status describes one mirror. Its counters begin when the process does.
type Status struct {
	Name    string `json:"name"`
	Link    string `json:"link"`             // idle, connecting, up, down, paused or orphaned
	Reason  string `json:"reason,omitempty"` // why it is down, paused or orphaned
	Backlog int64  `json:"backlog"`          // offsets that upstream is owed

	DownSeconds         float64 `json:"down_seconds,omitempty"`
	RetryInSeconds      float64 `json:"retry_in_seconds,omitempty"`
	LastDeliverySeconds float64 `json:"last_delivery_seconds_ago,omitempty"`

	// Guarantee is the weakest in force for any topic, and is empty until upstream has been reached.
	Guarantee       string `json:"guarantee,omitempty"`
	GuaranteeReason string `json:"guarantee_reason,omitempty"`

	Records            int64 `json:"records"`
	Batches            int64 `json:"batches"`
	BytesSent          int64 `json:"bytes_sent"`
	BytesReceived      int64 `json:"bytes_received"`
	Outages            int64 `json:"outages"`
	ReadBack           int64 `json:"read_back"` // records in doubt that were found upstream
	PossibleDuplicates int64 `json:"possible_duplicates"`
	DeadLetters        int64 `json:"dead_letters"`
	Looped             int64 `json:"looped"` // records not sent, since they had been there
	UpstreamRecreated  int64 `json:"upstream_recreated"`

	Budget *BudgetStatus `json:"daily_budget,omitempty"`
	Topics []TopicStatus `json:"topics"`
}

// BudgetStatus describes the daily budget.
type BudgetStatus struct {
	Bytes            int64   `json:"bytes"`
	Left             int64   `json:"left"`
	RenewedInSeconds float64 `json:"renewed_in_seconds"`
}

// TopicStatus describes one mirrored topic.
type TopicStatus struct {
	Name     string `json:"name"`
	Upstream string `json:"upstream,omitempty"`
	Backlog  int64  `json:"backlog"`
	Held     bool   `json:"held,omitempty"` // upstream refuses it until an operator acts
	Problem  string `json:"problem,omitempty"`
}

type counters struct {
	records, batches, confirmed, possibleDuplicates, deadLetters, looped, recreated atomic.Int64
}

// Status describes every mirror, those that have left the configuration included.
func (s *Set) Status() []Status {
	all := []Status{}
	for _, m := range s.running() {
		if !m.hold.Orphaned() {
			all = append(all, m.status())
		}
	}
	for _, hold := range s.broker.Holds() {
		if hold.Orphaned() {
			all = append(all, orphanStatus(s.broker, hold))
		}
	}
	return all
}

func orphanStatus(b *broker.Broker, hold *broker.Hold) Status {
	s := Status{
		Name: hold.Name(), Link: linkOrphaned, Topics: []TopicStatus{},
		Reason: "it has left the configuration; its records are kept until `ferry mirrors forget " + hold.Name() + "`",
	}
	for _, topic := range b.Topics() {
		if !hold.Covers(topic) {
			continue
		}
		t := TopicStatus{Name: topic.Name()}
		for _, p := range topic.Partitions() {
			if p.Leads() {
				t.Backlog += max(0, p.HighWatermark()-hold.Position(p))
			}
		}
		s.Backlog += t.Backlog
		s.Topics = append(s.Topics, t)
	}
	return s
}

func (m *mirror) status() Status {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.closing {
		m.refreshFeeds() // a topic that the scheduler has yet to see is owed too
	}
	c := m.counters
	s := Status{
		Name: m.config.Name, Outages: m.link.outages, Topics: []TopicStatus{},
		Records: c.records.Load(), Batches: c.batches.Load(), ReadBack: c.confirmed.Load(), Looped: c.looped.Load(),
		PossibleDuplicates: c.possibleDuplicates.Load(), DeadLetters: c.deadLetters.Load(), UpstreamRecreated: c.recreated.Load(),
	}
	listed := map[*broker.Topic]int{}
	for _, f := range m.feeds {
		if _, ok := listed[f.topic]; !ok {
			t := TopicStatus{Name: f.topic.Name(), Upstream: f.target.name, Held: f.target.refused}
			if f.target.problem != nil {
				t.Problem = f.target.problem.Error()
			}
			listed[f.topic], s.Topics = len(s.Topics), append(s.Topics, t)
		}
		backlog := f.backlog(m.hold)
		s.Backlog += backlog
		s.Topics[listed[f.topic]].Backlog += backlog
		s.weaken(f.target.guarantee())
	}
	slices.SortFunc(s.Topics, func(a, b TopicStatus) int { return cmp.Compare(a.Name, b.Name) })
	if m.ledger.failed.Load() && m.broker.Fault() != nil {
		s.weaken(atLeastOnce, "the disk is failing, so sends are not recorded")
	}
	m.describeLink(&s)
	m.meter.describe(&s)
	return s
}

func (s *Status) weaken(guarantee, reason string) {
	if slices.Index(guarantees, guarantee) > slices.Index(guarantees, s.Guarantee) {
		s.Guarantee, s.GuaranteeReason = guarantee, reason
	}
}

func (t *target) guarantee() (guarantee, reason string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.route == nil:
		return "", ""
	case t.noIdempotence != nil:
		return atLeastOnce, "upstream takes no idempotent writes: " + t.noIdempotence.Error()
	case !t.route.readable || t.unreadable:
		return whileRemembered, "no Read permission on " + t.name
	}
	return exactlyOnce, ""
}

func (m *mirror) describeLink(s *Status) {
	switch {
	case m.paused:
		s.Link, s.Reason = linkPaused, errBudgetSpent.Error()
	case m.link.cause != nil && s.Backlog > 0:
		s.Link, s.Reason = linkDown, m.link.cause.Error()
		s.DownSeconds, s.RetryInSeconds = seconds(time.Since(m.link.since)), seconds(max(0, time.Until(m.link.until)))
	case m.pool.Open() > 0:
		s.Link = linkUp
	case m.routings+m.urgent.steps+m.normal.steps > 0:
		s.Link = linkConnecting
	default:
		s.Link = linkIdle
	}
	if !m.lastDelivery.IsZero() {
		s.LastDeliverySeconds = max(seconds(time.Since(m.lastDelivery)), 0.001)
	}
}

func (m *meter) describe(s *Status) {
	m.mu.Lock()
	defer m.mu.Unlock()
	s.BytesSent, s.BytesReceived = m.sent, m.received
	if m.budget > 0 {
		renewal := m.turnDay()
		s.Budget = &BudgetStatus{Bytes: m.budget, Left: max(0, m.budget-m.spent), RenewedInSeconds: seconds(renewal)}
	}
}

func seconds(d time.Duration) float64 { return float64(d.Milliseconds()) / 1000 }
