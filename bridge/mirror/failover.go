package mirror

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"ferry/broker"
)

const (
	// orderPoll is how often a partition looks whether other nodes have sent what must go before its records.
	orderPoll = 250 * time.Millisecond
	// quorumPatience is how long a send waits for the cluster before it says so.
	quorumPatience = 3 * time.Second
)

var (
	errNoQuorum        = errors.New("the cluster has no quorum, so sends cannot be recorded")
	errSpansPartitions = errors.New("it was begun before the cluster, across several partitions")
	errTailLost        = errors.New("the log has lost some of its records")
)

func sharedIntentKey(mirror string, p *broker.Partition) string {
	return statePrefix(mirror) + intentKeys + p.Topic().Name() + "/p" + strconv.Itoa(int(p.Index()))
}

// takeOverPartitions adds a feed for each partition that this node has come to lead.
func (m *mirror) takeOverPartitions() {
	fed := map[*broker.Partition]bool{}
	for _, f := range m.feeds {
		fed[f.lanes[0].partition] = true
	}
	for _, topic := range m.broker.Topics() {
		if !m.hold.Covers(topic) {
			continue
		}
		for _, p := range topic.Partitions() {
			if fed[p] {
				continue
			}
			if lease := m.hold.Lease(p); lease != nil {
				m.takeOver(p, lease)
			}
		}
	}
}

// takeOver goes on where the last leader stopped, as a single node does after a crash.
func (m *mirror) takeOver(p *broker.Partition, lease *broker.Lease) {
	f := m.addFeed(p.Topic(), lease)
	f.lanes = []*lane{{partition: p, unwatch: p.Notify(m.wake)}}
	f.ctx, f.release = context.WithCancel(m.ctx)
	f.ledger = newLedger(m.broker, m.hold)
	f.ledger.lease = lease
	m.feeds = append(m.feeds, f)
	if err := m.inheritFlight(f, p); err != nil {
		m.noteLostIntent(f.topic.Name(), err)
		f.ledger.stage(m.intentKey(f, 0), nil)
	}
	m.workers.Go(func() {
		f.ledger.writeLazily(f.ctx)
		f.release()
		signal(m.topics) // if this node still leads, it takes over afresh
	})
	signal(m.wake)
}

func (m *mirror) inheritFlight(f *feed, p *broker.Partition) error {
	key := m.intentKey(f, 0)
	end, shared := f.lease.Inherited()
	value, err := f.lease.State().Get(key)
	if !shared {
		value, err = m.intentBeforeCluster(p)
	}
	if err != nil || value == nil {
		return err
	}
	resumed, err := m.resume(f, key, value)
	switch {
	case err != nil:
		return err
	case len(resumed.spans) != 1 || resumed.spans[0].partition != p.Index():
		return errBadIntent
	case resumed.spans[0].to > end:
		return errTailLost
	case !shared:
		resumed.staged = nil
		resumed.stage()
	}
	f.slot(0).flight = resumed
	return nil
}

// intentBeforeCluster returns what this node was sending of p when it was a single one.
func (m *mirror) intentBeforeCluster(p *broker.Partition) (found []byte, err error) {
	err = m.broker.State().Scan(m.prefix+intentKeys+p.Topic().Name()+"/", func(_ string, value []byte) error {
		in, err := decodeIntent(value)
		switch {
		case err != nil:
			return err
		case !slices.ContainsFunc(in.spans, func(s span) bool { return s.partition == p.Index() }):
		case len(in.spans) > 1:
			return errSpansPartitions
		default:
			found = slices.Clone(value)
		}
		return nil
	})
	return found, err
}

// owed returns the spans that a feed may send now, and how many partitions the topic had when they were written.
func (r *round) owed(f *feed) ([]span, int32) {
	if f.lease == nil {
		return f.owed(r.hold)
	}
	l := f.lanes[0]
	owed := f.lease.Owed(l.position)
	if l.position = owed.From; owed.Stale {
		f.ledger.flushSoon()
	}
	if owed.Waiting {
		r.waits(r.now.Add(orderPoll))
	}
	if owed.To == owed.From {
		return nil, owed.Partitions
	}
	return []span{{l.partition.Index(), owed.From, owed.To}}, owed.Partitions
}

// recordShared commits the intent to the cluster. It does so even for a repeat, and has no way
// round a failure, so that a leader which has been deposed without knowing it sends nothing.
func (s *step) recordShared(ctx context.Context) error {
	s.staged = nil
	s.stage()
	began := time.Now()
	bounded, cancel := context.WithTimeout(ctx, quorumPatience)
	defer cancel()
	err := s.feed.ledger.commit(bounded, s.more)
	if errors.Is(err, context.DeadlineExceeded) { // a retry would only queue another write behind this one
		s.m.noteNoQuorum(s.target, began)
		err = s.feed.ledger.commit(ctx, s.more)
	}
	if err != nil {
		return fmt.Errorf("a send cannot be recorded in the cluster: %w", err)
	}
	return nil
}

// noteNoQuorum names what a step waits for, which had reached upstream at the given time.
func (m *mirror) noteNoQuorum(t *target, reached time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.linkWorks(reached)
	t.problem = errNoQuorum
	t.reported = m.notices.warn("a topic's records wait on disk", errNoQuorum, "topic", t.name) || t.reported
}

// commitLeases stores the position in every partition that this node still leads.
func (m *mirror) commitLeases(ctx context.Context) (err error) {
	led := slices.DeleteFunc(slices.Clone(m.feeds), func(f *feed) bool { return f.lease == nil || !f.lease.Valid() })
	for _, f := range led {
		_, _ = f.ledger.write(ctx) // so that they share their syncs; what fails stays staged
	}
	for _, f := range led {
		if failure := f.ledger.commit(ctx, true); !errors.Is(failure, broker.ErrNotLeader) {
			err = cmp.Or(err, failure)
		}
	}
	return err
}

// ledgerFor returns where the progress through a partition of dead letters is kept.
func (m *mirror) ledgerFor(p *broker.Partition) (*ledger, error) {
	if !m.broker.Clustered() {
		return m.ledger, nil
	}
	l := newLedger(m.broker, m.hold)
	if l.lease = m.hold.Lease(p); l.lease != nil {
		return l, nil
	}
	if leader := p.Placement().Leader; leader != broker.NoNode && leader != m.broker.NodeID() {
		return nil, fmt.Errorf("node %d leads %s, so run the resend there", leader, broker.TopicDeadLetters)
	}
	return nil, fmt.Errorf("%s has no leader now; try again", broker.TopicDeadLetters)
}

// forgetShared deletes what the cluster keeps for a mirror in the partitions that this node leads.
func (s *Set) forgetShared(ctx context.Context, hold *broker.Hold) error {
	for _, topic := range s.broker.Topics() {
		for _, p := range topic.Partitions() {
			lease := hold.Lease(p)
			if lease == nil {
				continue
			}
			keys := []string{sharedIntentKey(hold.Name(), p)}
			var err error
			if topic.Name() == broker.TopicDeadLetters {
				err = lease.State().Scan(statePrefix(hold.Name())+resendKeys, func(key string, _ []byte) error {
					keys = append(keys, key)
					return nil
				})
			}
			if err = cmp.Or(err, lease.Forget(ctx, keys...)); err != nil {
				return err
			}
		}
	}
	return nil
}
