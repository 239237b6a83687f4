package main

import (
	"context"
	"log"
	"time"

	"github.com/segmentio/kafka-go"
)

func kafkaGoProduce(broker, topic, codec string, records []record) error {
	writer := &kafka.Writer{
		Addr: kafka.TCP(broker), Topic: topic, Balancer: &kafka.Hash{},
		RequiredAcks: kafka.RequireAll, BatchTimeout: 20 * time.Millisecond,
	}
	defer writer.Close()
	if err := writer.Compression.UnmarshalText([]byte(codec)); err != nil {
		return err
	}
	messages := make([]kafka.Message, len(records))
	for i, r := range records {
		messages[i] = kafka.Message{Key: r.key, Value: r.value}
	}
	return writer.WriteMessages(context.Background(), messages...)
}

func kafkaGoConsume(broker, topic, group string) error {
	reader := kafka.NewReader(kafka.ReaderConfig{
		Brokers: []string{broker}, Topic: topic, GroupID: group,
		CommitInterval: commitInterval, SessionTimeout: sessionTimeout, HeartbeatInterval: heartbeat,
		MaxWait: time.Second, JoinGroupBackoff: heartbeat, ErrorLogger: log.Default(),
	})
	for {
		message, err := reader.ReadMessage(context.Background())
		if err != nil { // it reports a broker that is away, and recovers
			log.Print(err)
			continue
		}
		show(int32(message.Partition), message.Offset, message.Key, message.Value)
	}
}
