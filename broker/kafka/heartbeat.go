package kafka

import (
	"github.com/twmb/franz-go/pkg/kmsg"

	"ferry/broker/group"
)

func (s *Server) heartbeat(r *request, req *kmsg.HeartbeatRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.HeartbeatResponse)
	if resp.ErrorCode = errorCode(r.mayUseGroup(req.Group)); resp.ErrorCode != 0 {
		return resp
	}
	who := group.Identity{MemberID: req.MemberID, InstanceID: req.InstanceID}
	resp.ErrorCode = groupErrorCode(s.groups.Heartbeat(req.Group, who, req.Generation))
	return resp
}
