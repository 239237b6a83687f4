package mirror

import (
	"cmp"
	"context"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"ferry/broker"
)

// feed is one local topic or, in a cluster, one partition for as long as this node leads it.
// The mirror's mutex guards all but its first group of fields.
type feed struct {
	topic    *broker.Topic
	target   *target
	sender   *sender
	ledger   *ledger
	ctx      context.Context // of its steps
	lease    *broker.Lease   // nil on a single node
	release  func()          // ends ctx, where there is a lease
	priority bool
	letters  bool // it is the dead-letter topic, being resent

	lanes     []*lane
	slots     map[int32]*slot // by class
	entangled layout          // the layout under which a record was found outside its class

	// What the last flights were like.
	ratio       float64 // wire bytes for each uncompressed one
	recordBytes int
	readSize    int
}

// lane is one local partition.
type lane struct {
	partition *broker.Partition
	position  int64 // may be ahead of the hold's, which follows lazily
	unwatch   func()
}

// slot is the place of one flight.
type slot struct {
	flight   *flight
	running  bool
	started  time.Time
	draining bool
	retry    backoff
}

// layout divides a feed into classes that can fly side by side.
//
// A key with hash h is in local partition h mod L and goes to upstream partition h mod U. Both
// equal h modulo gcd(L, U), so partitions in different classes of that modulus never meet.
type layout struct {
	feed            *feed
	local, upstream int32
	classes         int32
}

func (m *mirror) newFeed(topic *broker.Topic, t *target) *feed {
	return &feed{topic: topic, target: t, sender: t.sender, ledger: m.ledger, ctx: m.ctx, slots: map[int32]*slot{}, ratio: 1, recordBytes: 512}
}

// ended reports whether the feed is to take no more steps.
func (f *feed) ended() bool {
	return f.topic.Deleted() || (f.lease != nil && (!f.lease.Valid() || f.ctx.Err() != nil))
}

func (f *feed) lane(partition int32) *lane {
	return f.lanes[partition-f.lanes[0].partition.Index()]
}

func (f *feed) slot(class int32) *slot {
	if f.slots[class] == nil {
		f.slots[class] = new(slot)
	}
	return f.slots[class]
}

// owed returns the spans that may be sent now, and how many partitions the topic had when they
// were written. Records from before a partition increase go before any from after it.
func (f *feed) owed(hold *broker.Hold) (spans []span, partitions int32) {
	for i, l := range f.lanes {
		l.position = max(l.position, hold.Position(l.partition))
		if end := l.partition.HighWatermark(); end > l.position {
			spans = append(spans, span{int32(i), l.position, end})
		}
	}
	if len(spans) == 0 {
		return nil, int32(len(f.lanes))
	}
	for _, e := range f.topic.Expansions() { // read last, so that it covers every record seen above
		unfinished := false
		for i, end := range e.Ends {
			unfinished = unfinished || (i < len(f.lanes) && f.lanes[i].position < min(end, f.lanes[i].partition.LogEnd()))
		}
		if !unfinished {
			continue
		}
		spans = slices.DeleteFunc(spans, func(s span) bool { return int(s.partition) >= len(e.Ends) || s.from >= e.Ends[s.partition] })
		for i, s := range spans {
			spans[i].to = min(s.to, e.Ends[s.partition])
		}
		return spans, e.Partitions
	}
	return spans, int32(len(f.lanes))
}

func (f *feed) backlog(hold *broker.Hold) (records int64) {
	for _, l := range f.lanes {
		records += max(0, l.partition.HighWatermark()-max(l.position, hold.Position(l.partition)))
	}
	return records
}

func (f *feed) layoutFor(local int32) layout {
	l := layout{feed: f, local: local, upstream: f.target.route.partitions()}
	l.classes = l.local
	for rest := l.upstream; rest != 0; {
		l.classes, rest = rest, l.classes%rest
	}
	if l == f.entangled || len(f.sender.feeds) > 1 {
		l.classes = 1
	}
	return l
}

// admits reports whether every flight of the sender is of this layout.
func (s *sender) admits(l layout) bool {
	for _, f := range s.feeds {
		for _, slot := range f.slots {
			if slot.flight != nil && slot.flight.layout != l {
				return false
			}
		}
	}
	return true
}

func (f *feed) learn(s *step) {
	f.readSize = max(s.readSize*7/8, minRead)
	if s.sample.records > 0 {
		f.recordBytes = s.sample.raw / s.sample.records
		f.ratio = min(1, (f.ratio+3*float64(s.sample.wire)/float64(s.sample.raw))/4)
	}
}

// refreshFeeds follows the topics that have come, gone or grown, and the partitions that this node leads.
func (m *mirror) refreshFeeds() {
	m.feeds = slices.DeleteFunc(m.feeds, func(f *feed) bool {
		if !f.ended() {
			return false
		}
		if f.lease != nil {
			f.release()
		}
		for _, s := range f.slots {
			if s.running {
				m.stale = true // look again when its step has ended
				return false
			}
		}
		m.dropFeed(f)
		return true
	})
	if m.broker.Clustered() {
		m.takeOverPartitions()
		return
	}
	for _, topic := range m.broker.Topics() {
		if !m.hold.Covers(topic) {
			continue
		}
		i := slices.IndexFunc(m.feeds, func(f *feed) bool { return f.topic.Name() == topic.Name() })
		if i < 0 {
			i = len(m.feeds)
			m.feeds = append(m.feeds, m.addFeed(topic, nil))
		}
		m.watch(m.feeds[i])
	}
}

