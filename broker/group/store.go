package group

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"ferry/broker"
	"ferry/internal/wake"
	"ferry/storage"
	"ferry/storage/state"
)

const (
	// storeTimeout is Kafka's offsets.commit.timeout.ms.
	storeTimeout = 5 * time.Second
	// longestRide is how long a client waits for others' commit, whatever commit_interval is.
	longestRide = time.Second
	retryDelay  = time.Second
	// everyRound stands for all changes so far.
	everyRound = math.MaxUint64
)

func (c *Coordinator) load(s settings) error {
	if c.broker.Clustered() {
		// What is loaded may include pending writes of this same epoch, which a commit that changes nothing must wait for.
		barrier, err := c.state.Write(context.Background())
		if err = cmp.Or(err, c.resumeTime()); err != nil {
			return err
		}
		c.outcomes.add(barrier, 0)
		c.opening = barrier
	}
	c.machine = newMachine(s, c.now())
	topicName := func(id [16]byte) (string, bool) {
		if topic := c.broker.TopicByID(id); topic != nil {
			return topic.Name(), true
		}
		return "", false
	}
	defer c.machine.resumeConsumers()
	return c.state.Scan(keyPrefix, func(key string, value []byte) error {
		if err := c.machine.load(key, value, topicName); err != nil {
			c.log.Error("dropped an unreadable entry of a consumer group", "key", key, "error", err)
		}
		return nil
	})
}

// confirmed reports whether the cluster has taken a write of this term. A node that is back in touch
// may begin a term that is already over, and would answer with offsets that have since moved on.
func (c *Coordinator) confirmed() bool { return c.opening.Ended() && c.opening.Err() == nil }

// resumeTime goes on from the latest time that an earlier coordinator stored.
// By this node's own uptime, which may be years more, every offset could look expired.
func (c *Coordinator) resumeTime() error {
	var latest time.Duration
	err := c.state.Scan(keyPrefix, func(key string, value []byte) error {
		latest = max(latest, storedAt(key, value))
		return nil
	})
	c.skew = latest - c.broker.Uptime()
	return err
}

// run stores the changes that no client waits for.
func (c *Coordinator) run(ctx context.Context, topicsChanged <-chan struct{}) {
	var retry <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-topicsChanged:
			c.step(func(m *machine) { m.topicsChanged(c.locate) })
		case <-c.changed:
		case <-retry:
		}
		if err := c.write(ctx); err != nil {
			retry = time.After(retryDelay)
		}
	}
}

// store waits until the changes up to a round are durable. Without a pacer it hurries.
func (c *Coordinator) store(ctx context.Context, round uint64, pacer *broker.Pacer) error {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	err := c.write(ctx)
	if err == nil {
		err = await(ctx, c.outcomes.holding(round), pacer)
		err = cmp.Or(c.outcomes.failure(), err)
	}
	cause, explained := errors.AsType[*kerr.Error](context.Cause(ctx))
	switch {
	case errors.Is(err, broker.ErrNotLeader):
		return kerr.NotCoordinator
	case errors.Is(err, context.Canceled) && explained:
		return cause
	case err != nil:
		return kerr.CoordinatorNotAvailable // which every client retries
	}
	return nil
}

func await(ctx context.Context, commit *broker.Commit, pacer *broker.Pacer) error {
	if pacer != nil {
		defer pacer.Acked()
	}
	select {
	case <-commit.Done():
		return commit.Err()
	default:
	}
	if pacer != nil {
		pacer.Sent(commit, 1)
		defer time.AfterFunc(longestRide, func() { commit.Hurry(1) }).Stop()
	} else {
		commit.Hurry(1)
	}
	return commit.Wait(ctx)
}

// write hands the unsaved changes to the broker.
func (c *Coordinator) write(ctx context.Context) error {
	select {
	case c.writing <- struct{}{}:
		defer func() { <-c.writing }()
	case <-ctx.Done():
		return ctx.Err()
	}
	ops, round := c.takeUnsaved()
	for step := range storage.Steps(c.state, ops) {
		commit, err := c.state.Write(ctx, step...)
		if err != nil {
			c.putBack(ops)
			return err
		}
		c.outcomes.add(commit, c.written+1)
		ops = ops[len(step):]
	}
	c.written = round
	return nil
}

func (c *Coordinator) takeUnsaved() (ops []state.Op, round uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	unsaved := c.machine.unsaved
	if len(unsaved) == 0 {
		return nil, c.machine.round
	}
	c.machine.round++
	c.machine.unsaved = map[string][]byte{}
	ops = make([]state.Op, 0, len(unsaved))
	for _, key := range slices.Sorted(maps.Keys(unsaved)) {
		ops = append(ops, state.Op{Key: key, Value: unsaved[key]})
	}
	return ops, c.machine.round
}

func (c *Coordinator) putBack(ops []state.Op) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, op := range ops {
		if _, newer := c.machine.unsaved[op.Key]; !newer {
			c.machine.unsaved[op.Key] = op.Value
		}
	}
}

// outcomes watches the writes, which finish in order. In a cluster one can fail
// although the next succeeds, and memory is then ahead of the store for good.
type outcomes struct {
	spoiled chan<- struct{}

	mu   sync.Mutex
	open []openWrite
	err  error
}

type openWrite struct {
	commit     *broker.Commit
	firstRound uint64 // it holds nothing of earlier ones
}

func (o *outcomes) add(commit *broker.Commit, firstRound uint64) {
	_ = o.failure() // forgets those that are done
	o.mu.Lock()
	defer o.mu.Unlock()
	if !slices.ContainsFunc(o.open, func(w openWrite) bool { return w.commit == commit }) {
		o.open = append(o.open, openWrite{commit, firstRound})
	}
}

// holding returns the commit that makes a round durable, with all before it. The round must have been written.
func (o *outcomes) holding(round uint64) *broker.Commit {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, w := range slices.Backward(o.open) {
		if w.firstRound <= round {
			return w.commit
		}
	}
	return storage.Finished
}

// failure returns the error of the first write that has failed, if any.
func (o *outcomes) failure() error {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.open = slices.DeleteFunc(o.open, func(w openWrite) bool {
		commit := w.commit
		if !commit.Ended() {
			return false
		}
		if o.err == nil && commit.Err() != nil {
			o.err = commit.Err()
			wake.Signal(o.spoiled)
		}
		return true
	})
	return o.err
}
