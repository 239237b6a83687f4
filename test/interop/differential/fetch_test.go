//go:build interop

package differential

import (
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	kt "ferry/broker/kafka/kafkatest"
	"ferry/storage/batch"
)

// filled returns a topic whose partitions 0 and 1 hold offsets 0 to 5 in three batches, and whose partition 2 is empty.
func (s *side) filled(name string) string {
	s.topic(name, 3, forever...)
	for _, times := range [][2]int64{{10, 20}, {50, 30}, {40, 45}} {
		b := kt.BatchOf(
			batch.Record{Timestamp: kt.Time + times[0], Value: []byte(strings.Repeat("x", 100))},
			batch.Record{Offset: 1, Timestamp: kt.Time + times[1], Value: []byte("y")})
		s.conn.Do(kt.Produce(name, b, b))
	}
	return name
}

func TestFetch(t *testing.T) {
	compare(t, func(s *side) {
		topic := s.filled("fetch")
		for _, v := range versions(4, 12) {
			s.same("from the start, the middle, the end and nowhere", kt.At(v, kt.Fetch(topic, 0, 3, 0, 0)))
		}
		s.same("too old a version", kt.At(3, kt.Fetch(topic, 0)))
		s.same("out of range", kt.Fetch(topic, 7, -1, 1))
		s.same("unknown topic", kt.Fetch("fetch-unknown", 0))
		s.same("no partitions", kt.Fetch(topic))
		vary := func(label string, change func(*kmsg.FetchRequest)) {
			s.same(label, with(kt.Fetch(topic, 0, 0), change))
		}
		vary("read committed", func(r *kmsg.FetchRequest) { r.IsolationLevel = 1 })
		vary("a response limit below the first batch", func(r *kmsg.FetchRequest) { r.MaxBytes = 1 })
		vary("a response limit of zero", func(r *kmsg.FetchRequest) { r.MaxBytes = 0 })
		vary("partition limits below the first batch", func(r *kmsg.FetchRequest) {
			r.Topics[0].Partitions[0].PartitionMaxBytes, r.Topics[0].Partitions[1].PartitionMaxBytes = 1, 1
		})
		vary("a partition limit of two batches", func(r *kmsg.FetchRequest) { r.Topics[0].Partitions[1].PartitionMaxBytes = 400 })
		vary("more wanted than there is", func(r *kmsg.FetchRequest) { r.MinBytes, r.MaxWaitMillis = 1<<19, 50 })
		vary("a partition twice", func(r *kmsg.FetchRequest) { r.Topics[0].Partitions[1].Partition = 0 })
		vary("an unknown session", func(r *kmsg.FetchRequest) { r.SessionID, r.SessionEpoch = 12345, 3 })
		for _, epoch := range []int32{0, 5, -2} {
			vary("a leader epoch", func(r *kmsg.FetchRequest) { r.Topics[0].Partitions[0].CurrentLeaderEpoch = epoch })
		}
		s.same("waiting in vain", with(kt.Fetch(topic, 6), func(r *kmsg.FetchRequest) { r.MaxWaitMillis = 50 }))
		s.differs("asking for a session", with(kt.Fetch(topic, 6), func(r *kmsg.FetchRequest) { r.SessionEpoch = 0 }),
			difference{"{Topics:", "Fetch sessions"})
	})
}

func TestOffsets(t *testing.T) {
	compare(t, func(s *side) {
		topic := s.filled("offsets")
		for _, v := range versions(1, 7) {
			for _, at := range []int64{-1, -2, -3, kt.Time + 20} {
				s.same("positions", kt.At(v, kt.ListOffsets(topic, at, at, at, at)))
			}
		}
		for _, at := range []int64{0, kt.Time + 11, kt.Time + 25, kt.Time + 45, kt.Time + 50, kt.Time + 51, -4, -100} {
			s.same("by time", kt.ListOffsets(topic, at))
		}
		s.same("unknown topic", kt.ListOffsets("offsets-unknown", -1))
		s.same("a partition twice", with(kt.ListOffsets(topic, -1, -2), func(r *kmsg.ListOffsetsRequest) { r.Topics[0].Partitions[1].Partition = 0 }))
		s.same("a future epoch", with(kt.ListOffsets(topic, -1), func(r *kmsg.ListOffsetsRequest) { r.Topics[0].Partitions[0].CurrentLeaderEpoch = 5 }))

		for _, v := range versions(2, 4) {
			for _, epochs := range [][2]int32{{-1, 0}, {0, 0}, {0, 3}, {0, -1}, {3, 0}} {
				t := kmsg.OffsetForLeaderEpochRequestTopic{Topic: topic}
				for _, p := range []int32{0, 2, 3} {
					t.Partitions = append(t.Partitions, kmsg.OffsetForLeaderEpochRequestTopicPartition{Partition: p, CurrentLeaderEpoch: epochs[0], LeaderEpoch: epochs[1]})
				}
				s.same("the end of an epoch", &kmsg.OffsetForLeaderEpochRequest{Version: v, ReplicaID: -1, Topics: []kmsg.OffsetForLeaderEpochRequestTopic{t}})
			}
		}
	})
}

func TestDeleteRecords(t *testing.T) {
	compare(t, func(s *side) {
		topic := s.filled("trim")
		for _, v := range versions(0, 2) {
			s.same("inside a batch, beyond the end, nothing and nowhere", kt.At(v, kt.DeleteRecords(topic, 3, 7, 0, 0)))
		}
		s.same("backwards and negative", kt.DeleteRecords(topic, 1, -2))
		s.same("the new start", kt.ListOffsets(topic, -2, -2))
		s.same("by time, before the start", kt.ListOffsets(topic, 0))
		s.same("before the start", kt.Fetch(topic, 2))
		s.same("at the start", kt.Fetch(topic, 3))
		s.same("everything", kt.DeleteRecords(topic, -1))
		s.same("what is left", kt.Fetch(topic, 6))
		s.same("offsets go on", kt.Produce(topic, kt.Batch("a")))
		s.same("unknown topic", kt.DeleteRecords("trim-unknown", 0))
		s.same("compacted", kt.DeleteRecords(s.topic("trim-compacted", 1, "cleanup.policy", "compact"), 0))
	})
}
