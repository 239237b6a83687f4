package device

import (
	"context"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
)

// ReadAll calls fn with every record that the topics hold now, each partition
// in order. With no topics it reads all of them.
func ReadAll(t testing.TB, addr string, fn func(*kgo.Record), topics ...string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	ends := unreadEnds(ctx, t, addr, topics)
	starts := map[string]map[int32]kgo.Offset{}
	for p := range ends {
		if starts[p.topic] == nil {
			starts[p.topic] = map[int32]kgo.Offset{}
		}
		starts[p.topic][p.index] = kgo.NewOffset().AtStart()
	}
	client := dial(t, addr, kgo.ConsumePartitions(starts), kgo.FetchMaxWait(100*time.Millisecond))
	defer client.Close()
	for len(ends) > 0 {
		fetches := client.PollFetches(ctx)
		if err := fetches.Err(); err != nil {
			t.Fatalf("reading, with these ends not reached: %v: %v", ends, err)
		}
		fetches.EachRecord(func(r *kgo.Record) {
			p := partition{r.Topic, r.Partition}
			if r.Offset < ends[p] {
				fn(r)
			}
			if r.Offset+1 >= ends[p] {
				delete(ends, p)
			}
		})
	}
}

type partition struct {
	topic string
	index int32
}

// unreadEnds returns the end offset of each partition that is not empty.
func unreadEnds(ctx context.Context, t testing.TB, addr string, topics []string) map[partition]int64 {
	t.Helper()
	admin := kadm.NewClient(dial(t, addr))
	defer admin.Close()
	must := func(offsets kadm.ListedOffsets, err error) kadm.ListedOffsets {
		t.Helper()
		if err != nil || offsets.Error() != nil {
			t.Fatalf("listing offsets: %v, %v", err, offsets.Error())
		}
		return offsets
	}
	starts, ends := must(admin.ListStartOffsets(ctx, topics...)), map[partition]int64{}
	must(admin.ListEndOffsets(ctx, topics...)).Each(func(end kadm.ListedOffset) {
		if start, _ := starts.Lookup(end.Topic, end.Partition); start.Offset < end.Offset {
			ends[partition{end.Topic, end.Partition}] = end.Offset
		}
	})
	return ends
}

func dial(t testing.TB, addr string, options ...kgo.Opt) *kgo.Client {
	t.Helper()
	client, err := kgo.NewClient(append(options, kgo.SeedBrokers(addr))...)
	if err != nil {
		t.Fatal(err)
	}
	return client
}
