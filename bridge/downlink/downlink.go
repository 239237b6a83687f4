// Package downlink carries commands and desired state from Kafka topics to MQTT devices, never late and never twice.
//
// A feed (upstream.go, local.go) reads the topic. The table (table.go, plan.go, age.go) makes every decision, without I/O
// or a clock. Its runner (runner.go) stores the table's ledger (ledger.go), works the outlets and writes the receipts.
//
// A command stays in its topic and in the table's memory. It enters no session's queue, and each step follows a sync:
//
//	Durable first                     Then              A crash after it gives
//	nothing                           it is read        it is read again
//	its entry, with who still waits   it waits          it is read again, and goes only to those
//	its entry, without a subscriber   it goes to them   unknown, unless another has acknowledged
//	its outcome                       its receipt       the same receipt, under the same GUID
//
// Its age is judged against bounds on the centre's time, which a boot forgets. It is sent only if it is surely
// young enough, is expired only if it is surely too old, and otherwise waits. The outlet is given the limit on its own
// monotonic clock, ends MQTT's resend at it, and resets a connection that still holds the bytes.
//
// A ledger that is missing, is a copy (place_linux.go), is behind its boot mark (bootmark.go), or lacks a start (starts.go)
// or a receipt (audit.go) that the centre has, is in doubt. What the topic held before this run is then not delivered,
// and gets the receipt unknown if it has had none. The same holds for any other ledger (doubt.go), unless its boot mark
// vouches for it, or for an upstream topic a clean stop or the cluster's seniority (seniority.go).
//
// A local topic's position in broker/progress follows the ledger, and keeps every command that it may have to read again.
//
// In a cluster the leader of ferry-receipts runs a downlink, and the leader of each partition that of a local topic.
// The ledger is in the cluster's state, so only one runner can hand over. It reaches the devices of the other nodes
// through their outlets (remote.go). Desired state for the built-in broker is run by every node for itself.
//
// Locks are taken in this order: downlink.mu, or one of runner.feeding and upstreamFeed.auditing, which are held across I/O,
// or remotePort.mu; then runner.mu or wire.mu; then seniority.mu.
// Outlets take runner.mu and wire.mu under their own locks, so neither is held across a call to one.
package downlink

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cespare/xxhash/v2"

	"ferry/bridge/outlet"
	"ferry/broker"
	"ferry/broker/progress"
	"ferry/internal/clock"
	"ferry/internal/memory"
	"ferry/storage"
)

const (
	statePrefix = "downlink/"
	// superviseEvery also bounds how long a new local topic can have gone unnoticed.
	superviseEvery = time.Second
)

// downlink is one entry of the configuration, and its runners on this node.
type downlink struct {
	rules
	topic  string
	set    *Set
	broker *broker.Broker
	log    *slog.Logger
	outlet outlet.Outlet
	memory *memory.Quota
	began  time.Duration // monotonic
	last   atomic.Pointer[Receipt]
	stop   func() // returns once its runners have ended
	// session has the positions that keep a local topic's commands from retention.
	session *progress.Session

	mu      sync.Mutex
	runners []*runner
	past    Counts // of those that have ended
	problem string
}

// role is the right to run a downlink, or one partition of a local topic.
type role struct {
	partition *broker.Partition // whose leader has it; for a local topic also what is read
	epoch     int32
}

// onEachNode says that every node keeps the retained messages of its own broker.
func (d *downlink) onEachNode() bool { return d.Retain && d.Source == "" }

func (d *downlink) service() string { return statePrefix + d.Name }

func (d *downlink) ensureReceipts(ctx context.Context) (*broker.Topic, error) {
	if t := d.broker.Topic(broker.TopicReceipts); t != nil {
		return t, nil
	}
	t, err := d.broker.CreateTopic(ctx, broker.TopicSpec{
		Name: broker.TopicReceipts, Partitions: 1, ReplicationFactor: broker.AutoReplication, Settings: map[string]string{"cleanup.policy": "delete"},
	})
	if raced := d.broker.Topic(broker.TopicReceipts); errors.Is(err, broker.ErrTopicExists) && raced != nil {
		return raced, nil
	}
	return t, err
}

// roles returns those that this node has now.
func (d *downlink) roles(ctx context.Context) (roles []role, err error) {
	ctx, cancel := context.WithTimeout(ctx, 5*superviseEvery)
	defer cancel()
	topic, err := d.ensureReceipts(ctx)
	if err == nil && d.Mirror == "" {
		topic, err = d.broker.EnsureTopic(ctx, d.topic)
	}
	if err != nil {
		return nil, fmt.Errorf("its topics cannot be created: %w", err)
	}
	partitions := topic.Partitions()
	if d.Mirror != "" {
		partitions = partitions[:1]
	}
	for _, p := range partitions {
		if epoch, leads := p.Leadership(); d.onEachNode() {
			roles = append(roles, role{partition: p})
		} else if leads {
			roles = append(roles, role{p, epoch})
		}
	}
	return roles, nil
}

// findOrigins notes, for each new partition of a local topic, a moment at which it did not exist. That is never for those of the start.
func (d *downlink) findOrigins(known map[*broker.Partition]time.Duration, lastLook time.Duration) map[*broker.Partition]time.Duration {
	origins := map[*broker.Partition]time.Duration{}
	if topic := d.broker.Topic(d.topic); topic != nil && d.Mirror == "" {
		for _, p := range topic.Partitions() {
			origin, seen := known[p]
			if !seen {
				origin = lastLook
				d.endAtStart(p) // a follower notes it too
			}
			origins[p] = origin
		}
	}
	return origins
}

