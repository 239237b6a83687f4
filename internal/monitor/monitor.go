package monitor

import (
	"context"
	"math"
	"net/http"
	"sync"
	"time"

	"ferry/broker"
	"ferry/broker/admin"
)

// Monitor samples a gateway, and adds what follows from the samples to its HTTP interface.
type Monitor struct {
	broker   *broker.Broker
	catalog  *admin.Catalog
	sections func(except ...string) map[string]any

	mu       sync.Mutex
	surveyor surveyor
	history  history

	stored, dropped, refused, unrouted rise
}

// rise remembers when a count last went up.
type rise struct {
	count int64
	at    time.Duration
	seen  bool
}

func (r *rise) note(count int64, now time.Duration) (secondsAgo *float64) {
	if count > r.count {
		r.at, r.seen = now, true
	}
	if r.count = count; !r.seen {
		return nil
	}
	return new(math.Round((now - r.at).Seconds()))
}

// New takes the first sample and adds the monitor's sections and paths to the server.
func New(b *broker.Broker, server *admin.Server, catalog *admin.Catalog) *Monitor {
	m := &Monitor{
		broker: b, catalog: catalog, sections: server.Sections,
		surveyor: surveyor{broker: b, partitions: map[*broker.Partition]*arrivals{}},
	}
	m.takeSample()
	server.SetStatus(m.status)
	server.Handle("GET /metrics", http.HandlerFunc(m.serveMetrics))
	server.Handle("GET /api/history", http.HandlerFunc(m.serveHistory))
	return m
}

// Run samples until the context ends.
func (m *Monitor) Run(ctx context.Context) {
	ticker := time.NewTicker(sampleEvery)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			m.takeSample()
		}
	}
}

// costlySection reads files, and has nothing that a sample needs.
const costlySection = "process"

func (m *Monitor) takeSample() {
	m.mu.Lock()
	defer m.mu.Unlock()
	r := newReport(m.sections(costlySection))
	now, _ := m.measure(r)
	m.noteRises(r, now.at)
	m.history.add(now)
}

func (m *Monitor) measure(r *report) (sample, survey) {
	at := m.broker.Uptime()
	found, disk := m.surveyor.survey(at), r.broker.Storage
	// The store's own figure for room moves in steps, as segments reserve space ahead.
	space := disk.RoomBytes + disk.LogBytes - r.mqtt.QueueDiskBytes
	now := sample{
		at: at, cpu: admin.CPUTime(), stored: r.broker.Records, written: disk.WrittenBytes,
		room: max(0, space-found.bytes), free: max(0, space-found.kept),
	}
	now.deviceWritten, _ = admin.DeviceWritten(m.broker.DataDir())
	for _, s := range r.mirrors {
		now.mirrors = append(now.mirrors, mirrorSample{s.Name, s.Backlog, s.Records, s.BytesSent})
	}
	return now, found
}

func (m *Monitor) noteRises(r *report, now time.Duration) {
	o := &r.outlook
	o.LastStored, o.LastDropped = m.stored.note(r.broker.Records, now), m.dropped.note(total(r.dropped()), now)
	o.LastRefused, o.LastUnrouted = m.refused.note(r.refusedData(), now), m.unrouted.note(r.routes.Unrouted, now)
}

// report looks at everything anew. The lock keeps counts from seeming to go back between two looks.
func (m *Monitor) report(ctx context.Context) (*report, map[string]any) {
	host := admin.ReadHost(ctx, m.broker.DataDir())
	m.mu.Lock()
	defer m.mu.Unlock()
	sections := m.sections()
	r := newReport(sections)
	now, found := m.measure(r)
	r.host, r.date, r.deviceWritten = host, m.broker.Clock().Now(), now.deviceWritten
	r.outlook = m.history.outlook(&now, r.mirrors, found)
	m.noteRises(r, now.at)
	if r.cluster != nil {
		r.topics = m.catalog.Topics()
	}
	return r, sections
}

func (m *Monitor) status(ctx context.Context) map[string]any {
	r, sections := m.report(ctx)
	summary := r.summarise()
	sections["host"], sections["outlook"], sections["health"], sections["answers"] = r.host, r.outlook, summary.Health, summary.Answers
	return sections
}

func (m *Monitor) serveHistory(w http.ResponseWriter, r *http.Request) {
	span := r.URL.Query().Get("span")
	if span != "" && span != "15m" && span != "24h" {
		http.Error(w, "span must be 15m or 24h", http.StatusBadRequest)
		return
	}
	admin.WriteJSON(w, map[string][]point{"points": m.points(span == "24h")})
}

func (m *Monitor) points(daily bool) []point {
	m.mu.Lock()
	defer m.mu.Unlock()
	now, _ := m.measure(newReport(m.sections(costlySection)))
	// Until a day's samples reach back further, the recent ones show the same in more detail.
	if daily && m.history.daily[0].at < m.history.recent[0].at {
		return points(m.history.daily, now)
	}
	return points(m.history.recent, now)
}
