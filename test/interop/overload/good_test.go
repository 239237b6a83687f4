//go:build interop

package overload

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"ferry/broker"
	"ferry/configs"
)

// patience is how long a good client may take. It is generous, for a loaded machine, and yet
// less than the time for which a crowd of stalled clients could hold memory if nothing evicted them.
var patience = time.Minute

func init() {
	flag.DurationVar(&patience, "patience", patience, "how long a good client may take; for an emulated machine")
}

// A picture is too large for the memory that every connection may use, so it competes with the crowd.
var (
	reading = []byte(`{"flow":12.5}`)
	picture = noise(100 << 10)
)

func (s *site) kafkaClient(d *door, more ...kgo.Opt) (*kgo.Client, error) {
	opts := append(more, kgo.SeedBrokers(d.addr), kgo.DefaultProduceTopic("good"), kgo.ProducerLinger(0),
		kgo.MetadataMinAge(100*time.Millisecond))
	if d.tls != nil {
		opts = append(opts, kgo.DialTLSConfig(d.tls))
	}
	if s.users {
		opts = append(opts, kgo.SASL(scram.Auth{User: user, Pass: password}.AsSha256Mechanism()))
	}
	return kgo.NewClient(opts...)
}

// fillWindow gives the gateway all the GUIDs that it remembers, whose memory a new one has yet to touch.
func (s *site) fillWindow(t *testing.T) {
	client, err := s.kafkaClient(s.doors[0])
	must(t, err)
	defer client.Close()
	records := make([]*kgo.Record, configs.Default().Dedup.Window)
	for i := range records {
		records[i] = &kgo.Record{Headers: []kgo.RecordHeader{{Key: broker.HeaderGUID, Value: fmt.Append(nil, i)}}}
	}
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	must(t, client.ProduceSync(ctx, records...).FirstErr())
	s.Restart()
}

// startResidents keeps a device on each MQTT door and a producer on each Kafka door sending, and fails the
// test if one is refused or a device is disconnected. Stop returns how many readings of devices were acknowledged.
func (s *site) startResidents(t *testing.T) (stop func() int64) {
	var running sync.WaitGroup
	var mu sync.Mutex
	var readings int64
	stopping, cancel := context.WithCancel(t.Context())
	keepSending := func(d *door, send func() error) {
		running.Go(func() {
			for ; stopping.Err() == nil; time.Sleep(20 * time.Millisecond) {
				if err := send(); err != nil {
					t.Errorf("the resident at %v: %v", d, err)
					return
				}
				if mu.Lock(); d.protocol == "mqtt" {
					readings++
				}
				mu.Unlock()
			}
		})
	}
	s.each("mqtt", func(d *door) {
		conn, err := s.signIn(t.Context(), d, goodHost)
		must(t, err)
		keepSending(d, func() error {
			conn.SetDeadline(time.Now().Add(patience))
			return publish(conn, publishPacket("resident", reading))
		})
	})
	s.each("kafka", func(d *door) {
		client, err := s.kafkaClient(d, kgo.RecordDeliveryTimeout(patience))
		must(t, err)
		t.Cleanup(client.Close)
		keepSending(d, func() error {
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			defer cancel()
			return await(ctx, client, &kgo.Record{Value: reading})
		})
	})
	return func() int64 {
		cancel()
		running.Wait()
		return readings
	}
}

// await is ProduceSync, except that it keeps to ctx even for a record that has been sent.
func await(ctx context.Context, client *kgo.Client, record *kgo.Record) error {
	done := make(chan error, 1)
	client.Produce(ctx, record, func(_ *kgo.Record, err error) { done <- err })
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return fmt.Errorf("producing: %w", ctx.Err())
	}
}

// serveNewcomers has a good client visit every door. Like a real one, it comes again if it is turned away.
func (s *site) serveNewcomers(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	var visiting sync.WaitGroup
	s.each("", func(d *door) {
		visiting.Go(func() {
			began := time.Now()
			for tries := 1; ; tries++ {
				err := s.visit(ctx, d)
				if took := time.Since(began); err == nil && took > 2*time.Second {
					t.Logf("a newcomer at %v took %v and %d tries", d, took.Round(time.Millisecond), tries)
				}
				if err == nil {
					return
				}
				if time.Sleep(100 * time.Millisecond); ctx.Err() != nil || s.gone() {
					t.Errorf("a newcomer at %v was not served in %d tries: %v", d, tries, err)
					return
				}
			}
		})
	})
	visiting.Wait()
}

func (s *site) visit(ctx context.Context, d *door) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	conn, err := s.signIn(ctx, d, goodHost)
	switch {
	case err != nil:
		return err
	case d.protocol == "kafka":
		return s.produceAndConsume(ctx, d)
	case d.protocol == "mqtt":
		return cmp.Or(publish(conn, publishPacket("newcomer", reading)), publish(conn, publishPacket("newcomer", picture)))
	}
	return cmp.Or(get(conn, "/healthz", "", ""), get(conn, "/api/status", user, password))
}

func (s *site) produceAndConsume(ctx context.Context, d *door) error {
	client, err := s.kafkaClient(d, kgo.ProducerBatchCompression(kgo.Lz4Compression()))
	if err != nil {
		return err
	}
	defer client.Close()
	sent := &kgo.Record{Value: append(bytes.Repeat(reading, 1000), picture...)}
	if err := await(ctx, client, sent); err != nil {
		return err
	}
	client.AddConsumePartitions(map[string]map[int32]kgo.Offset{"good": {0: kgo.NewOffset().At(sent.Offset)}})
	fetches := client.PollRecords(ctx, 1)
	if got := fetches.Records(); len(got) == 0 || !bytes.Equal(got[0].Value, sent.Value) {
		return cmp.Or(fetches.Err(), errors.New("another record came back"))
	}
	return nil
}

// storedReadings counts what the gateway holds of the resident devices.
func (s *site) storedReadings(t *testing.T, want int64) (count int64) {
	client, err := s.kafkaClient(s.doors[0], kgo.ConsumeTopics("mqtt"))
	must(t, err)
	defer client.Close()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	for count < want && ctx.Err() == nil {
		client.PollFetches(ctx).EachRecord(func(r *kgo.Record) {
			if string(r.Key) == "resident" && bytes.Equal(r.Value, reading) {
				count++
			}
		})
	}
	return count
}
