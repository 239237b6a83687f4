package monitor

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"ferry/bridge/mirror"
	"ferry/bridge/source"
)

// stopped says that storage has lately taken nothing, and would take nothing.
func (r *report) stopped() bool { return r.refusing() && r.outlook.StoredPerSecond == 0 }

func (r *report) answerIngest(w *writer) {
	switch o := r.outlook; {
	case r.stopped():
		w.answer("Ingest", "stopped by storage")
	case o.StoredPerSecond > 0:
		w.answer("Ingest", "%s", recordRate(o.StoredPerSecond))
	case o.LastStored != nil:
		w.answer("Ingest", "idle for %s", period(*o.LastStored))
	default:
		w.answer("Ingest", "nothing yet")
	}
	if r.cluster != nil {
		w.detail("into the partitions that this node leads")
	}
	for _, protocol := range []struct {
		name        string
		connections int
	}{{"MQTT", r.mqtt.Connections}, {"Kafka", r.kafka.Connections}} {
		if urls := r.process.Listeners[strings.ToLower(protocol.name)]; len(urls) > 0 {
			w.detail("%s: %s on %s", protocol.name, counted(protocol.connections, "connection"), strings.Join(urls, ", "))
		} else {
			w.detail("%s: off", protocol.name)
		}
	}
	if held := r.mqtt.HeldConnections; held > 0 {
		w.detail("%s waiting for storage", counted(held, "MQTT connection"))
	}
}

func (r *report) answerSources(w *writer) {
	for _, s := range r.sources {
		if s.Connected {
			w.answer("Source", "%s: up", s.Name)
		} else {
			w.answer("Source", "%s: down", s.Name)
			w.find(Problem, "source", "source %s is down: %s", s.Name, cmp.Or(s.Error, "it has yet to connect"))
		}
		if s.Error != "" {
			w.detail("%s", s.Error)
		}
		w.detail("%s received from %s", Number(s.Received), s.URL)
		if s.Held != "" {
			w.find(Problem, "source", "source %s is held back: %s", s.Name, s.Held)
		}
		if len(s.RefusedFilters) > 0 {
			w.find(Problem, "source", "source %s refuses the filters %q", s.Name, s.RefusedFilters)
		}
		if s.SessionsLost > 0 {
			w.find(Warning, "source", "source %s lost Ferry's session, with what it held, %s", s.Name, counted(s.SessionsLost, "time"))
		}
	}
}

func (r *report) answerMirrors(w *writer) {
	if len(r.mirrors) == 0 {
		w.answer("Mirror", "none")
	}
	for i, m := range r.mirrors {
		answerLink(w, m, r.outlook.Mirrors[i])
		r.answerBacklog(w, m, r.outlook.Mirrors[i])
	}
}

func answerLink(w *writer, m mirror.Status, o mirrorOutlook) {
	switch {
	case m.DownSeconds > 0:
		w.answer("Mirror", "%s: %s for %s", m.Name, m.Link, period(m.DownSeconds))
	case !blocked(m) && o.DeliveredPerSecond > 0:
		w.answer("Mirror", "%s: %s, %s", m.Name, m.Link, recordRate(o.DeliveredPerSecond))
	default:
		w.answer("Mirror", "%s: %s", m.Name, m.Link)
	}
	if m.Reason != "" {
		w.detail("%s", m.Reason)
	}
	if m.RetryInSeconds >= 1 {
		w.detail("next try in %s", period(m.RetryInSeconds))
	}
	w.detail("%s delivered in %s", Number(m.Records), Size(m.BytesSent))
	if m.Budget != nil {
		w.detail("%s left of the daily budget, renewed in %s", Size(m.Budget.Left), period(m.Budget.RenewedInSeconds))
	}
	if m.GuaranteeReason != "" {
		w.detail("%s: %s", m.Guarantee, m.GuaranteeReason)
	}
	if m.PossibleDuplicates > 0 {
		w.detail("%s may be upstream twice", counted(m.PossibleDuplicates, "record"))
	}
	switch {
	case m.Link == "down":
		w.find(Problem, "mirror", "mirror %s is down: %s", m.Name, m.Reason)
	case blocked(m):
		w.find(Warning, "mirror", "mirror %s is %s: %s", m.Name, m.Link, m.Reason)
	case o.Stuck:
		w.find(Problem, "mirror", "mirror %s has delivered nothing for over %s, though records wait", m.Name, period(trendSpan.Seconds()))
	}
	answerMirroredTopics(w, m)
}

