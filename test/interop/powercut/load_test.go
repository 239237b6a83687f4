//go:build interop

// Package powercut runs the real binary on a real ext4 that loses power or fills up.
package powercut

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"ferry/test/device"
	"ferry/test/gateway"
)

// ledger counts the acknowledged messages of each sender. A sender has one
// key, and numbers its messages from zero.
type ledger struct {
	mu    sync.Mutex
	acked map[string]int
}

func (l *ledger) ack(sender string, number int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.acked == nil {
		l.acked = map[string]int{}
	}
	l.acked[sender] = number + 1
}

func (l *ledger) snapshot() map[string]int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return maps.Clone(l.acked)
}

func total(counts map[string]int) (sum int) {
	for _, n := range counts {
		sum += n
	}
	return sum
}

// payload is mostly small, and now and then big enough to fill the journal
// and segments quickly.
func payload(number int) []byte {
	size := 200
	if number%50 == 49 {
		size = 40_000
	}
	value := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(number), byte(number >> 8)}).Read(value)
	copy(value, fmt.Sprint(number, " "))
	return value
}

// publish sends over MQTT, window messages at a time, until ctx ends or the connection does.
func (l *ledger) publish(ctx context.Context, addr, sender string, window int) {
	p, err := device.Connect(addr, sender)
	if err != nil {
		return
	}
	defer p.Close()
	defer context.AfterFunc(ctx, func() { _ = p.Close() })()
	for sent := 0; p.Send(sender, payload(sent)) == nil; sent++ {
		if oldest := sent + 1 - window; oldest >= 0 {
			if p.AwaitAck(time.Hour) != nil {
				return
			}
			l.ack(sender, oldest)
		}
	}
}

// produce sends idempotent Kafka batches to a new topic until ctx ends.
func (l *ledger) produce(ctx context.Context, addr, sender string, batchSize int) {
	client, err := kgo.NewClient(kgo.SeedBrokers(addr), kgo.AllowAutoTopicCreation(),
		kgo.DefaultProduceTopic(sender), kgo.ProducerLinger(0), kgo.MetadataMinAge(20*time.Millisecond))
	if err != nil {
		panic(err) // the options are fixed
	}
	context.AfterFunc(ctx, client.Close)
	for sent := 0; ; sent += batchSize {
		records := make([]*kgo.Record, batchSize)
		for i := range records {
			records[i] = &kgo.Record{Key: []byte(sender), Value: payload(sent + i)}
		}
		if client.ProduceSync(ctx, records...).FirstErr() != nil {
			return
		}
		l.ack(sender, sent+batchSize-1)
	}
}

// verify reads everything back and returns how many records each sender has.
// They must be unchanged, in order, and at least as many as in want.
func verify(t *testing.T, g *gateway.Gateway, want map[string]int) map[string]int {
	t.Helper()
	found := map[string]int{}
	device.ReadAll(t, g.KafkaAddr, func(r *kgo.Record) {
		sender := string(r.Key)
		if !bytes.Equal(r.Value, payload(found[sender])) {
			number, _, _ := bytes.Cut(r.Value, []byte(" "))
			t.Fatalf("%s/%d at %d: want message %d of %q, got %s", r.Topic, r.Partition, r.Offset,
				found[sender], sender, strconv.Quote(fmt.Sprintf("%.200s", number)))
		}
		found[sender]++
	})
	for sender, acked := range want {
		if found[sender] < acked {
			t.Errorf("%s: %d messages were acknowledged and %d are left", sender, acked, found[sender])
		}
	}
	return found
}
