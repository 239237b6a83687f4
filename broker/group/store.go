package group

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"ferry/broker"
	"ferry/storage"
	"ferry/storage/state"
)

const (
	// storeTimeout is Kafka's offsets.commit.timeout.ms.
	storeTimeout = 5 * time.Second
	// longestRide is how long a client waits for others' commit, whatever commit_interval is.
	longestRide = time.Second
	retryDelay  = time.Second
)

func (c *Coordinator) load(s settings) error {
	if c.broker.Clustered() {
		// What is loaded may include pending writes of this same epoch, which a commit that changes nothing must wait for.
		barrier, err := c.state.Write(context.Background())
		if err = cmp.Or(err, c.resumeTime()); err != nil {
			return err
		}
		c.last = barrier
		c.outcomes.add(barrier)
	}
	c.machine = newMachine(s, c.now())
	topicName := func(id [16]byte) (string, bool) {
		if topic := c.broker.TopicByID(id); topic != nil {
			return topic.Name(), true
		}
		return "", false
	}
	mayLog := throttle(5)
	return c.state.Scan(keyPrefix, func(key string, value []byte) error {
		if err := c.machine.load(key, value, topicName); err != nil && mayLog() {
			c.log.Error("dropped an unreadable entry of a consumer group", "key", key, "error", err)
		}
		return nil
	})
}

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
			c.step(func(m *machine) { m.dropDeletedTopics(c.locate) })
		case <-c.changed:
		case <-retry:
		}
		if _, err := c.write(ctx); err != nil {
			retry = time.After(retryDelay)
		}
	}
}

// store waits until every change so far is durable. Without a pacer it hurries.
func (c *Coordinator) store(ctx context.Context, pacer *broker.Pacer) error {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	commit, err := c.write(ctx)
	if err == nil && commit != nil {
		err = await(ctx, commit, pacer)
		err = cmp.Or(c.outcomes.failure(), err)
	}
	switch {
	case errors.Is(err, broker.ErrNotLeader):
		return kerr.NotCoordinator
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

// write hands the unsaved changes to the broker. It returns the commit that
// holds the newest change ever written, or nil if there was none.
func (c *Coordinator) write(ctx context.Context) (*broker.Commit, error) {
	select {
	case c.writing <- struct{}{}:
		defer func() { <-c.writing }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	for ops := c.takeUnsaved(); len(ops) > 0; {
		n := fitting(ops, c.state.MaxWrite())
		commit, err := c.state.Write(ctx, ops[:n]...)
		if err != nil {
			c.putBack(ops)
			return nil, err
		}
		c.outcomes.add(commit)
		c.last, ops = commit, ops[n:]
	}
	return c.last, nil
}

func (c *Coordinator) takeUnsaved() []state.Op {
	c.mu.Lock()
	defer c.mu.Unlock()
	unsaved := c.machine.unsaved
	if len(unsaved) == 0 {
		return nil
	}
	c.machine.unsaved = map[string][]byte{}
	ops := make([]state.Op, 0, len(unsaved))
	for _, key := range slices.Sorted(maps.Keys(unsaved)) {
		ops = append(ops, state.Op{Key: key, Value: unsaved[key]})
	}
	return ops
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

// fitting counts the leading ops that fit in one write, which is at least one.
func fitting(ops []state.Op, room int) int {
	for i, op := range ops {
		if room -= storage.OpsSize(op); room < 0 {
			return max(i, 1)
		}
	}
	return len(ops)
}

// outcomes watches the writes, which finish in order. In a cluster one can fail
// although the next succeeds, and memory is then ahead of the store for good.
type outcomes struct {
	spoiled chan<- struct{}

	mu   sync.Mutex
	open []*broker.Commit
	err  error
}

func (o *outcomes) add(commit *broker.Commit) {
	_ = o.failure() // forgets those that are done
	o.mu.Lock()
	defer o.mu.Unlock()
	if !slices.Contains(o.open, commit) {
		o.open = append(o.open, commit)
	}
}

// failure returns the error of the first write that has failed, if any.
func (o *outcomes) failure() error {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.open = slices.DeleteFunc(o.open, func(commit *broker.Commit) bool {
		select {
		case <-commit.Done():
		default:
			return false
		}
		if o.err == nil && commit.Err() != nil {
			o.err = commit.Err()
			select {
			case o.spoiled <- struct{}{}:
			default:
			}
		}
		return true
	})
	return o.err
}
