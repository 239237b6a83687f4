package kafka

import (
	"math"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"ferry/broker/group"
)

// offsetCommit answers once the offsets are durable. v2 to v4 may choose their retention.
func (s *Server) offsetCommit(r *request, req *kmsg.OffsetCommitRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.OffsetCommitResponse)
	commit := group.CommitRequest{
		Group: req.Group, Identity: group.Identity{MemberID: req.MemberID, InstanceID: req.InstanceID}, Generation: req.Generation,
		Retention: time.Duration(min(max(req.RetentionTimeMillis, 0), math.MaxInt64/int64(time.Millisecond))) * time.Millisecond,
	}
	for _, topic := range req.Topics {
		for _, p := range topic.Partitions {
			offset := group.Offset{Topic: topic.Topic, Partition: p.Partition, Offset: p.Offset, LeaderEpoch: p.LeaderEpoch}
			if p.Metadata != nil {
				offset.Metadata = *p.Metadata
			}
			commit.Offsets = append(commit.Offsets, offset)
		}
	}
	errs := s.groups.Commit(s.stopped, commit, &r.conn.offsetPacer)
	for _, topic := range req.Topics {
		answer := kmsg.OffsetCommitResponseTopic{Topic: topic.Topic}
		for i, p := range topic.Partitions {
			answer.Partitions = append(answer.Partitions, kmsg.OffsetCommitResponseTopicPartition{
				Partition: p.Partition, ErrorCode: groupErrorCode(errs[i]),
			})
		}
		resp.Topics, errs = append(resp.Topics, answer), errs[len(topic.Partitions):]
	}
	return resp
}
