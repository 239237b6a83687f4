//go:build interop

package differential

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	kt "ferry/broker/kafka/kafkatest"
)

func join(group, member string) *kmsg.JoinGroupRequest {
	return &kmsg.JoinGroupRequest{
		Version: 9, Group: group, MemberID: member, SessionTimeoutMillis: 60_000, RebalanceTimeoutMillis: 60_000,
		ProtocolType: "test", Protocols: []kmsg.JoinGroupRequestProtocol{{Name: "range", Metadata: []byte("wishes")}},
	}
}

// syncGroup gives each of the members its position as its assignment.
func syncGroup(group, member string, generation int32, members ...string) *kmsg.SyncGroupRequest {
	req := &kmsg.SyncGroupRequest{Version: 5, Group: group, MemberID: member, Generation: generation, ProtocolType: new("test"), Protocol: new("range")}
	for i, id := range members {
		req.GroupAssignment = append(req.GroupAssignment, kmsg.SyncGroupRequestGroupAssignment{MemberID: id, MemberAssignment: fmt.Append(nil, i)})
	}
	return req
}

func heartbeat(group, member string, generation int32) *kmsg.HeartbeatRequest {
	return &kmsg.HeartbeatRequest{Version: 4, Group: group, MemberID: member, Generation: generation}
}

func leave(group, member string) *kmsg.LeaveGroupRequest {
	return &kmsg.LeaveGroupRequest{Version: 5, Group: group, MemberID: member, Members: []kmsg.LeaveGroupRequestMember{{MemberID: member}}}
}

func describe(groups ...string) *kmsg.DescribeGroupsRequest {
	return &kmsg.DescribeGroupsRequest{Version: 5, Groups: groups}
}

func commit(group, member string, generation int32, topic string, offsets ...int64) *kmsg.OffsetCommitRequest {
	t := kmsg.OffsetCommitRequestTopic{Topic: topic}
	for i, offset := range offsets {
		t.Partitions = append(t.Partitions, kmsg.OffsetCommitRequestTopicPartition{Partition: int32(i), Offset: offset, Metadata: new("note")})
	}
	return &kmsg.OffsetCommitRequest{Version: 8, Group: group, MemberID: member, Generation: generation, RetentionTimeMillis: -1, Topics: []kmsg.OffsetCommitRequestTopic{t}}
}

// committed asks for all of a group's offsets if no partition is given.
func committed(group, topic string, partitions ...int32) *kmsg.OffsetFetchRequest {
	req := &kmsg.OffsetFetchRequest{Version: 8, Group: group, Groups: []kmsg.OffsetFetchRequestGroup{{Group: group}}}
	if partitions != nil {
		req.Topics = []kmsg.OffsetFetchRequestTopic{{Topic: topic, Partitions: partitions}}
		req.Groups[0].Topics = []kmsg.OffsetFetchRequestGroupTopic{{Topic: topic, Partitions: partitions}}
	}
	return req
}

func deleteOffset(group, topic string, partition int32) *kmsg.OffsetDeleteRequest {
	return &kmsg.OffsetDeleteRequest{Group: group, Topics: []kmsg.OffsetDeleteRequestTopic{
		{Topic: topic, Partitions: []kmsg.OffsetDeleteRequestTopicPartition{{Partition: partition}}},
	}}
}

// awaitCoordinator waits for Kafka to create and load its offsets topic.
func (s *side) awaitCoordinator() {
	s.awaitClean(&kmsg.FindCoordinatorRequest{CoordinatorKey: "any"})
	s.awaitClean(committed("any", ""))
}

// joinAs sends a join that is answered at once, and names the member id in the answer.
func (s *side) joinAs(alias, label string, req *kmsg.JoinGroupRequest) string {
	resp := s.conn.Do(req).(*kmsg.JoinGroupResponse)
	if resp.MemberID != "" {
		s.aliases[resp.MemberID] = alias
	}
	s.note(fmt.Sprintf("%s (JoinGroup v%d)", label, req.Version), resp)
	return resp.MemberID
}

// stableGroup returns the only member of a new group in generation 1.
func (s *side) stableGroup(first *kmsg.JoinGroupRequest) string {
	first.MemberID = s.joinAs("A", "first join", first)
	if first.Version >= 4 {
		s.joinAs("A", "join with the id", first)
	}
	s.same("assign", kt.At(min(first.Version, 5), syncGroup(first.Group, first.MemberID, 1, first.MemberID)))
	return first.MemberID
}

