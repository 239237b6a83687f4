package kafka

import (
	"cmp"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// offsetForLeaderEpoch lets a consumer check that the log still holds what it
// has read. Consumers see only durable records and a single node never takes
// those back, so every epoch up to the present one ends at the log's end.
func (s *Server) offsetForLeaderEpoch(r *request, req *kmsg.OffsetForLeaderEpochRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.OffsetForLeaderEpochResponse)
	for _, t := range req.Topics {
		topic, denied := s.broker.Topic(t.Topic), r.mayDescribe(t.Topic)
		ends := kmsg.OffsetForLeaderEpochResponseTopic{Topic: t.Topic}
		for _, want := range t.Partitions {
			p, err := ledPartition(topic, want.Partition, want.CurrentLeaderEpoch)
			err = cmp.Or(denied, err)
			end := kmsg.OffsetForLeaderEpochResponseTopicPartition{
				ErrorCode: errorCode(err), Partition: want.Partition, LeaderEpoch: -1, EndOffset: -1,
			}
			if err == nil && want.LeaderEpoch >= 0 && want.LeaderEpoch <= p.LeaderEpoch() {
				end.LeaderEpoch, end.EndOffset = want.LeaderEpoch, p.LogEnd()
			}
			ends.Partitions = append(ends.Partitions, end)
		}
		resp.Topics = append(resp.Topics, ends)
	}
	return resp
}