func (m *mirror) addFeed(topic *broker.Topic, lease *broker.Lease) *feed {
	name := m.upstreamName(topic.Name())
	t := m.targets[name]
	if t == nil {
		t = newTarget(name)
		m.targets[name] = t
	}
	f := m.newFeed(topic, t)
	if f.lease = lease; lease != nil {
		f.sender = newSender(t)
	}
	f.priority = slices.ContainsFunc(m.config.Priority, func(glob string) bool {
		matched, _ := path.Match(glob, topic.Name())
		return matched
	})
	t.feeds, f.sender.feeds = append(t.feeds, f), append(f.sender.feeds, f)
	return f
}

func (m *mirror) watch(f *feed) {
	for _, p := range f.topic.Partitions()[len(f.lanes):] {
		f.lanes = append(f.lanes, &lane{partition: p, unwatch: p.Notify(m.wake)})
	}
}

func (m *mirror) dropFeed(f *feed) {
	for _, l := range f.lanes {
		l.unwatch()
		m.hold.Pin(l.partition, 0)
	}
	if f.lease != nil {
		f.ledger.seal()
	}
	for _, s := range f.slots {
		if s.flight != nil && f.lease == nil {
			m.ledger.stage(s.flight.key, nil)
		}
	}
	t, isThis := f.target, func(other *feed) bool { return other == f }
	t.feeds, f.sender.feeds = slices.DeleteFunc(t.feeds, isThis), slices.DeleteFunc(f.sender.feeds, isThis)
	if !slices.ContainsFunc(t.feeds, func(other *feed) bool { return other.topic == f.topic }) {
		m.hold.SetRefused(f.topic, false)
	}
	if len(t.feeds) == 0 {
		delete(m.targets, t.name)
		if f.topic.Deleted() {
			m.ledger.stage(m.routeKey(t.name), nil)
		}
	}
}

// upstreamName applies rename. Gap reports keep a topic of their own even where all else shares one.
func (m *mirror) upstreamName(topic string) string {
	if topic == broker.TopicGaps && !strings.Contains(m.config.Rename, "{topic}") {
		return topic
	}
	node := strings.Map(func(r rune) rune {
		if r < 128 && broker.CheckTopicName("a"+string(r)) == nil {
			return r
		}
		return '_'
	}, m.broker.SiteName())
	return strings.NewReplacer("{topic}", topic, "{node}", node).Replace(m.config.Rename)
}

func (m *mirror) intentKey(f *feed, class int32) string {
	if f.lease != nil {
		return sharedIntentKey(m.config.Name, f.lanes[0].partition)
	}
	return m.prefix + intentKeys + f.topic.Name() + "/" + strconv.Itoa(int(class))
}

// recoverFlights takes up the flights of earlier runs. An intent that does not fit the log is
// dropped: its records are still owed, and go again.
func (m *mirror) recoverFlights() error {
	if m.broker.Clustered() {
		return nil // each partition's is taken up with its lease
	}
	prefix := m.prefix + intentKeys
	return m.broker.State().Scan(prefix, func(key string, value []byte) error {
		topic, number, _ := strings.Cut(strings.TrimPrefix(key, prefix), "/")
		class, badClass := strconv.ParseInt(number, 10, 32)
		i := slices.IndexFunc(m.feeds, func(f *feed) bool { return f.topic.Name() == topic })
		if i < 0 {
			if m.broker.Topic(topic) == nil { // otherwise it may be listed again
				m.ledger.stage(key, nil)
			}
			return nil
		}
		f := m.feeds[i]
		resumed, err := m.resume(f, key, value)
		if err = cmp.Or(err, badClass); err != nil {
			m.noteLostIntent(topic, err)
			m.ledger.stage(key, nil)
			return nil
		}
		resumed.class = int32(class)
		f.slot(resumed.class).flight = resumed
		return nil
	})
}

func (m *mirror) noteLostIntent(topic string, why error) {
	m.notices.warn("an unfinished send cannot be resumed, so its records may arrive twice", why, "topic", topic)
}

func (m *mirror) resume(f *feed, key string, value []byte) (*flight, error) {
	in, err := decodeIntent(value)
	if err != nil {
		return nil, err
	}
	resumed := &flight{intent: in, m: m, feed: f, target: f.target, key: key, planned: true, recorded: true, staged: slices.Clone(value)}
	for i, s := range in.spans {
		p := f.topic.Partition(s.partition)
		if p == nil || s.to > p.HighWatermark() || (!f.letters && resumed.reached(i) > m.hold.Position(p)) {
			return nil, errBadIntent
		}
	}
	for _, p := range in.parts {
		if p.attempt != nil {
			p.attempt.unsure = true
		}
	}
	return resumed, nil
}
