package main

import (
	"context"
	"log"
	"os"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"
)

var franzCodecs = map[string]kgo.CompressionCodec{
	"none": kgo.NoCompression(), "gzip": kgo.GzipCompression(), "snappy": kgo.SnappyCompression(),
	"lz4": kgo.Lz4Compression(), "zstd": kgo.ZstdCompression(),
}

func franzClient(broker string, options ...kgo.Opt) (*kgo.Client, error) {
	logins := map[string]sasl.Mechanism{
		"PLAIN":         plain.Auth{User: username, Pass: password}.AsMechanism(),
		"SCRAM-SHA-256": scram.Auth{User: username, Pass: password}.AsSha256Mechanism(),
		"SCRAM-SHA-512": scram.Auth{User: username, Pass: password}.AsSha512Mechanism(),
	}
	if mechanism != "" {
		options = append(options, kgo.DialTLSConfig(trust()), kgo.SASL(logins[mechanism]))
	}
	return kgo.NewClient(append(options, kgo.SeedBrokers(broker), kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelWarn, nil)))...)
}

func franzProduce(broker, topic, codec string, records []record) error {
	client, err := franzClient(broker, kgo.ProducerBatchCompression(franzCodecs[codec]))
	if err != nil {
		return err
	}
	defer client.Close()
	messages := make([]*kgo.Record, len(records))
	for i, r := range records {
		messages[i] = &kgo.Record{Topic: topic, Key: r.key, Value: r.value}
	}
	return client.ProduceSync(context.Background(), messages...).FirstErr()
}

func franzConsume(broker, topic, group string) error {
	client, err := franzClient(broker, kgo.ConsumeTopics(topic), kgo.ConsumerGroup(group),
		kgo.AutoCommitInterval(commitInterval), kgo.GreedyAutoCommit(), kgo.FetchMaxWait(time.Second),
		kgo.SessionTimeout(sessionTimeout), kgo.HeartbeatInterval(heartbeat))
	if err != nil {
		return err
	}
	for {
		fetches := client.PollFetches(context.Background())
		fetches.EachError(func(_ string, partition int32, err error) { log.Printf("partition %d: %v", partition, err) })
		fetches.EachRecord(func(r *kgo.Record) { show(r.Partition, r.Offset, r.Key, r.Value) })
	}
}
