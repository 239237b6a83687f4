package group

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"ferry/broker"
	"ferry/internal/throttle"
	"ferry/internal/wake"
	"ferry/storage"
)

const logInterval = 10 * time.Second

// Options configure a Coordinator.
type Options struct {
	Logger *slog.Logger
	// OffsetsRetention is the running time for which unused offsets are kept. Zero means 7 days.
	OffsetsRetention time.Duration
	// InitialRebalanceDelay is how long an empty classic group waits for more members before it assigns.
	InitialRebalanceDelay time.Duration
	// ConsumerSessionTimeout and ConsumerHeartbeatInterval are for the consumer protocol. Zero means 45 s and 5 s.
	ConsumerSessionTimeout, ConsumerHeartbeatInterval time.Duration
}

// Coordinator serves every group of a broker. It is safe for concurrent use.
type Coordinator struct {
	broker *broker.Broker
	log    *slog.Logger
	// state refuses writes once the epoch is over, and resigned is then closed.
	state    broker.State
	epoch    int32
	resigned chan struct{}
	opening  *broker.Commit // the term's first write
	// skew turns this node's uptime into the time that the stored groups go by.
	skew time.Duration

	mu       sync.Mutex // never held while waiting for the disk
	counted  int        // see countMemory
	machine  *machine
	timer    *time.Timer
	armedFor time.Duration
	closed   bool
	// durableRounds is how many rounds, from round zero, are known to be durable.
	durableRounds uint64

	matching sync.Mutex // bounds the memory of regular expressions to that of one

	changed  chan struct{} // there is something to store
	writing  chan struct{} // held from taking changes to writing them, which keeps them in order
	written  uint64        // the last round that the broker has taken whole; guarded by writing
	outcomes outcomes
	stop     context.CancelFunc
	running  sync.WaitGroup
}

// openCoordinator loads the stored groups. Their members have one session timeout to show that they are still there.
func openCoordinator(b *broker.Broker, opts Options) (*Coordinator, error) {
	_, epoch := b.Coordinator()
	return openTerm(b, opts, epoch, nil)
}

// openTerm sends on spoiled, without blocking, if the term must begin again from what is stored.
func openTerm(b *broker.Broker, opts Options, epoch int32, spoiled chan<- struct{}) (*Coordinator, error) {
	c := &Coordinator{
		state: b.SharedState(broker.Role{Epoch: epoch}), epoch: epoch, resigned: make(chan struct{}), opening: storage.Finished,
		broker: b, log: cmp.Or(opts.Logger, slog.Default()), armedFor: never,
		changed: make(chan struct{}, 1), writing: make(chan struct{}, 1),
	}
	c.outcomes.spoiled = spoiled
	if err := c.load(c.settings(opts)); err != nil {
		return nil, fmt.Errorf("loading consumer groups: %w", err)
	}
	c.timer = time.AfterFunc(never, func() { c.step(func(*machine) { c.armedFor = never }) })
	c.timer.Stop()

	topicsChanged := make(chan struct{}, 1)
	unsubscribe := b.NotifyTopics(topicsChanged)
	var ctx context.Context
	ctx, c.stop = context.WithCancel(context.Background())
	c.running.Go(func() {
		defer unsubscribe()
		c.run(ctx, topicsChanged)
	})
	c.step(func(m *machine) { m.topicsChanged(c.locate) })
	return c, nil
}

