package route

import (
	"slices"
	"strings"
	"sync"
	"time"

	"ferry/internal/throttle"
)

const (
	sampledTopics = 20
	shownBytes    = 200
	logInterval   = 10 * time.Minute
)

// Status counts messages since the gateway started.
type Status struct {
	Routed   int64 `json:"routed"`
	Excluded int64 `json:"excluded"`
	Unrouted int64 `json:"unrouted"`
	// UnroutedTopics are the latest that no route matched, newest first.
	UnroutedTopics []UnroutedTopic `json:"unrouted_topics"`
	Routes         []Counts        `json:"routes"`
	Devices        DeviceStatus    `json:"devices"`
}

// UnroutedTopic counts a topic's messages since it last entered the sample.
type UnroutedTopic struct {
	Topic    string `json:"topic"`
	Messages int64  `json:"messages"`
}

// Counts says how many messages one route matched, and how many of those were
// stored otherwise than it asks.
type Counts struct {
	Match            string `json:"match"`
	Topic            string `json:"topic,omitempty"`
	Exclude          bool   `json:"exclude,omitempty"`
	Messages         int64  `json:"messages"`
	MissingKey       int64  `json:"missing_key"`
	MissingGUID      int64  `json:"missing_guid"`
	MissingTimestamp int64  `json:"missing_timestamp"`
	MissingPartition int64  `json:"missing_partition"`
	MissingTopic     int64  `json:"missing_topic"`
	OverTopicLimit   int64  `json:"over_topic_limit"`
}

// Status returns the counters.
func (r *Router) Status() Status {
	s := Status{Routed: r.routed.Load(), Excluded: r.excluded.Load(), Devices: r.devices.status(r.broker.Clock().Mono())}
	s.Unrouted, s.UnroutedTopics = r.unrouted.snapshot()
	for _, rule := range r.table.Load().rules {
		c := Counts{
			Match: rule.Match, Topic: rule.Topic, Exclude: rule.Exclude, Messages: rule.matched.Load(),
			MissingKey: rule.lapses[noKey].Load(), MissingGUID: rule.lapses[noGUID].Load(),
			MissingTimestamp: rule.lapses[noTimestamp].Load(), MissingPartition: rule.lapses[noPartition].Load(),
			MissingTopic: rule.lapses[noTopic].Load(), OverTopicLimit: rule.lapses[tooManyTopics].Load(),
		}
		s.Routes = append(s.Routes, c)
	}
	return s
}

func (r *Router) count(drafts []draft, others []unstored) {
	if len(drafts) > 0 {
		r.devices.hear(drafts, r.broker.Clock().Mono())
	}
	var routed int64
	for i := range drafts {
		if d := &drafts[i]; d.rule != nil {
			routed++
			d.rule.matched.Add(1)
			if d.lapses != 0 {
				r.countLapses(d)
			}
		}
	}
	r.routed.Add(routed)
	for _, m := range others {
		if m.rule != nil {
			r.excluded.Add(1)
			m.rule.matched.Add(1)
			continue
		}
		total := r.unrouted.add(shown(m.topic))
		if r.unrouted.warning.Allow(r.broker.Clock().Mono(), logInterval) {
			r.log.Warn("no route matches a message, so it is not stored; add a route for it, or one that excludes it",
				"mqtt_topic", strings.Clone(shown(m.topic)), "total", total)
		}
	}
}

func (r *Router) countLapses(d *draft) {
	for l := range lapseKinds {
		if !d.lapses.has(l) {
			continue
		}
		total := d.rule.lapses[l].Add(1)
		if d.rule.warnings[l].Allow(r.broker.Clock().Mono(), logInterval) {
			r.log.Warn(lapseText[l], "route", d.rule.Match, "mqtt_topic", strings.Clone(shown(d.mqttTopic)), "total", total)
		}
	}
}

// shown shortens a topic for display. The result may be a view of topic.
func shown(topic []byte) string {
	if len(topic) <= shownBytes {
		return view(topic)
	}
	return strings.ToValidUTF8(view(topic[:shownBytes]), "") + "..."
}

type unrouted struct {
	warning throttle.Gate

	mu     sync.Mutex
	total  int64
	sample []UnroutedTopic // newest first
}

func (u *unrouted) add(topic string) (total int64) {
	u.mu.Lock()
	defer u.mu.Unlock()
	i := slices.IndexFunc(u.sample, func(t UnroutedTopic) bool { return t.Topic == topic })
	if i < 0 {
		i = min(len(u.sample), sampledTopics-1)
		u.sample = append(u.sample[:i], UnroutedTopic{Topic: strings.Clone(topic)})
	}
	entry := u.sample[i]
	entry.Messages++
	copy(u.sample[1:], u.sample[:i])
	u.sample[0] = entry
	u.total++
	return u.total
}

func (u *unrouted) snapshot() (int64, []UnroutedTopic) {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.total, append([]UnroutedTopic{}, u.sample...)
}
