package kafka

import "github.com/twmb/franz-go/pkg/kmsg"

// listPartitionReassignments lists none: on one node a partition has nowhere to move.
func (s *Server) listPartitionReassignments(r *request, req *kmsg.ListPartitionReassignmentsRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.ListPartitionReassignmentsResponse)
	resp.ErrorCode, resp.ErrorMessage = errorFields(r.mayManageNode())
	return resp
}
