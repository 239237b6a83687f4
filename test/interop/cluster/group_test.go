//go:build interop

package cluster

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"ferry/test/peers"
	"ferry/test/site"
)

const groupName = "readers"

// group is two members that commit after each poll, and a watcher of their committed offsets.
type group struct {
	t       *testing.T
	cancel  context.CancelFunc
	running sync.WaitGroup

	mu sync.Mutex
	// read has every record that a member was given, as its key and value.
	read map[place]string
	// committed has the highest commit that was acknowledged, by a place with no offset.
	committed                  map[place]int64
	commits, fetches, wentBack int
}

func startGroup(t *testing.T, s *site.Site) *group {
	g := &group{t: t, read: map[place]string{}, committed: map[place]int64{}}
	ctx, cancel := context.WithCancel(t.Context())
	g.cancel = cancel
	for range 2 {
		member := s.Client(kgo.ConsumerGroup(groupName), kgo.ConsumeTopics(topics...), kgo.DisableAutoCommit(), kgo.BlockRebalanceOnPoll(),
			kgo.ConsumeResetOffset(kgo.NoResetOffset()), kgo.ConsumeStartOffset(kgo.NewOffset().AtStart()),
			kgo.SessionTimeout(6*time.Second), kgo.HeartbeatInterval(500*time.Millisecond), kgo.FetchMaxWait(time.Second))
		g.running.Go(func() { g.consume(ctx, member) })
	}
	admin := kadm.NewClient(s.Client())
	g.running.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
			g.checkOffsets(ctx, admin)
		}
	})
	t.Cleanup(g.stop)
	return g
}

func (g *group) stop() {
	g.cancel()
	g.running.Wait()
}

func (g *group) consume(ctx context.Context, member *kgo.Client) {
	defer member.AllowRebalance()
	for ; ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
		// A commit that failed is tried again, also if no record follows.
		polling, cancel := context.WithTimeout(ctx, time.Second)
		fetches := member.PollFetches(polling)
		cancel()
		fetches.EachError(func(topic string, partition int32, err error) {
			if _, truncated := errors.AsType[*kgo.ErrDataLoss](err); truncated || errors.Is(err, kerr.OffsetOutOfRange) {
				g.t.Errorf("a member has read what %s-%d no longer has: %v", topic, partition, err)
			}
		})
		fetches.EachRecord(g.note)
		if offsets := member.UncommittedOffsets(); len(offsets) > 0 && member.CommitUncommittedOffsets(ctx) == nil {
			g.noteCommit(offsets)
		}
		member.AllowRebalance()
	}
}

func content(r *kgo.Record) string { return string(r.Key) + " " + string(r.Value) }

func (g *group) note(r *kgo.Record) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if before, again := g.read[placeOf(r)]; again && before != content(r) {
		g.t.Errorf("the group read %s and then %s at %v", before, content(r), placeOf(r))
	}
	g.read[placeOf(r)] = content(r)
}

func (g *group) noteCommit(offsets map[string]map[int32]kgo.EpochOffset) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.commits++
	for topic, partitions := range offsets {
		for partition, at := range partitions {
			p := place{topic: topic, partition: partition}
			g.committed[p] = max(g.committed[p], at.Offset)
		}
	}
}

// checkOffsets demands every commit that was acknowledged before it asked. It returns nil if it got no answer.
func (g *group) checkOffsets(ctx context.Context, admin *kadm.Client) kadm.OffsetResponses {
	g.mu.Lock()
	floor := maps.Clone(g.committed)
	g.mu.Unlock()
	offsets, err := admin.FetchOffsets(ctx, groupName)
	if err != nil || offsets.Error() != nil {
		return nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.fetches++
	for p, least := range floor {
		if got, _ := offsets.Lookup(p.topic, p.partition); got.At < least {
			g.wentBack++
			g.t.Errorf("%s: the committed offset of %s-%d went back from %d to %d", timeOfDay(), p.topic, p.partition, least, got.At)
		}
	}
	return offsets
}

// finish waits until the group has committed the end of each partition, and compares what it has read with the log.
func (g *group) finish(s *site.Site, log []*kgo.Record) {
	g.t.Helper()
	ends, admin := map[place]int64{}, kadm.NewClient(s.Client())
	for _, r := range log {
		ends[place{topic: r.Topic, partition: r.Partition}] = r.Offset + 1
	}
	peers.Eventually(g.t, "the group to commit everything", func() error {
		offsets := g.checkOffsets(g.t.Context(), admin)
		for p, end := range ends {
			if got, _ := offsets.Lookup(p.topic, p.partition); got.At < end {
				return fmt.Errorf("%s-%d is at %d of %d", p.topic, p.partition, got.At, end)
			}
		}
		return nil
	})
	g.stop()
	for _, r := range log {
		if got := g.read[placeOf(r)]; got != content(r) {
			g.t.Errorf("at %v the log has %s, and the group read %q", placeOf(r), content(r), got)
			return
		}
	}
	if len(g.read) != len(log) {
		g.t.Errorf("the group read %d records, and the log has %d", len(g.read), len(log))
	}
}

// awaitCommit waits until one more commit has been acknowledged.
func (g *group) awaitCommit() {
	g.t.Helper()
	commits := func() int {
		g.mu.Lock()
		defer g.mu.Unlock()
		return g.commits
	}
	before := commits()
	peers.Eventually(g.t, "a commit", func() error {
		if commits() == before {
			return errors.New("none was acknowledged")
		}
		return nil
	})
}
