package kafka

import (
	"github.com/twmb/franz-go/pkg/kmsg"

	"ferry/broker/group"
)

func (s *Server) heartbeat(r *request, req *kmsg.HeartbeatRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.HeartbeatResponse)
	groups, err := s.coordinatorUnless(r.mayUseGroup(req.Group))
	if resp.ErrorCode = groupErrorCode(err); err != nil {
		return resp
	}
	who := group.Identity{MemberID: req.MemberID, InstanceID: req.InstanceID}
	resp.ErrorCode = groupErrorCode(groups.Heartbeat(req.Group, who, req.Generation))
	return resp
}
