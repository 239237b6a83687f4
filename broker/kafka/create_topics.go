package kafka

import (
	"context"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"ferry/broker"
)

// useDefault stands for the node's own partition count or replication factor.
const useDefault = -1

var errRepeatedTopic = refuse(kerr.InvalidRequest, "the request names this topic more than once")

func (s *Server) createTopics(r *request, req *kmsg.CreateTopicsRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.CreateTopicsResponse)
	ctx, cancel := r.writeContext(req.TimeoutMillis)
	defer cancel()
	topics, repeated := distinct(req.Topics, func(t kmsg.CreateTopicsRequestTopic) string { return t.Topic })
	for _, want := range topics {
		result := kmsg.NewCreateTopicsResponseTopic()
		result.Topic = want.Topic
		err := r.mayManageTopic(want.Topic)
		if repeated[want.Topic] {
			err = errRepeatedTopic
		} else if err == nil {
			err = s.createTopic(ctx, want, req.ValidateOnly, &result)
		}
		result.ErrorCode, result.ErrorMessage = errorFields(err)
		resp.Topics = append(resp.Topics, result)
	}
	return resp
}

func (s *Server) createTopic(ctx context.Context, want kmsg.CreateTopicsRequestTopic, validateOnly bool, result *kmsg.CreateTopicsResponseTopic) error {
	spec, err := s.topicSpec(want)
	if err != nil {
		return err
	}
	if err := s.broker.CheckTopic(spec); err != nil {
		return recode(err, broker.ErrInvalidPartitions, kerr.PolicyViolation) // too many
	}
	if !validateOnly {
		t, err := s.broker.CreateTopic(ctx, spec)
		if err != nil {
			return err
		}
		result.TopicID = t.ID()
	}
	result.NumPartitions, result.ReplicationFactor = spec.Partitions, 1
	for _, c := range s.topicConfigs(spec.Settings) {
		result.Configs = append(result.Configs, kmsg.CreateTopicsResponseTopicConfig{Name: c.Name, Value: c.Value, Source: int8(c.Source)})
	}
	return nil
}

func (s *Server) topicSpec(want kmsg.CreateTopicsRequestTopic) (broker.TopicSpec, error) {
	spec := broker.TopicSpec{Name: want.Topic, Settings: make(map[string]string)}
	if err := broker.CheckTopicName(want.Topic); err != nil {
		return spec, err
	}
	if s.broker.Topic(want.Topic) != nil {
		return spec, refuse(kerr.TopicAlreadyExists, "Topic '%s' already exists.", want.Topic)
	}
	for _, config := range want.Configs {
		if config.Value == nil {
			return spec, refuse(kerr.InvalidConfig, "the setting %q has no value", config.Name)
		}
		spec.Settings[config.Name] = *config.Value
	}
	var err error
	spec.Partitions, err = s.partitionCount(want)
	return spec, err
}

// partitionCount checks the layout that a client asks for.
func (s *Server) partitionCount(want kmsg.CreateTopicsRequestTopic) (int32, error) {
	switch {
	case len(want.ReplicaAssignment) > 0:
		return int32(len(want.ReplicaAssignment)), s.checkAssignment(want)
	case want.ReplicationFactor != useDefault && want.ReplicationFactor < 1:
		return 0, refuse(kerr.InvalidReplicationFactor, "the replication factor must be positive, or -1 for the default")
	case want.NumPartitions != useDefault && want.NumPartitions < 1:
		return 0, refuse(kerr.InvalidPartitions, "the number of partitions must be positive, or -1 for the default")
	case want.ReplicationFactor > 1:
		return 0, refuse(kerr.InvalidReplicationFactor, "a replication factor of %d cannot be reached with one node", want.ReplicationFactor)
	case want.NumPartitions == useDefault:
		return s.broker.DefaultPartitions(), nil
	}
	return want.NumPartitions, nil
}

func (s *Server) checkAssignment(want kmsg.CreateTopicsRequestTopic) error {
	if want.NumPartitions != useDefault || want.ReplicationFactor != useDefault {
		return refuse(kerr.InvalidRequest, "with a replica assignment, the partition count and replication factor must be -1")
	}
	assigned := make([]bool, len(want.ReplicaAssignment))
	for _, a := range want.ReplicaAssignment {
		if a.Partition < 0 || int(a.Partition) >= len(assigned) || assigned[a.Partition] {
			return refuse(kerr.InvalidReplicaAssignment, "partitions must be numbered from 0, each once")
		}
		assigned[a.Partition] = true
		if err := s.checkReplicas(a.Replicas); err != nil {
			return err
		}
	}
	return nil
}

func (s *Server) checkReplicas(replicas []int32) error {
	if node := s.broker.NodeID(); !slices.Equal(replicas, []int32{node}) {
		return refuse(kerr.InvalidReplicaAssignment, "the only possible replica is node %d", node)
	}
	return nil
}
