package main

import (
	"context"
	"log"
	"time"

	"github.com/IBM/sarama"
	"github.com/xdg-go/scram"
)

func saramaConfig() *sarama.Config {
	config := sarama.NewConfig()
	if mechanism == "" {
		return config
	}
	config.Net.TLS.Enable, config.Net.TLS.Config = true, trust()
	login := &config.Net.SASL
	login.Enable, login.Mechanism, login.User, login.Password = true, sarama.SASLMechanism(mechanism), username, password
	login.SCRAMClientGeneratorFunc = func() sarama.SCRAMClient { return &saramaSCRAM{} }
	return config
}

// saramaSCRAM is the SCRAM client that sarama leaves to its users.
type saramaSCRAM struct{ *scram.ClientConversation }

func (s *saramaSCRAM) Begin(user, password, authzID string) error {
	hash := scram.SHA256
	if mechanism == sarama.SASLTypeSCRAMSHA512 {
		hash = scram.SHA512
	}
	client, err := hash.NewClient(user, password, authzID)
	if err == nil {
		s.ClientConversation = client.NewConversation()
	}
	return err
}

func saramaProduce(broker, topic, codec string, records []record) error {
	config := saramaConfig()
	config.Producer.Return.Successes = true
	if err := config.Producer.Compression.UnmarshalText([]byte(codec)); err != nil {
		return err
	}
	producer, err := sarama.NewSyncProducer([]string{broker}, config)
	if err != nil {
		return err
	}
	defer producer.Close()
	messages := make([]*sarama.ProducerMessage, len(records))
	for i, r := range records {
		messages[i] = &sarama.ProducerMessage{Topic: topic, Key: sarama.ByteEncoder(r.key), Value: sarama.ByteEncoder(r.value)}
	}
	return producer.SendMessages(messages)
}

func saramaConsume(broker, topic, group string) error {
	config := saramaConfig()
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	config.Consumer.Offsets.AutoCommit.Interval = commitInterval
	config.Consumer.Group.Session.Timeout = sessionTimeout
	config.Consumer.Group.Heartbeat.Interval = heartbeat
	consumer, err := sarama.NewConsumerGroup([]string{broker}, group, config)
	if err != nil {
		return err
	}
	for { // Consume returns at each rebalance
		if err := consumer.Consume(context.Background(), []string{topic}, saramaHandler{}); err != nil {
			log.Print(err)
			time.Sleep(heartbeat)
		}
	}
}

type saramaHandler struct{}

func (saramaHandler) Setup(sarama.ConsumerGroupSession) error { return nil }

func (saramaHandler) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (saramaHandler) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for message := range claim.Messages() {
		show(message.Partition, message.Offset, message.Key, message.Value)
		session.MarkMessage(message, "")
	}
	return nil
}
