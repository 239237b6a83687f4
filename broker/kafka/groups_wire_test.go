package kafka_test

import (
	"fmt"
	"reflect"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"ferry/broker"
	kt "ferry/broker/kafka/kafkatest"
)

func joinRequest(version int16, group string) *kmsg.JoinGroupRequest {
	return &kmsg.JoinGroupRequest{
		Version: version, Group: group, SessionTimeoutMillis: 10000, RebalanceTimeoutMillis: 60000, ProtocolType: "consumer",
		Protocols: []kmsg.JoinGroupRequestProtocol{{Name: "range", Metadata: []byte("subscription")}},
	}
}

func offsetCommitRequest(version int16, group string, offset int64) *kmsg.OffsetCommitRequest {
	return &kmsg.OffsetCommitRequest{
		Version: version, Group: group, Generation: -1, RetentionTimeMillis: -1,
		Topics: []kmsg.OffsetCommitRequestTopic{{Topic: "work", Partitions: []kmsg.OffsetCommitRequestTopicPartition{
			{Partition: 1, Offset: offset, LeaderEpoch: 3, Metadata: new("note")},
		}}},
	}
}

func mustDo[R kmsg.Response](t *testing.T, conn *kt.Conn, req kmsg.Request) R {
	t.Helper()
	resp := conn.Do(req)
	if err := firstError(reflect.ValueOf(resp).Elem()); err != nil {
		t.Fatalf("%s v%d: %v", kmsg.NameForKey(req.Key()), req.GetVersion(), err)
	}
	return resp.(R)
}

func TestGroupLifeAtEveryVersion(t *testing.T) {
	f := newFlock(t)
	conn := kt.Dial(t, f.server.Addr)
	for v := range int16(10) {
		group := fmt.Sprint("v", v)
		join := joinRequest(v, group)
		if v >= 4 {
			asked := conn.Do(join).(*kmsg.JoinGroupResponse)
			same(t, "first answer", asked.ErrorCode, kerr.MemberIDRequired.Code)
			join.MemberID = asked.MemberID
		}
		joined := mustDo[*kmsg.JoinGroupResponse](t, conn, join)
		id := joined.MemberID
		same(t, "join", fmt.Sprintf("%s %s %s", joined.LeaderID, *joined.Protocol, joined.Members[0].ProtocolMetadata), id+" range subscription")

		synced := mustDo[*kmsg.SyncGroupResponse](t, conn, &kmsg.SyncGroupRequest{
			Version: min(v, 5), Group: group, Generation: 1, MemberID: id, ProtocolType: new("consumer"), Protocol: new("range"),
			GroupAssignment: []kmsg.SyncGroupRequestGroupAssignment{{MemberID: id, MemberAssignment: []byte("yours")}},
		})
		same(t, "assignment", string(synced.MemberAssignment), "yours")
		mustDo[kmsg.Response](t, conn, &kmsg.HeartbeatRequest{Version: min(v, 4), Group: group, Generation: 1, MemberID: id})

		described := mustDo[*kmsg.DescribeGroupsResponse](t, conn, &kmsg.DescribeGroupsRequest{Version: min(v, 5), Groups: []string{group, group, "none"}}).Groups
		member := described[0].Members[0]
		same(t, "description", fmt.Sprintf("%s %s %s %s %s %s", described[0].State, member.ClientID, member.ClientHost, member.ProtocolMetadata, member.MemberAssignment, described[1].State),
			"Stable kafkatest /127.0.0.1 subscription yours Dead")
		same(t, "groups listed", len(mustDo[*kmsg.ListGroupsResponse](t, conn, &kmsg.ListGroupsRequest{Version: min(v, 5), StatesFilter: []string{"STABLE"}}).Groups), 1)

		leave := &kmsg.LeaveGroupRequest{Version: min(v, 5), Group: group, MemberID: id, Members: []kmsg.LeaveGroupRequestMember{{MemberID: id}}}
		mustDo[kmsg.Response](t, conn, leave)
		same[error](t, "leaving twice", firstError(reflect.ValueOf(conn.Do(leave)).Elem()), kerr.UnknownMemberID)
		mustDo[kmsg.Response](t, conn, &kmsg.DeleteGroupsRequest{Version: min(v, 2), Groups: []string{group}})
	}
}

