package main

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"ferry/bridge/mirror"
	"ferry/bridge/mqtt"
	"ferry/bridge/route"
	"ferry/bridge/source"
	"ferry/broker"
	"ferry/broker/kafka"
)

// shownOfEach bounds each list of topics or incidents; --json has them all.
const shownOfEach = 5

// statusReport is /api/status. The section of a part that is turned off is missing, and reads as zero.
type statusReport struct {
	Process processStatus   `json:"process"`
	Broker  broker.Status   `json:"broker"`
	Kafka   kafka.Status    `json:"kafka"`
	MQTT    mqtt.Status     `json:"mqtt"`
	Routes  route.Status    `json:"routes"`
	Sources []source.Status `json:"sources"`
	Mirrors []mirror.Status `json:"mirrors"`
}

// statusPage is labelled lines of text.
type statusPage struct{ strings.Builder }

// line adds one line, in which nothing that a device or another broker chose can act on the terminal.
func (p *statusPage) line(label, format string, args ...any) {
	fmt.Fprintf(p, "%-13s ", label)
	for _, r := range fmt.Sprintf(format, args...) {
		if strconv.IsPrint(r) {
			p.WriteRune(r)
		} else {
			p.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	p.WriteByte('\n')
}

// details adds the first few of some remarks under the last line.
func (p *statusPage) details(remarks []string) {
	for _, remark := range remarks[:min(len(remarks), shownOfEach)] {
		p.line("", "%s", remark)
	}
	if more := len(remarks) - shownOfEach; more > 0 {
		p.line("", "and %d more; see --json", more)
	}
}

// tally is a count with its cause.
type tally struct {
	count int64
	cause string
}

// causes adds a line with those of the counts that are not zero.
func (p *statusPage) causes(label string, tallies ...tally) {
	var parts []string
	for _, t := range tallies {
		if t.count != 0 {
			parts = append(parts, fmt.Sprintf("%d %s", t.count, t.cause))
		}
	}
	if parts == nil {
		parts = []string{"none"}
	}
	p.line(label, "%s", strings.Join(parts, ", "))
}

func (s *statusReport) text() string {
	var p statusPage
	p.line("Gateway", "%s, Ferry %s, up %v", s.Process.Node, s.Process.Version, wholeSeconds(float64(s.Process.UptimeSeconds)))
	s.writeListeners(&p)
	for _, src := range s.Sources {
		writeSourceStatus(&p, src)
	}
	for _, m := range s.Mirrors {
		writeMirrorStatus(&p, m)
	}
	if len(s.Mirrors) == 0 {
		p.line("Mirror", "none")
	}
	s.writeDisk(&p)
	p.line("Memory", "%s of %s", roundedSize(s.Process.MemoryBytes), roundedSize(s.Process.MemoryLimitBytes))
	p.WriteString("\nSince the start\n")
	p.line("Stored", "%s", counted(s.Broker.Records, "record"))
	s.writeNotStored(&p)
	return p.String()
}

func (s *statusReport) writeListeners(p *statusPage) {
	for _, protocol := range []struct {
		name        string
		connections int
	}{{"MQTT", s.MQTT.Connections}, {"Kafka", s.Kafka.Connections}} {
		if urls := s.Process.Listeners[strings.ToLower(protocol.name)]; len(urls) > 0 {
			p.line(protocol.name, "%s on %s", counted(protocol.connections, "connection"), strings.Join(urls, ", "))
		} else {
			p.line(protocol.name, "off")
		}
	}
}

func writeSourceStatus(p *statusPage, s source.Status) {
	link := "down"
	if s.Connected {
		link = "up"
	}
	p.line("Source", "%s: %s, %d received from %s", s.Name, link, s.Received, s.URL)
	var remarks []string
	if s.Error != "" {
		remarks = append(remarks, s.Error)
	}
	if s.Held != "" {
		remarks = append(remarks, "held back: "+s.Held)
	}
	if s.SessionsLost > 0 {
		remarks = append(remarks, "the broker lost Ferry's session, with what it held, "+counted(s.SessionsLost, "time"))
	}
	for _, filter := range s.RefusedFilters {
		remarks = append(remarks, fmt.Sprintf("the broker refuses the filter %q", filter))
	}
	p.details(remarks)
}

func writeMirrorStatus(p *statusPage, m mirror.Status) {
	link := m.Link
	if m.DownSeconds > 0 {
		link += fmt.Sprintf(" for %v", wholeSeconds(m.DownSeconds))
	}
	p.line("Mirror", "%s: %s, backlog %d, %d delivered in %s", m.Name, link, m.Backlog, m.Records, roundedSize(m.BytesSent))
	var remarks []string
	if m.Reason != "" {
		remarks = append(remarks, m.Reason)
	}
	if m.Budget != nil {
		remarks = append(remarks, fmt.Sprintf("%s left of the daily budget, renewed in %v", roundedSize(m.Budget.Left), wholeSeconds(m.Budget.RenewedInSeconds)))
	}
	if m.GuaranteeReason != "" {
		remarks = append(remarks, m.Guarantee+": "+m.GuaranteeReason)
	}
	if m.PossibleDuplicates > 0 {
		remarks = append(remarks, counted(m.PossibleDuplicates, "record")+" may be upstream twice")
	}
	for _, t := range m.Topics {
		if t.Problem != "" {
			remarks = append(remarks, fmt.Sprintf("topic %s, backlog %d: %s", t.Name, t.Backlog, t.Problem))
		}
	}
	p.details(remarks)
}

func (s *statusReport) writeDisk(p *statusPage) {
	disk := s.Broker.Storage
	p.line("Disk", "%s of records in %s, room for %s more; limit %s",
		roundedSize(disk.LogBytes), counted(s.Broker.Topics, "topic"), roundedSize(disk.RoomBytes), roundedSize(disk.MaxBytes))
	var remarks []string
	if disk.Fault != "" {
		remarks = append(remarks, "FAILING: "+disk.Fault)
	}
	if disk.Full {
		remarks = append(remarks, "FULL: new records are refused")
	}
	if disk.StateLost {
		remarks = append(remarks, "the state folder was lost, with group offsets, sessions and retained messages")
	}
	p.details(append(remarks, disk.Incidents...))
}

func (s *statusReport) writeNotStored(p *statusPage) {
	var retained, oversized, deadLetters int64
	for _, src := range s.Sources {
		retained += src.RetainedRepeats
		oversized += src.Skipped
	}
	for _, m := range s.Mirrors {
		deadLetters += m.DeadLetters
	}
	p.causes("Deduplicated", tally{s.Broker.Repeats, "by GUID"}, tally{s.Broker.Resends, "by producer sequence"}, tally{retained, "retained replays"})
	p.causes("Refused", tally{s.Broker.RefusedFull, "attempts while full"}, tally{s.Broker.RefusedFault, "attempts while the disk failed"},
		tally{s.MQTT.Refused, "MQTT messages"}, tally{s.Kafka.RefusedBatches, "Kafka batches"},
		tally{s.MQTT.RefusedConnections + s.Kafka.RefusedConnections, "connections"})

	dropped := []tally{
		{s.MQTT.NotStored, "QoS 0 messages or wills"}, {oversized, "skipped at a source"},
		{deadLetters, "set aside in " + broker.TopicDeadLetters}, {s.MQTT.NotDelivered, "missed by MQTT subscribers"},
	}
	for _, reason := range slices.Sorted(maps.Keys(s.Broker.Dropped)) {
		dropped = append(dropped, tally{s.Broker.Dropped[reason], "in " + broker.TopicGaps + " as " + reason})
	}
	p.causes("Dropped", dropped...)

	p.causes("Unrouted", tally{s.Routes.Unrouted, "matched no route"}, tally{s.Routes.Excluded, "excluded"})
	var topics []string
	for _, t := range s.Routes.UnroutedTopics {
		topics = append(topics, fmt.Sprintf("%d on %q", t.Messages, t.Topic))
	}
	p.details(topics)
}

func wholeSeconds(seconds float64) time.Duration { return time.Duration(seconds) * time.Second }

func roundedSize(bytes int64) string {
	if bytes < 1<<10 {
		return fmt.Sprintf("%d B", bytes)
	}
	size, units := float64(bytes)/1024, []string{"KiB", "MiB", "GiB", "TiB"}
	for size >= 1024 && len(units) > 1 {
		size, units = size/1024, units[1:]
	}
	return fmt.Sprintf("%.1f %s", size, units[0])
}
