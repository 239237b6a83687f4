package kafka

import (
	"strconv"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"ferry/broker"
)

// resource is what a request for settings is about.
type resource struct {
	kind kmsg.ConfigResourceType
	name string
}

// allBrokers is the resource for cluster-wide defaults. It has the same
// settings as each node, since there is one set of defaults.
var allBrokers = resource{kmsg.ConfigResourceTypeBroker, ""}

// check applies the permission that suits the kind of resource.
func (r resource) check(ofTopic func(string) error, ofNode func() error) error {
	if r.kind == kmsg.ConfigResourceTypeTopic {
		return ofTopic(r.name)
	}
	return ofNode()
}

// findResource returns the topic, or nil for the node.
func (s *Server) findResource(r resource) (*broker.Topic, error) {
	switch {
	case r.kind == kmsg.ConfigResourceTypeTopic:
		if t := s.broker.Topic(r.name); t != nil {
			return t, nil
		}
		if err := broker.CheckTopicName(r.name); err != nil {
			return nil, err
		}
		return nil, errNoSuchTopic
	case r.kind != kmsg.ConfigResourceTypeBroker:
		return nil, refuse(kerr.InvalidRequest, "only topics and brokers have settings")
	case r != allBrokers && r.name != strconv.Itoa(int(s.broker.NodeID())):
		return nil, refuse(kerr.InvalidRequest, "this is broker %d, not %q", s.broker.NodeID(), r.name)
	}
	return nil, nil
}

// defaultNames maps topic settings to the broker settings that are their
// defaults. One that is not listed has the same name at both levels.
var defaultNames = map[string]string{
	"cleanup.policy":            "log.cleanup.policy",
	"delete.retention.ms":       "log.cleaner.delete.retention.ms",
	"max.compaction.lag.ms":     "log.cleaner.max.compaction.lag.ms",
	"max.message.bytes":         "message.max.bytes",
	"message.timestamp.type":    "log.message.timestamp.type",
	"min.cleanable.dirty.ratio": "log.cleaner.min.cleanable.ratio",
	"min.compaction.lag.ms":     "log.cleaner.min.compaction.lag.ms",
	"retention.bytes":           "log.retention.bytes",
	"retention.ms":              "log.retention.ms",
	"segment.bytes":             "log.segment.bytes",
	"segment.ms":                "log.roll.ms",
}

func defaultName(setting string) string {
	if name, ok := defaultNames[setting]; ok {
		return name
	}
	return setting
}
