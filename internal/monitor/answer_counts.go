package monitor

import (
	"fmt"
	"strings"
	"time"
)

// A loss is a problem for lately, and then a warning for a day, so that the verdict clears by itself.
const lately = 15 * time.Minute

func within(secondsAgo *float64, limit time.Duration) bool {
	return secondsAgo != nil && *secondsAgo < limit.Seconds()
}

// refusedData leaves out the refusals that any stranger can cause.
func (r *report) refusedData() int64 {
	return r.broker.RefusedFull + r.broker.RefusedFault + r.mqtt.Refused + r.kafka.RefusedBatches
}

func (w *writer) causes(label string, tallies []tally) {
	var parts []string
	for _, t := range tallies {
		if t.count != 0 {
			parts = append(parts, Number(t.count)+" "+t.text)
		}
	}
	if parts == nil {
		parts = []string{"none"}
	}
	w.answer(label, "%s", strings.Join(parts, ", "))
}

func (r *report) answerCounts(w *writer) {
	o := r.outlook
	w.answer("Stored", "%s", counted(r.broker.Records, "record"))
	w.causes("Deduplicated", r.deduplicated())

	w.causes("Refused", r.refused())
	if within(o.LastRefused, lately) {
		w.find(Warning, "refused", "records were refused %s ago", period(*o.LastRefused))
	}

	w.causes("Dropped", r.dropped())
	if r.mqtt.NotDelivered > 0 {
		w.detail("%s missed by slow or absent MQTT subscribers", counted(r.mqtt.NotDelivered, "message"))
	}
	if within(o.LastDropped, day) {
		state := Warning
		if within(o.LastDropped, lately) {
			state = Problem
		}
		w.find(state, "dropped", "%s dropped since the start, the last %s ago", counted(total(r.dropped()), "record"), period(*o.LastDropped))
	}

	w.causes("Unrouted", r.unrouted())
	var topics []string
	for _, t := range r.routes.UnroutedTopics {
		topics = append(topics, fmt.Sprintf("%s on %q", Number(t.Messages), t.Topic))
	}
	w.list(topics, len(topics))
	if within(o.LastUnrouted, lately) {
		w.find(Warning, "unrouted", "a message matched no route %s ago, and was not stored; add a route, or one that excludes it", period(*o.LastUnrouted))
	}
}