func TestGroupVersions(t *testing.T) {
	compare(t, func(s *side) {
		s.awaitCoordinator()
		for _, v := range versions(0, 4) {
			s.same("find", &kmsg.FindCoordinatorRequest{Version: v, CoordinatorKey: "g", CoordinatorKeys: []string{"g", ""}})
		}
		for _, v := range versions(0, 9) {
			group := fmt.Sprint("version-", v)
			a := s.stableGroup(kt.At(v, join(group, "")))
			s.same("heartbeat", kt.At(min(v, 4), heartbeat(group, a, 1)))
			s.same("describe", kt.At(min(v, 5), describe(group, "version-unknown")))
			s.same("a stranger leaves", kt.At(min(v, 5), leave(group, "stranger")))
			s.same("leave", kt.At(min(v, 5), leave(group, a)))
			s.same("empty", kt.At(min(v, 5), describe(group)))
			s.same("delete", &kmsg.DeleteGroupsRequest{Version: min(v, 2), Groups: []string{group, "version-unknown"}})
		}
	})
}

func TestGroupRefusals(t *testing.T) {
	compare(t, func(s *side) {
		s.awaitCoordinator()
		const group = "refusals"
		s.same("no group id", join("", ""))
		s.same("an unknown member of an unknown group", join(group, "stranger"))
		s.same("too short a session", with(join(group, ""), func(r *kmsg.JoinGroupRequest) { r.SessionTimeoutMillis = 1 }))
		s.same("too long a session", with(join(group, ""), func(r *kmsg.JoinGroupRequest) { r.SessionTimeoutMillis = 1 << 30 }))
		s.same("no protocols", with(join(group, ""), func(r *kmsg.JoinGroupRequest) { r.Protocols = nil }))
		for _, unknown := range []string{"refusals-unknown", ""} {
			s.same("heartbeat to group "+unknown, heartbeat(unknown, "stranger", 1))
			s.same("sync to group "+unknown, syncGroup(unknown, "stranger", 1))
			s.same("leave group "+unknown, leave(unknown, "stranger"))
		}

		a := s.stableGroup(join(group, ""))
		s.same("another protocol type", with(join(group, ""), func(r *kmsg.JoinGroupRequest) { r.ProtocolType = "other" }))
		s.same("no common protocol", with(join(group, ""), func(r *kmsg.JoinGroupRequest) { r.Protocols[0].Name = "other" }))
		s.same("an unknown member", join(group, "stranger"))
		s.same("a stranger's heartbeat", heartbeat(group, "stranger", 1))
		s.same("a heartbeat of another generation", heartbeat(group, a, 2))
		s.same("a sync of another generation", syncGroup(group, a, 2))
		s.same("a sync of another protocol", with(syncGroup(group, a, 1), func(r *kmsg.SyncGroupRequest) { r.Protocol = new("other") }))
		s.same("a repeated sync", syncGroup(group, a, 1))
		s.same("delete while in use", &kmsg.DeleteGroupsRequest{Version: 2, Groups: []string{group}})
		s.same("operations", with(describe(group), func(r *kmsg.DescribeGroupsRequest) { r.IncludeAuthorizedOperations = true }))
		for _, list := range []*kmsg.ListGroupsRequest{
			{}, {Version: 4, StatesFilter: []string{"stable"}}, {Version: 4, StatesFilter: []string{"Empty"}},
			{Version: 5, TypesFilter: []string{"Classic"}}, {Version: 5, TypesFilter: []string{"consumer"}},
		} {
			resp := s.conn.Do(list).(*kmsg.ListGroupsResponse)
			resp.Groups = slices.DeleteFunc(resp.Groups, func(g kmsg.ListGroupsResponseGroup) bool { return g.Group != group })
			s.note(fmt.Sprint("list ", list), resp)
		}
	})
}