func answerMirroredTopics(w *writer, m mirror.Status) {
	var troubled []string
	var held []mirror.TopicStatus
	for _, t := range m.Topics {
		if t.Problem != "" {
			troubled = append(troubled, fmt.Sprintf("topic %s, backlog %s: %s", t.Name, Number(t.Backlog), t.Problem))
		}
		if t.Held {
			held = append(held, t)
		}
	}
	w.list(troubled, len(troubled))
	if len(held) > 0 {
		w.find(Problem, "mirror", "upstream of mirror %s refuses %s; %s: %s", m.Name, counted(len(held), "topic"), held[0].Name, held[0].Problem)
	}
}

func (r *report) answerBacklog(w *writer, m mirror.Status, o mirrorOutlook) {
	if o.Course == backlogEmpty {
		w.answer("Backlog", "none")
		return
	}
	w.answer("Backlog", "%s", counted(m.Backlog, "record"))
	if o.Course == backlogCurrent {
		w.detail("on the way")
		return
	}
	w.detail("%s, the oldest %s old", Size(o.BacklogBytes), period(o.OldestSeconds))
	switch {
	case o.BudgetEndsFirst:
		w.detail("shrinking by %s, but the daily budget will run out first", recordRate(-o.GrowthPerSecond))
	case o.DrainedInSeconds != nil:
		w.detail("drained in about %s, shrinking by %s", period(*o.DrainedInSeconds), recordRate(-o.GrowthPerSecond))
	case o.Course == backlogGrowing && !r.stopped():
		w.detail("not draining: growing by %s", recordRate(o.GrowthPerSecond))
	default:
		w.detail("not draining")
	}
	if o.Course == backlogGrowing && !blocked(m) && o.DeliveredPerSecond > 0 && o.OldestSeconds >= trendSpan.Seconds() {
		w.find(Warning, "backlog", "mirror %s is falling behind: records arrive faster than they leave", m.Name)
	}
}

func andOthers(devices int) string {
	if devices == 0 {
		return ""
	}
	return ", after " + counted(devices, "other device")
}

// deaf says that a device's silence may be the gateway's doing: only what is stored counts as heard.
func (r *report) deaf() bool {
	return r.refusing() || r.mqtt.HeldConnections > 0 ||
		slices.ContainsFunc(r.sources, func(s source.Status) bool { return !s.Connected || s.Held != "" })
}

func (r *report) answerDevices(w *writer) {
	d := r.routes.Devices
	switch {
	case d.Watched == 0:
		w.answer("Devices", "none heard")
	case d.Quiet == 0:
		w.answer("Devices", "%s heard, none quiet", Number(d.Watched))
	default:
		w.answer("Devices", "%s of %s quiet", Number(d.Quiet), Number(d.Watched))
		w.find(Warning, "devices", "%q has gone quiet%s", d.Latest[0].Name, andOthers(d.Quiet-1))
	}
	var quiet []string
	for _, q := range d.Latest {
		quiet = append(quiet, fmt.Sprintf("%q for %s, usually %s", q.Name, period(q.SilentSeconds), period(q.UsualSeconds)))
	}
	w.list(quiet, d.Quiet)
	if d.Quiet > 0 && r.deaf() {
		w.detail("they may still be sending: storage or a source is holding messages up")
	}
	if d.Unwatched > 0 {
		w.detail("%s came from further devices, which are not watched", counted(d.Unwatched, "message"))
	}
}
