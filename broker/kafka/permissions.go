package kafka

import (
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// Handlers ask these before they look anything up, so that a refusal does not
// tell whether a topic or a group exists.

var (
	errTopicDenied   = refuse(kerr.TopicAuthorizationFailed, "the user may not do this to the topic")
	errGroupDenied   = refuse(kerr.GroupAuthorizationFailed, "the user may not use the group")
	errClusterDenied = refuse(kerr.ClusterAuthorizationFailed, "the user may not do this")
)

func (r *request) require(allowed bool, name string, denial error) error {
	if allowed {
		return nil
	}
	r.user.Denied(r.key.Name(), name)
	return denial
}

func (r *request) mayWrite(topic string) error {
	return r.require(r.user.MayWrite(topic), topic, errTopicDenied)
}

func (r *request) mayRead(topic string) error {
	return r.require(r.user.MayRead(topic), topic, errTopicDenied)
}

func (r *request) mayDescribe(topic string) error {
	return r.require(r.user.MayDescribe(topic), topic, errTopicDenied)
}

func (r *request) mayManageTopic(topic string) error {
	return r.require(r.user.Admin(), topic, errTopicDenied)
}

func (r *request) mayManageNode() error { return r.require(r.user.Admin(), "", errClusterDenied) }

func (r *request) mayUseGroup(group string) error {
	return r.require(r.user.MayUseGroup(group), group, errGroupDenied)
}

// An administrator may inspect and delete groups and their offsets, without
// thereby being able to join one or to read records.
func (r *request) managesGroup(group string) bool   { return r.user.Admin() || r.user.MayUseGroup(group) }
func (r *request) managesOffsets(topic string) bool { return r.user.Admin() || r.user.MayRead(topic) }

func (r *request) mayManageGroup(group string) error {
	return r.require(r.managesGroup(group), group, errGroupDenied)
}

func (r *request) mayManageOffsets(topic string) error {
	return r.require(r.managesOffsets(topic), topic, errTopicDenied)
}

// operations returns the protocol's bit set for ops, or none unless allowed.
func operations(allowed bool, ops ...kmsg.ACLOperation) (set int32) {
	for _, op := range ops {
		if allowed {
			set |= 1 << op
		}
	}
	return set
}

// topicOperations is for a topic that the user may describe.
func (r *request) topicOperations(topic string) int32 {
	return operations(true, kmsg.ACLOperationDescribe, kmsg.ACLOperationDescribeConfigs) |
		operations(r.user.MayRead(topic), kmsg.ACLOperationRead) |
		operations(r.user.MayWrite(topic), kmsg.ACLOperationWrite) |
		operations(r.user.Admin(), kmsg.ACLOperationCreate, kmsg.ACLOperationDelete, kmsg.ACLOperationAlter, kmsg.ACLOperationAlterConfigs)
}

// groupOperations is for a group that the user may manage.
func (r *request) groupOperations(group string) int32 {
	return operations(true, kmsg.ACLOperationDescribe, kmsg.ACLOperationDelete, kmsg.ACLOperationDescribeConfigs, kmsg.ACLOperationAlterConfigs) |
		operations(r.user.MayUseGroup(group), kmsg.ACLOperationRead)
}

func (r *request) clusterOperations() int32 {
	return operations(r.user.MayWriteAny(), kmsg.ACLOperationIdempotentWrite) |
		operations(r.user.Admin(), kmsg.ACLOperationCreate, kmsg.ACLOperationAlter, kmsg.ACLOperationDescribe,
			kmsg.ACLOperationClusterAction, kmsg.ACLOperationDescribeConfigs, kmsg.ACLOperationAlterConfigs)
}
