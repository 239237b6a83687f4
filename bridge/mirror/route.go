package mirror

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"math"
	"net"
	"strconv"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"ferry/bridge/mirror/internal/wire"
	"ferry/broker"
)

// zstdSinceProduce is the first version of Produce that may carry zstd.
const zstdSinceProduce = 7

var (
	errMoved   = errors.New("upstream's cluster or topic has changed")
	errLagging = errors.New("an upstream broker does not know all of the topic's partitions yet")
)

// route is what upstream said of a topic at one moment. It never changes.
type route struct {
	name     string
	cluster  string
	id       uint64   // of the cluster, the name and the topic id: a re-created topic has another
	leaders  []string // by partition; empty where there is none
	readable bool     // as far as upstream tells
	zstd     bool
	named    bool // upstream gave a topic id
}

func (r *route) partitions() int32 { return int32(len(r.leaders)) }

// lags reports whether the route comes from a broker that has yet to hear of an increase to so many
// partitions. Without a topic id, fewer partitions may as well mean another topic.
func (r *route) lags(partitions int32) bool { return r.named && r.partitions() < partitions }

// destination identifies both ends of a flight. An intent holds only while neither is re-created.
func (r *route) destination(f *feed) uint64 {
	id := f.topic.ID()
	return r.id ^ fingerprint(string(id[:]))
}

func fingerprint(fields ...string) uint64 {
	h := fnv.New64a()
	for _, field := range fields {
		_, _ = h.Write(append([]byte(field), 0))
	}
	return h.Sum64()
}

// findRoute describes an upstream topic, after creating it like the local one if it is missing.
func (m *mirror) findRoute(ctx context.Context, name string, like *broker.Topic) (*route, error) {
	if err := broker.CheckTopicName(name); err != nil {
		return nil, refusal{fmt.Errorf("rename gives a name that Kafka does not allow: %w", err)}
	}
	conn, err := m.pool.Any(ctx)
	if err != nil {
		return nil, err
	}
	r, err := m.describe(ctx, conn, name, false)
	if errors.Is(err, wire.ErrHungUp) && m.config.SASL == nil && !m.answered.Load() {
		return nil, fmt.Errorf("%w (if it wants a login, give the mirror a sasl section)", err)
	}
	if !errors.Is(err, kerr.UnknownTopicOrPartition) {
		return r, err
	}
	denial := m.create(ctx, conn, name, like)
	if _, cut := errors.AsType[*wire.LinkError](denial); cut {
		return nil, denial
	}
	r, err = m.describe(ctx, conn, name, denial != nil)
	if denial != nil && isAny(err, kerr.UnknownTopicOrPartition, kerr.InvalidTopicException) {
		return nil, refusal{fmt.Errorf("the topic is missing upstream and cannot be created (%w); create it there", denial)}
	}
	return r, err
}

func (m *mirror) describe(ctx context.Context, conn *wire.Conn, name string, autoCreate bool) (*route, error) {
	request := kmsg.NewPtrMetadataRequest()
	request.Topics = []kmsg.MetadataRequestTopic{{Topic: &name}}
	request.AllowAutoTopicCreation, request.IncludeTopicAuthorizedOperations = autoCreate, true
	response, err := wire.Do[*kmsg.MetadataResponse](ctx, conn, request)
	if err != nil {
		return nil, err
	}
	m.answered.Store(true)
	r := &route{name: name, zstd: conn.Version(kmsg.Produce) >= zstdSinceProduce}
	if response.ClusterID != nil {
		r.cluster = *response.ClusterID
	}
	if r.cluster == m.broker.ClusterID() {
		return nil, refusal{errors.New("upstream has this gateway's own id: it is this gateway, or runs on a copy of its data folder")}
	}
	if len(response.Topics) != 1 {
		return nil, errors.New("upstream did not describe the topic")
	}
	topic := response.Topics[0]
	if topic.ErrorCode != 0 {
		err := upstreamError(topic.ErrorCode, nil)
		if errors.Is(err, kerr.TopicAuthorizationFailed) {
			return nil, refusal{fmt.Errorf("upstream denies access to the topic (%w); grant this gateway Write on it", err)}
		}
		return nil, err
	}
	if len(topic.Partitions) == 0 {
		return nil, errors.New("the topic has no partitions upstream yet")
	}
	r.id = fingerprint(r.cluster, name, string(topic.TopicID[:]))
	r.named = topic.TopicID != [16]byte{}
	r.readable = topic.AuthorizedOperations == math.MinInt32 || topic.AuthorizedOperations&(1<<kmsg.ACLOperationRead) != 0
	r.leaders = leaders(response.Brokers, topic.Partitions)
	conn.Verify(r.id)
	return r, nil
}

func leaders(brokers []kmsg.MetadataResponseBroker, partitions []kmsg.MetadataResponseTopicPartition) []string {
	addrs := map[int32]string{}
	for _, b := range brokers {
		addrs[b.NodeID] = net.JoinHostPort(b.Host, strconv.Itoa(int(b.Port)))
	}
	byPartition := make([]string, len(partitions))
	for _, p := range partitions {
		if p.Partition >= 0 && int(p.Partition) < len(partitions) {
			byPartition[p.Partition] = addrs[p.Leader]
		}
	}
	return byPartition
}

func (m *mirror) create(ctx context.Context, conn *wire.Conn, name string, like *broker.Topic) error {
	const defaultReplicationSince = 4
	topic := kmsg.NewCreateTopicsRequestTopic()
	topic.Topic, topic.NumPartitions, topic.ReplicationFactor = name, int32(len(like.Partitions())), -1
	if conn.Version(kmsg.CreateTopics) < defaultReplicationSince {
		return errors.New("upstream is too old to choose a replication factor")
	}
	if policy, ok := like.Overrides()["cleanup.policy"]; ok {
		topic.Configs = []kmsg.CreateTopicsRequestTopicConfig{{Name: "cleanup.policy", Value: &policy}}
	}
	request := kmsg.NewPtrCreateTopicsRequest()
	request.Topics, request.TimeoutMillis = []kmsg.CreateTopicsRequestTopic{topic}, conn.BrokerTimeout()
	response, err := wire.Do[*kmsg.CreateTopicsResponse](ctx, conn, request)
	if err != nil {
		return err
	}
	for _, t := range response.Topics {
		if t.ErrorCode == 0 {
			m.log.Info("created the topic upstream", "topic", name, "partitions", topic.NumPartitions)
		} else if t.ErrorCode != kerr.TopicAlreadyExists.Code && t.ErrorCode != kerr.RequestTimedOut.Code {
			return upstreamError(t.ErrorCode, t.ErrorMessage)
		}
	}
	return nil
}

// leader returns a connection to a partition's leader.
func (m *mirror) leader(ctx context.Context, r *route, partition int32) (*wire.Conn, error) {
	if r.leaders[partition] == "" {
		return nil, fmt.Errorf("partition %d has no leader upstream", partition)
	}
	conn, err := m.pool.Get(ctx, r.leaders[partition])
	if err != nil {
		return nil, err
	}
	return conn, m.verify(ctx, conn, r)
}

// verify asks each new connection whether the route still holds. A re-created cluster hands out
// the same producer ids again, and would take this mirror's batches for another's repeats.
func (m *mirror) verify(ctx context.Context, conn *wire.Conn, r *route) error {
	if conn.Verified(r.id) {
		return nil
	}
	now, err := m.describe(ctx, conn, r.name, false)
	if err == nil && now.id != r.id {
		return errMoved
	}
	return err
}
