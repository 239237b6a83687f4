// Package mirror carries local topics to upstream Kafka clusters, once and in order.
//
// A scheduler (schedule.go) divides each local topic (feed.go) into classes of partitions that
// share no upstream partition, and keeps one flight (flight.go) going in each. A flight reads a
// range of the log (assemble.go), makes its intent durable (intent.go, ledger.go), sends, and acts
// on the replies (judge.go). What a crash or a lost reply leaves in doubt is looked for upstream
// (readback.go), and otherwise sent again under the same producer id and sequence (sender.go).
// In a cluster each partition is a feed of its own, on the node that leads it (failover.go).
package mirror

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"ferry/bridge/mirror/internal/wire"
	"ferry/broker"
	"ferry/configs"
	"ferry/storage/batch"
)

// A mirror's keys in the broker's state, after "mirror/<name>/".
const (
	intentKeys  = "i/" // <topic>/<class>
	routeKeys   = "r/" // <upstream topic>
	spendingKey = "spent"
	resendKeys  = "resend/"
)

// How long a stop waits for replies, and then for the disk.
const (
	landingPatience = time.Second
	stopPatience    = 2 * time.Second
)

// mirror is the uplink to one cluster.
type mirror struct {
	config   configs.Mirror
	codec    batch.Codec
	prefix   string
	broker   *broker.Broker
	hold     *broker.Hold
	log      *slog.Logger
	notices  *notices
	workshop *workshop
	ledger   *ledger
	meter    *meter
	window   *window
	pool     *wire.Pool
	counters *counters
	answered atomic.Bool // upstream has let this run past the handshake

	wake, topics chan struct{}
	ctx          context.Context
	stop         func()
	workers      sync.WaitGroup
	resending    sync.Mutex

	mu             sync.Mutex
	feeds          []*feed
	targets        map[string]*target
	stale          bool // feeds need refreshing
	urgent, normal traffic
	routings       int
	link           link
	linkReported   bool
	closing        bool
	paused         bool // by the daily budget
	lastDelivery   time.Time
}

// newMirror has no effect until start.
func newMirror(b *broker.Broker, config configs.Mirror, shop *workshop, log *slog.Logger) (*mirror, error) {
	codec, err := batch.ParseCodec(config.Compression)
	if err != nil {
		return nil, err
	}
	log = log.With("mirror", config.Name)
	m := &mirror{
		config: config, codec: codec, prefix: statePrefix(config.Name), broker: b, workshop: shop,
		log: log, notices: newNotices(log), counters: new(counters), window: newWindow(int64(config.RateLimit)),
		wake: make(chan struct{}, 1), topics: make(chan struct{}, 1), targets: map[string]*target{},
	}
	m.urgent.outbox, m.normal.outbox = newOutbox(), newOutbox()
	m.meter = &meter{
		rate: int64(config.RateLimit), budget: int64(config.DailyBudget), uptime: b.Uptime,
		store: func(value []byte) { m.ledger.stage(m.prefix+spendingKey, value) },
	}
	return m, nil
}

// shareMemory sizes the mirror as one of so many.
func (m *mirror) shareMemory(mirrors int) {
	most := max(m.broker.Budget().Size()/windowShare/mirrors, minWindow)
	m.window.limit(most)
	m.urgent.outbox.setLimit(most)
	m.normal.outbox.setLimit(most)
}

// succeed takes over the figures of the stopped mirror that this one replaces.
func (m *mirror) succeed(old *mirror) {
	m.counters, m.link.outages, m.lastDelivery = old.counters, old.link.outages, old.lastDelivery
	m.meter.sent, m.meter.received = old.meter.sent, old.meter.received
}

func statePrefix(name string) string { return "mirror/" + name + "/" }

func (m *mirror) routeKey(upstreamTopic string) string { return m.prefix + routeKeys + upstreamTopic }

func mechanism(config *configs.SASL) sasl.Mechanism {
	switch {
	case config == nil:
		return nil
	case config.Mechanism == "scram-sha-256":
		return scram.Auth{User: config.Username, Pass: config.Password}.AsSha256Mechanism()
	case config.Mechanism == "scram-sha-512":
		return scram.Auth{User: config.Username, Pass: config.Password}.AsSha512Mechanism()
	}
	return plain.Auth{User: config.Username, Pass: config.Password}.AsMechanism()
}

// start runs the mirror until close, which must follow only if there is no error.
func (m *mirror) start() error {
	if m.hold = m.broker.Hold(m.config.Name); m.hold == nil {
		return errors.New("the broker keeps no records for it")
	}
	m.ledger = newLedger(m.broker, m.hold)
	spending, err := m.broker.State().Get(m.prefix + spendingKey)
	if err != nil {
		return err
	}
	m.meter.load(spending)
	m.pool = wire.NewPool(wire.Options{
		Seeds: m.config.Brokers, TLS: m.config.TLS.Config, SASL: mechanism(m.config.SASL), Meter: m.meter,
		StallTimeout: m.config.StallTimeout, IdleTimeout: m.config.IdleTimeout,
	})
	ctx, cancel := context.WithCancel(context.Background())
	unwatch := m.broker.NotifyTopics(m.topics)
	m.ctx, m.stop = ctx, func() { cancel(); unwatch() }
	m.refreshFeeds()
	if err := m.recoverFlights(); err != nil {
		m.close()
		return err
	}
	m.workers.Go(func() { m.run(ctx) })
	m.workers.Go(func() { m.ledger.writeLazily(ctx) })
	return nil
}

// land starts no more steps, and gives those that run a moment to hear from upstream.
// What they do not stays an intent, as after a crash.
func (m *mirror) land() {
	for began := time.Now(); time.Since(began) < landingPatience; time.Sleep(landingPatience / 100) {
		m.mu.Lock()
		m.closing = true
		running := m.urgent.steps + m.normal.steps
		m.mu.Unlock()
		if running == 0 {
			return
		}
	}
}

func (m *mirror) close() {
	m.land()
	m.stop()
	m.pool.Close()
	m.workers.Wait()
	m.resending.Lock()
	defer m.resending.Unlock()
	for _, f := range m.feeds {
		for _, l := range f.lanes {
			l.unwatch()
			m.hold.Pin(l.partition, 0) // an intent's pin is stored with it
		}
		m.hold.SetRefused(f.topic, false)
	}
	m.meter.settle()
	ctx, cancel := context.WithTimeout(context.Background(), stopPatience)
	defer cancel()
	if err := errors.Join(m.commitLeases(ctx), m.ledger.commit(ctx, true)); err != nil {
		m.log.Warn("the last positions were not stored, so some records will be sent again", "cause", err.Error())
	}
}