func TestOffsetsAtEveryVersion(t *testing.T) {
	conn := kt.Dial(t, newFlock(t).server.Addr)
	fetch := func(version int16, partitions []int32) (got []string) {
		req := &kmsg.OffsetFetchRequest{Version: version, Group: "g", Groups: []kmsg.OffsetFetchRequestGroup{{Group: "g"}}}
		if partitions != nil {
			req.Topics = []kmsg.OffsetFetchRequestTopic{{Topic: "work", Partitions: partitions}}
			req.Groups[0].Topics = []kmsg.OffsetFetchRequestGroupTopic{{Topic: "work", Partitions: partitions}}
		}
		resp := mustDo[*kmsg.OffsetFetchResponse](t, conn, req)
		if version < 8 {
			for _, p := range resp.Topics[0].Partitions {
				got = append(got, fmt.Sprint(p.Partition, p.Offset, p.LeaderEpoch, *p.Metadata))
			}
			return got
		}
		for _, p := range resp.Groups[0].Topics[0].Partitions {
			got = append(got, fmt.Sprint(p.Partition, p.Offset, p.LeaderEpoch, *p.Metadata))
		}
		return got
	}
	for v := int16(1); v <= 8; v++ {
		mustDo[kmsg.Response](t, conn, offsetCommitRequest(max(v, 2), "g", int64(v)))
		want := fmt.Sprintf("1 %d -1note", v)
		if v >= 6 {
			want = fmt.Sprintf("1 %d 3note", v)
		}
		same(t, "named partitions", fetch(v, []int32{0, 1, 1}), []string{"0 -1 -1", want})
		if v >= 2 {
			same(t, "all partitions", fetch(v, nil), []string{want})
		}
	}
}

func TestFindCoordinator(t *testing.T) {
	server := kt.Start(t)
	conn := kt.Dial(t, server.Addr)
	one := mustDo[*kmsg.FindCoordinatorResponse](t, conn, &kmsg.FindCoordinatorRequest{CoordinatorKey: "g"})
	same(t, "v0", fmt.Sprintf("%d %s:%d", one.NodeID, one.Host, one.Port), "1 "+server.Addr)
	many := mustDo[*kmsg.FindCoordinatorResponse](t, conn, &kmsg.FindCoordinatorRequest{Version: 4, CoordinatorKeys: []string{"g", "h"}}).Coordinators
	same(t, "v4", fmt.Sprintf("%s %s %s:%d", many[0].Key, many[1].Key, many[1].Host, many[1].Port), "g h "+server.Addr)
	refused := conn.Do(&kmsg.FindCoordinatorRequest{Version: 2, CoordinatorKey: "txn", CoordinatorType: 1}).(*kmsg.FindCoordinatorResponse)
	same(t, "transactions", refused.ErrorCode, kerr.ClusterAuthorizationFailed.Code)
}

func TestShutdownAnswersAWaitingJoin(t *testing.T) {
	server := kt.Start(t)
	first, second := kt.Dial(t, server.Addr), kt.Dial(t, server.Addr)
	mustDo[kmsg.Response](t, first, joinRequest(3, "g"))
	second.Send(joinRequest(3, "g"))
	for deadline := time.Now().Add(time.Minute); server.Kafka.Status().Groups.Members < 2 && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
	server.Stop()
	same(t, "answer", second.Receive(joinRequest(3, "g")).(*kmsg.JoinGroupResponse).ErrorCode, kerr.NotCoordinator.Code)
}

func TestCommitDoesNotWaitOutALongCommitInterval(t *testing.T) {
	t.Parallel()
	f := newFlock(t, func(c *kt.Config) { c.Broker = func(o *broker.Options) { o.CommitInterval = time.Hour } })
	conn := kt.Dial(t, f.server.Addr)
	for offset := range int64(100) {
		mustDo[kmsg.Response](t, conn, offsetCommitRequest(8, "g", offset))
	}
}

// BenchmarkOffsetCommit is one client that commits synchronously in a loop, with the default commit_interval and a disk in memory.
func BenchmarkOffsetCommit(b *testing.B) {
	server := kt.Start(b, func(c *kt.Config) {
		c.Broker = func(o *broker.Options) {
			o.CommitInterval, o.Topics = 50*time.Millisecond, []broker.TopicSpec{{Name: "work", Partitions: 4}}
		}
	})
	conn := kt.Dial(b, server.Addr)
	for offset := int64(0); b.Loop(); offset++ {
		if err := firstError(reflect.ValueOf(conn.Do(offsetCommitRequest(8, "g", offset))).Elem()); err != nil {
			b.Fatal(err)
		}
	}
}
