package kafka

import (
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	groupCoordinator       = 0
	transactionCoordinator = 1
)

// findCoordinator names this node for every group. From v4 a request holds many keys.
func (s *Server) findCoordinator(r *request, req *kmsg.FindCoordinatorRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.FindCoordinatorResponse)
	found := kmsg.NewFindCoordinatorResponseCoordinator()
	found.NodeID, found.Port = -1, -1
	switch req.CoordinatorType {
	case groupCoordinator:
		found.NodeID = s.broker.NodeID()
		found.Host, found.Port = r.advertised()
	case transactionCoordinator:
		// librdkafka retries most other codes, and Java hides the message of the transactional one.
		found.ErrorCode, found.ErrorMessage = errorFields(refuse(kerr.ClusterAuthorizationFailed, "Ferry does not serve transactions"))
	default:
		found.ErrorCode, found.ErrorMessage = errorFields(refuse(kerr.InvalidRequest, "Ferry coordinates only consumer groups"))
	}
	resp.ErrorCode, resp.ErrorMessage = found.ErrorCode, found.ErrorMessage
	resp.NodeID, resp.Host, resp.Port = found.NodeID, found.Host, found.Port
	for _, found.Key = range req.CoordinatorKeys {
		resp.Coordinators = append(resp.Coordinators, found)
	}
	return resp
}