func (c *Coordinator) settings(opts Options) settings {
	refusals := throttle.Spaced(c.log, logInterval)
	return settings{
		limits:           limitsFor(c.broker.Budget().Shares.GroupScale),
		retention:        min(cmp.Or(opts.OffsetsRetention, defaultRetention), maxRetention),
		initialDelay:     opts.InitialRebalanceDelay,
		consumerSession:  cmp.Or(opts.ConsumerSessionTimeout, defaultConsumerSession),
		consumerInterval: cmp.Or(opts.ConsumerHeartbeatInterval, defaultConsumerInterval),
		shapeOf:          c.shapeOf,
		maxRecordBytes:   c.state.MaxWrite() / 2,
		newID:            newUUID,
		overdrawn:        c.state.Overdrawn,
		strict:           c.broker.Clustered(),
		refused: func(group, limit string) {
			refusals.Warn("refused a consumer group's request at a limit; delete unused groups, or raise memory_limit or the setting named",
				"group", group, "limit", limit)
		},
		rebalancing: func(group, member, reason string) {
			c.log.Info("consumer group is rebalancing", "group", group, "member", member, "reason", reason)
		},
		mixed: func(group string) {
			refusals.Warn("a consumer waits to join until the group's members of the other group.protocol have left", "group", group)
		},
	}
}

func newUUID() string {
	var id [16]byte
	_, _ = rand.Read(id[:]) // never fails
	id[6], id[8] = id[6]&0x0f|0x40, id[8]&0x3f|0x80
	return fmt.Sprintf("%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:])
}

func (c *Coordinator) now() time.Duration { return c.broker.Uptime() + c.skew }

// step runs fn on the machine at the present time, then arranges for what follows from it.
func (c *Coordinator) step(fn func(*machine)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	m := c.machine
	m.advance(c.now())
	fn(m)
	m.advance(m.now)
	c.countMemory(m.held.bytes())
	if len(m.unsaved) > 0 {
		wake.Signal(c.changed)
	}
	if m.wake == never || c.closed {
		c.timer.Stop()
	} else if m.wake != c.armedFor {
		c.timer.Reset(m.wake - m.now)
	}
	c.armedFor = m.wake
}

// countMemory keeps the groups' part of the share for clients up to date. It needs c.mu.
func (c *Coordinator) countMemory(bytes int) {
	if c.closed {
		bytes = 0
	}
	c.broker.Budget().Clients.Force(bytes - c.counted)
	c.counted = bytes
}

func (c *Coordinator) locate(name string, partition int32) (partitionID, string, bool) {
	topic := c.broker.Topic(name)
	if topic == nil || topic.Partition(partition) == nil {
		return partitionID{}, "", false
	}
	return partitionID{topic.ID(), partition}, topic.Name(), true
}

// Close stores what is still only in memory. Call it after the last request and before closing the broker.
func (c *Coordinator) Close() {
	c.stop()
	c.running.Wait()
	c.step(func(m *machine) {
		c.closed = true
		m.saveRenewals()
	})
	// Closing the broker commits the write, so there is nothing to wait for.
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = c.write(ctx)
}

// resign ends a term that the cluster has ended: nothing more can be stored, and those who wait are sent on.
func (c *Coordinator) resign() {
	close(c.resigned)
	c.stop()
	c.running.Wait()
	c.step(func(*machine) { c.closed = true })
}

// Status counts what the coordinator holds.
type Status struct {
	Count   int `json:"count"`
	Members int `json:"members"`
	Offsets int `json:"offsets"`
}

// Status leaves out the mirrors' groups.
func (c *Coordinator) Status() (status Status) {
	c.step(func(m *machine) { status = Status{m.held.groups, m.held.members, m.held.offsets} })
	return status
}

// List returns all groups, by id.
func (c *Coordinator) List() []Summary {
	var groups []Summary
	for _, reader := range c.broker.Progress().Mirrors() {
		groups = append(groups, mirrorSummary(reader))
	}
	c.step(func(m *machine) {
		for _, g := range m.groups {
			groups = append(groups, g.summary())
		}
	})
	slices.SortFunc(groups, func(a, b Summary) int { return cmp.Compare(a.ID, b.ID) })
	return groups
}

// Describe describes a classic group, and gives any other as Dead, as Kafka does.
func (c *Coordinator) Describe(id string) (d Description) {
	if reader := c.mirror(id); reader != nil {
		return Description{Summary: mirrorSummary(reader)}
	}
	c.step(func(m *machine) { d = m.describe(id) })
	return d
}
