package kafka_test

import (
	"context"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"ferry/broker"
	kt "ferry/broker/kafka/kafkatest"
)

const groupSession = 6 * time.Second

// flock follows which consumer of a group owns which partition of the topic "work".
type flock struct {
	t      *testing.T
	server *kt.Server
	admin  *kadm.Client

	mu      sync.Mutex
	owners  map[int32]string
	revoked map[string]int
}

func newFlock(t *testing.T, options ...func(*kt.Config)) *flock {
	server := kt.Start(t, options...)
	if _, err := server.Broker.CreateTopic(t.Context(), broker.TopicSpec{Name: "work", Partitions: 4}); err != nil {
		t.Fatal(err)
	}
	return &flock{t: t, server: server, admin: kadm.NewClient(server.Client()), owners: map[int32]string{}, revoked: map[string]int{}}
}

func (f *flock) join(name string, options ...kgo.Opt) *kgo.Client {
	release := func(_ context.Context, _ *kgo.Client, partitions map[string][]int32) {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.revoked[name] += len(partitions["work"])
		maps.DeleteFunc(f.owners, func(p int32, owner string) bool { return owner == name && slices.Contains(partitions["work"], p) })
	}
	take := func(_ context.Context, _ *kgo.Client, partitions map[string][]int32) {
		f.mu.Lock()
		defer f.mu.Unlock()
		for _, p := range partitions["work"] {
			if owner, taken := f.owners[p]; taken {
				f.t.Errorf("%s was given partition %d, which %s still has", name, p, owner)
			}
			f.owners[p] = name
		}
	}
	return f.server.Client(append([]kgo.Opt{
		kgo.ClientID(name), kgo.ConsumerGroup("g"), kgo.ConsumeTopics("work"), kgo.DisableAutoCommit(),
		kgo.SessionTimeout(groupSession), kgo.HeartbeatInterval(20 * time.Millisecond), kgo.FetchMaxWait(50 * time.Millisecond),
		kgo.RetryBackoffFn(func(int) time.Duration { return 10 * time.Millisecond }), kgo.MetadataMinAge(10 * time.Millisecond),
		kgo.OnPartitionsAssigned(take), kgo.OnPartitionsRevoked(release), kgo.OnPartitionsLost(release),
	}, options...)...)
}

// await waits until the owners of the partitions, sorted, are as wanted. It calls tick meanwhile.
func (f *flock) await(want string, tick ...func()) {
	f.t.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(5 * time.Millisecond) {
		f.mu.Lock()
		got := strings.Join(slices.Sorted(maps.Values(f.owners)), "")
		f.mu.Unlock()
		if got == want {
			return
		}
		if time.Now().After(deadline) {
			f.t.Fatalf("the partitions belong to %q, want %q", got, want)
		}
		for _, fn := range tick {
			fn()
		}
	}
}

func (f *flock) revokedFrom(name string) int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.revoked[name]
}

func (f *flock) produce(round string) {
	f.t.Helper()
	producer := f.server.Client(kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ProducerLinger(0))
	for p := range int32(4) {
		if err := producer.ProduceSync(f.t.Context(), &kgo.Record{Topic: "work", Partition: p, Value: []byte(round)}).FirstErr(); err != nil {
			f.t.Fatal(err)
		}
	}
}

// consume requires one record of the round from each partition, and commits them.
func (f *flock) consume(consumer *kgo.Client, round string) {
	f.t.Helper()
	ctx, cancel := context.WithTimeout(f.t.Context(), time.Minute)
	defer cancel()
	got := ""
	for len(got) < 4*len(round) && ctx.Err() == nil {
		consumer.PollFetches(ctx).EachRecord(func(r *kgo.Record) { got += string(r.Value) })
	}
	same(f.t, "records", got, strings.Repeat(round, 4))
	if err := consumer.CommitUncommittedOffsets(ctx); err != nil {
		f.t.Fatal(err)
	}
}

func TestGroupSharesPartitions(t *testing.T) {
	for name, test := range map[string]struct {
		balancer kgo.GroupBalancer
		revoked  int
	}{"eager": {kgo.RangeBalancer(), 4}, "cooperative": {kgo.CooperativeStickyBalancer(), 2}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFlock(t)
			f.join("a", kgo.Balancers(test.balancer))
			f.await("aaaa")
			b := f.join("b", kgo.Balancers(test.balancer))
			f.await("aabb")
			same(t, "partitions taken from the first member", f.revokedFrom("a"), test.revoked)
			b.Close()
			f.await("aaaa")
		})
	}
}

func TestSurvivorTakesOverFromAMemberThatDied(t *testing.T) {
	t.Parallel()
	f := newFlock(t)
	f.join("a", kgo.SessionTimeout(30*time.Minute))
	dying := f.join("b", kgo.InstanceID("b"))
	f.await("aabb")
	dying.Close() // a static member says no goodbye
	f.await("aa")
	f.await("aaaa", func() { f.server.Broker.Clock.Advance(groupSession / 10) })
}

func TestStaticMemberComesBackWithoutARebalance(t *testing.T) {
	t.Parallel()
	f := newFlock(t)
	leader := f.join("a", kgo.InstanceID("a"), kgo.Balancers(kgo.RangeBalancer()))
	f.await("aaaa")
	follower := f.join("b", kgo.InstanceID("b"), kgo.Balancers(kgo.RangeBalancer()))
	f.await("aabb")
	_, generation := follower.GroupMetadata()
	leader.Close()
	f.await("bb")
	leader = f.join("a", kgo.InstanceID("a"), kgo.Balancers(kgo.RangeBalancer()))
	f.await("aabb")
	_, after := leader.GroupMetadata()
	same(t, "generation", after, generation)
	same(t, "partitions taken from the other member", f.revokedFrom("b"), 0)
}

func TestGroupCarriesOnAcrossRestarts(t *testing.T) {
	t.Parallel()
	f := newFlock(t)
	// kgo joins again of its own accord when a dial is refused, so its dials wait for the restart.
	var restarting sync.Mutex
	consumer := f.join("a", kgo.SessionTimeout(time.Minute), kgo.Dialer(func(ctx context.Context, network, addr string) (net.Conn, error) {
		restarting.Lock()
		defer restarting.Unlock()
		return new(net.Dialer).DialContext(ctx, network, addr)
	}))
	f.produce("1")
	f.consume(consumer, "1")
	before := fmt.Sprint(consumer.GroupMetadata())
	restarting.Lock()
	f.server.Restart()
	restarting.Unlock()
	f.produce("2")
	f.consume(consumer, "2")
	same(t, "member and generation", fmt.Sprint(consumer.GroupMetadata()), before)
	consumer.Close()

	f.server.PowerCut(1)
	f.produce("3")
	f.consume(f.join("a"), "3")
}

func TestGroupsAreIndependent(t *testing.T) {
	t.Parallel()
	f := newFlock(t)
	f.produce("1")
	f.consume(f.join("a"), "1")
	f.consume(f.server.Client(kgo.ConsumerGroup("other"), kgo.ConsumeTopics("work")), "1")
	lags, err := f.admin.Lag(t.Context(), "g", "other")
	if err != nil || lags.Error() != nil || len(lags) != 2 || lags["g"].Lag.Total()+lags["other"].Lag.Total() != 0 {
		t.Fatalf("got %+v, %v", lags, err)
	}
}
