package kafka

import "github.com/twmb/franz-go/pkg/kmsg"

// listPartitionReassignments lists none: on one node a partition has nowhere to move.
func (s *Server) listPartitionReassignments(_ *request, req *kmsg.ListPartitionReassignmentsRequest) kmsg.Response {
	return req.ResponseKind()
}
