//go:build interop

package clients

import (
	"context"
	"fmt"
	"os"

	"github.com/twmb/franz-go/pkg/kgo"
)

// expectGapsOfRepeatsToBeRead has a member read batches that lack their first, middle and last
// records, while they end the log and once more follows.
func expectGapsOfRepeatsToBeRead(b *broker, m *member) {
	if os.Getenv("FERRY_REFERENCE") != "" {
		return // Kafka stores repeats
	}
	originals := b.addWithGUIDs("first", "middle", "last")
	m.expect("reading records with GUIDs", originals)
	var kept []record
	for i, r := range b.addWithGUIDs("first", "one", "middle", "two", "last") {
		if i/partitions%2 == 1 {
			kept = append(kept, r)
		}
	}
	if one, two := kept[0], kept[partitions]; two.offset != one.offset+2 {
		b.t.Fatalf("%v and %v have no gap between them", one, two)
	}
	m.expect("reading batches without their repeats", kept)
	m.expect("going on after the repeats", b.addRound("after"))
}

// addWithGUIDs sends each partition one batch, with a record for each name.
func (b *broker) addWithGUIDs(names ...string) []record {
	var sent []*kgo.Record
	for _, name := range names {
		for p := range int32(partitions) {
			guid := fmt.Append(nil, name, "-", p)
			sent = append(sent, &kgo.Record{
				Topic: topic, Partition: p, Key: guid, Value: guid, Headers: []kgo.RecordHeader{{Key: "ferry-guid", Value: guid}},
			})
		}
	}
	failure := make(chan error, len(sent))
	b.must(b.with(func(ctx context.Context, client *kgo.Client) error {
		for _, r := range sent {
			client.Produce(ctx, r, func(_ *kgo.Record, err error) { failure <- err })
		}
		return client.Flush(ctx)
	}, kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ManualFlushing()))
	for range sent {
		b.must(<-failure)
	}
	return simplify(sent)
}