func TestRebalance(t *testing.T) {
	compare(t, func(s *side) {
		s.awaitCoordinator()
		const group = "rebalance"
		topic := s.topic(group, 1)
		a := s.stableGroup(join(group, ""))
		b := s.joinAs("B", "a second member", join(group, ""))
		second := kt.Dial(t, s.addr)
		second.Send(join(group, b))
		s.await(describe(group), "PreparingRebalance")
		s.same("preparing", describe(group))
		s.same("heartbeat while preparing", heartbeat(group, a, 1))
		s.same("sync while preparing", syncGroup(group, a, 1))
		s.same("commit while preparing", commit(group, a, 1, topic, 1))
		s.same("the leader joins again", join(group, a))
		s.note("the follower's join", second.Receive(join(group, b)))
		s.same("completing", describe(group))
		s.same("heartbeat while completing", heartbeat(group, a, 2))
		s.same("commit while completing", commit(group, a, 2, topic, 2))
		second.Send(syncGroup(group, b, 2))
		s.same("the leader assigns", syncGroup(group, a, 2, a, b))
		s.note("the follower's share", second.Receive(syncGroup(group, b, 2)))
		s.same("stable", describe(group))
		s.same("a follower joins again, unchanged", join(group, b))
		s.same("commit of an old generation", commit(group, a, 1, topic, 3))
		s.same("a stranger's commit", commit(group, "stranger", 2, topic, 4))
		s.same("a commit from outside", commit(group, "", -1, topic, 5))
		s.same("delete an offset in use", deleteOffset(group, topic, 0))
		s.same("the leader leaves", leave(group, a))
		s.same("the follower takes over", join(group, b))
		s.same("what was committed", committed(group, topic))
	})
}

func TestStaticMembers(t *testing.T) {
	compare(t, func(s *side) {
		s.awaitCoordinator()
		const group = "static"
		static := func(member string) *kmsg.JoinGroupRequest {
			return with(join(group, member), func(r *kmsg.JoinGroupRequest) { r.InstanceID = new("line-1") })
		}
		beat := func(member, instance string) *kmsg.HeartbeatRequest {
			return with(heartbeat(group, member, 1), func(r *kmsg.HeartbeatRequest) { r.InstanceID = &instance })
		}
		old := s.joinAs("old", "no id is required", static(""))
		s.same("assign", syncGroup(group, old, 1, old))
		s.joinAs("middle", "restarted, as an older client", kt.At(5, static("")))
		current := s.joinAs("new", "restarted", static(""))
		s.same("it keeps its assignment", syncGroup(group, current, 1))
		s.same("the replaced one beats", beat(old, "line-1"))
		s.same("the replaced one joins", static(old))
		s.same("an unknown instance", beat(current, "line-2"))
		s.same("describe", describe(group))
		s.same("removed by instance", with(leave(group, ""), func(r *kmsg.LeaveGroupRequest) {
			r.Members = []kmsg.LeaveGroupRequestMember{{InstanceID: new("line-2")}, {InstanceID: new("line-1"), MemberID: old}, {InstanceID: new("line-1")}}
		}))
		s.same("empty", describe(group))
	})
}

func TestCommittedOffsets(t *testing.T) {
	compare(t, func(s *side) {
		s.awaitCoordinator()
		const group = "commits"
		topic := s.topic(group, 2)
		s.same("a member of an unknown group", commit(group, "stranger", 1, topic, 1))
		for _, v := range versions(1, 8) {
			s.same("nothing yet", kt.At(v, committed("commits-unknown", topic, 0)))
			s.same("two partitions and a missing one", kt.At(max(v, 2), commit(group, "", -1, topic, int64(v), 1<<40, 7)))
			s.same("read back", kt.At(v, committed(group, topic, 0, 1, 2)))
		}
		s.same("unknown topic", commit(group, "", -1, "commits-unknown", 1))
		s.same("a negative offset", commit(group, "", -1, topic, -5))
		note := func(label string, metadata *string) {
			s.same(label, with(commit(group, "", -1, topic, 9), func(r *kmsg.OffsetCommitRequest) { r.Topics[0].Partitions[0].Metadata = metadata }))
		}
		note("too long a note", new(strings.Repeat("n", 5000)))
		note("no note", nil)
		s.same("all of them", committed(group, topic))
		s.same("such a group", describe(group))
		s.same("delete one", deleteOffset(group, topic, 0))
		s.same("delete one of a missing partition", deleteOffset(group, topic, 5))
		s.same("delete one of an unknown group", deleteOffset("commits-unknown", topic, 0))
		s.same("what is left", committed(group, topic))
		s.same("delete the group", &kmsg.DeleteGroupsRequest{Version: 2, Groups: []string{group}})
		s.same("nothing is left", committed(group, topic))
	})
}
