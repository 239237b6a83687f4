package main

import (
	"context"
	"log"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/sasl"
	"github.com/segmentio/kafka-go/sasl/plain"
	"github.com/segmentio/kafka-go/sasl/scram"
)

func kafkaGoLogin() sasl.Mechanism {
	switch mechanism {
	case "":
		return nil
	case "PLAIN":
		return plain.Mechanism{Username: username, Password: password}
	}
	algorithms := map[string]scram.Algorithm{"SCRAM-SHA-256": scram.SHA256, "SCRAM-SHA-512": scram.SHA512}
	login, err := scram.Mechanism(algorithms[mechanism], username, password)
	if err != nil {
		log.Fatal(err)
	}
	return login
}

func kafkaGoProduce(broker, topic, codec string, records []record) error {
	writer := &kafka.Writer{
		Addr: kafka.TCP(broker), Topic: topic, Balancer: &kafka.Hash{},
		RequiredAcks: kafka.RequireAll, BatchTimeout: 20 * time.Millisecond,
		Transport: &kafka.Transport{TLS: trust(), SASL: kafkaGoLogin()},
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
		Dialer: &kafka.Dialer{Timeout: 10 * time.Second, TLS: trust(), SASLMechanism: kafkaGoLogin()},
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
