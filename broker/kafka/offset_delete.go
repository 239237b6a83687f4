package kafka

import (
	"github.com/twmb/franz-go/pkg/kmsg"

	"ferry/broker/group"
)

func (s *Server) offsetDelete(_ *request, req *kmsg.OffsetDeleteRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.OffsetDeleteResponse)
	var offsets []group.Offset
	for _, topic := range req.Topics {
		for _, p := range topic.Partitions {
			offsets = append(offsets, group.Offset{Topic: topic.Topic, Partition: p.Partition})
		}
	}
	errs, err := s.groups.DeleteOffsets(s.stopped, req.Group, offsets)
	if err != nil {
		resp.ErrorCode = groupErrorCode(err)
		return resp
	}
	for _, topic := range req.Topics {
		answer := kmsg.OffsetDeleteResponseTopic{Topic: topic.Topic}
		for i, p := range topic.Partitions {
			answer.Partitions = append(answer.Partitions, kmsg.OffsetDeleteResponseTopicPartition{
				Partition: p.Partition, ErrorCode: groupErrorCode(errs[i]),
			})
		}
		resp.Topics, errs = append(resp.Topics, answer), errs[len(topic.Partitions):]
	}
	return resp
}