// supervise keeps a runner going for each role.
func (d *downlink) supervise(ctx context.Context, origins map[*broker.Partition]time.Duration) {
	type job struct {
		stop func()
		done chan struct{}
	}
	jobs, changed := map[role]job{}, make(chan struct{}, 1)
	defer d.broker.NotifyTopics(changed)()
	timer := time.NewTimer(clock.OnBeat(superviseEvery))
	defer timer.Stop()
	for lastLook := d.broker.Clock().Mono(); ; {
		now := d.broker.Clock().Mono()
		roles, err := d.roles(ctx)
		origins, lastLook = d.findOrigins(origins, lastLook), now
		if ctx.Err() != nil {
			roles = nil
		} else if len(roles) == 0 {
			d.setProblem(err)
		}
		for held, j := range jobs {
			if !slices.Contains(roles, held) {
				j.stop()
				<-j.done
				delete(jobs, held)
			}
		}
		for _, wanted := range roles {
			if _, running := jobs[wanted]; !running {
				running, stop := context.WithCancel(ctx)
				j, origin := job{stop, make(chan struct{})}, origins[wanted.partition]
				jobs[wanted] = j
				go func() {
					defer close(j.done)
					d.keepRunning(running, wanted, origin)
				}()
			}
		}
		if ctx.Err() != nil && len(jobs) == 0 {
			return
		}
		select {
		case <-changed:
		case <-timer.C:
			timer.Reset(clock.OnBeat(superviseEvery))
		case <-ctx.Done():
		}
	}
}

func (d *downlink) setProblem(err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.problem = ""
	if err != nil {
		d.problem = err.Error()
		d.log.Warn("a downlink cannot run", "cause", d.problem)
	}
}

func (d *downlink) keepRunning(ctx context.Context, held role, origin time.Duration) {
	for ctx.Err() == nil {
		r, err := d.newRunner(held)
		if err == nil {
			d.setProblem(nil)
			feed := newUpstreamFeed(r).run
			if d.Mirror == "" {
				feed = func(ctx context.Context) { r.readLocal(ctx, origin) }
			}
			d.enlist(r)
			err = r.run(ctx, feed)
			d.retire(r)
		}
		if err != nil && !errors.Is(err, broker.ErrNotLeader) {
			d.setProblem(err)
		}
		clock.Sleep(ctx, retryPause)
	}
}

func (d *downlink) newRunner(held role) (*runner, error) {
	r := &runner{
		downlink: d, role: held, state: d.broker.State(), prefix: statePrefix + d.Name + "/up/",
		work: make(chan struct{}, 1), room: make(chan struct{}, 1), receiptsDue: make(chan struct{}, 1),
	}
	maxBytes := int(d.memory.Limit())
	if d.Mirror == "" {
		r.prefix = fmt.Sprintf("%s%s/%d/", statePrefix, d.Name, held.partition.Index())
		maxBytes /= len(held.partition.Topic().Partitions())
	}
	if !d.onEachNode() {
		r.state = d.broker.SharedState(broker.Role{Partition: held.partition, Epoch: held.epoch})
	}
	r.onCard = r.state == d.broker.State()
	var folder uint64
	if r.onCard {
		mark, err := r.state.Get(storage.CopyKey)
		if err != nil {
			return nil, err
		}
		folder = xxhash.Sum64String(string(mark) + d.set.options.Place)
	}
	recovery := d.broker.Recovery()
	r.table = newTable(&d.rules, maxBytes, folder, r.onCard && (recovery.JournalDamaged || recovery.StateLost))
	err := r.state.Scan(r.prefix, func(key string, value []byte) error {
		r.table.load(key[len(r.prefix):], value)
		return nil
	})
	if r.onCard && !d.Retain {
		r.mark = bootMark(fmt.Sprintf("%s%x", d.set.marksOf(d.Name), xxhash.Sum64String(r.prefix)))
		r.table.compareMark(r.mark.read())
	}
	r.table.resume(r.now())
	if r.onCard { // nobody else has had this ledger meanwhile
		r.table.blindAt = d.began
	}
	return r, err
}

func (d *downlink) enlist(r *runner) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.runners = append(d.runners, r)
}

func (d *downlink) retire(r *runner) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.runners = slices.DeleteFunc(d.runners, func(other *runner) bool { return other == r })
	r.mu.Lock()
	defer r.mu.Unlock()
	d.past.merge(r.table.counts)
}

func (d *downlink) openPorts(listener outlet.Listener) []outlet.Port {
	ports := []outlet.Port{d.outlet.Open(listener)}
	if d.onEachNode() {
		return ports
	}
	peers := d.broker.Peers()
	for _, node := range peers.IDs() {
		ports = append(ports, openRemote(peers, node, d.service(), listener, d.set.seniority))
	}
	return ports
}

// nowhere is the outlet of a node that has no MQTT listener, or not that source.
type nowhere struct{}

func (nowhere) Open(outlet.Listener) outlet.Port                { return nowhere{} }
func (nowhere) Expect(context.Context, []*outlet.Message) error { return nil }
func (nowhere) Hand([]outlet.Handover)                          {}
func (nowhere) Withdraw(uint64)                                 {}
func (nowhere) Close()                                          {}

func (nowhere) Look(_ context.Context, topics []string) (outlet.View, error) {
	return outlet.View{Subscribers: make([][]outlet.Subscriber, len(topics))}, nil
}
