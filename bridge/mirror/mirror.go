// Package mirror carries local topics to upstream Kafka clusters, once and in order.
//
// A scheduler (schedule.go) divides each local topic (feed.go) into classes of partitions that
// share no upstream partition, and keeps one flight (flight.go) going in each. A flight reads a
// range of the log (assemble.go), makes its intent durable (intent.go, ledger.go), sends, and acts
// on the replies (judge.go). What a crash or a lost reply leaves in doubt is looked for upstream
// (readback.go), and otherwise sent again under the same producer id and sequence (target.go).
package mirror

import (
	"context"
	"fmt"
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

// Set is the running mirrors of one broker.
type Set struct {
	broker  *broker.Broker
	mirrors []*mirror
}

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
	counters counters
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

// Holds says what the broker must keep for these mirrors; it is for broker.Options.
func Holds(mirrors []configs.Mirror) []broker.HoldSpec {
	var holds []broker.HoldSpec
	for _, m := range mirrors {
		holds = append(holds, broker.HoldSpec{Name: m.Name, Topics: m.Topics})
	}
	return holds
}

// Start runs mirrors until Close. The broker must have been opened with their Holds.
func Start(b *broker.Broker, mirrors []configs.Mirror, log *slog.Logger) (*Set, error) {
	set, shop := &Set{broker: b}, newWorkshop(b.Budget())
	for _, config := range mirrors {
		m, err := newMirror(b, config, shop, b.Budget().Size()/windowShare/len(mirrors), log)
		if err == nil {
			set.mirrors = append(set.mirrors, m)
			err = m.start()
		}
		if err != nil {
			set.Close()
			return nil, fmt.Errorf("mirror %s: %w", config.Name, err)
		}
	}
	return set, nil
}

// Close stops the mirrors and stores their positions. Call it before closing the broker.
func (s *Set) Close() {
	var stopping sync.WaitGroup
	for _, m := range s.mirrors {
		stopping.Go(m.close)
	}
	stopping.Wait()
}

func newMirror(b *broker.Broker, config configs.Mirror, shop *workshop, maxWindow int, log *slog.Logger) (*mirror, error) {
	codec, err := batch.ParseCodec(config.Compression)
	if err != nil {
		return nil, err
	}
	hold := b.Hold(config.Name)
	if hold == nil {
		return nil, fmt.Errorf("the broker keeps no records for it")
	}
	log = log.With("mirror", config.Name)
	m := &mirror{
		config: config, codec: codec, prefix: statePrefix(config.Name), broker: b, hold: hold, workshop: shop,
		log: log, notices: &notices{log: log, seen: map[string]*notice{}}, ledger: newLedger(b, hold),
		window: newWindow(max(maxWindow, minWindow), int64(config.RateLimit)),
		wake:   make(chan struct{}, 1), topics: make(chan struct{}, 1), targets: map[string]*target{},
	}
	m.urgent.outbox, m.normal.outbox = newOutbox(m.window.most), newOutbox(m.window.most)
	m.meter = &meter{
		rate: int64(config.RateLimit), budget: int64(config.DailyBudget), uptime: b.Uptime,
		store: func(value []byte) { m.ledger.stage(m.prefix+spendingKey, value) },
	}
	m.pool = wire.NewPool(wire.Options{
		Seeds: config.Brokers, TLS: config.TLS.Config, SASL: mechanism(config.SASL), Meter: m.meter,
		StallTimeout: config.StallTimeout, IdleTimeout: config.IdleTimeout,
	})
	return m, nil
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

func (m *mirror) start() error {
	ctx, cancel := context.WithCancel(context.Background())
	unwatch := m.broker.NotifyTopics(m.topics)
	m.ctx, m.stop = ctx, func() { cancel(); unwatch() }

	spending, err := m.broker.State().Get(m.prefix + spendingKey)
	if err != nil {
		return err
	}
	m.meter.load(spending)
	m.refreshFeeds()
	if err := m.recoverFlights(); err != nil {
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
		}
	}
	m.meter.settle()
	ctx, cancel := context.WithTimeout(context.Background(), stopPatience)
	defer cancel()
	if err := m.ledger.commit(ctx, true); err != nil {
		m.log.Warn("the last positions were not stored, so some records will be sent again", "cause", err.Error())
	}
}
