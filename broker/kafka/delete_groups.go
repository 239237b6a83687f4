package kafka

import (
	"slices"

	"github.com/twmb/franz-go/pkg/kmsg"
)

func (s *Server) deleteGroups(_ *request, req *kmsg.DeleteGroupsRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.DeleteGroupsResponse)
	first := firstTimes[string]()
	ids := slices.DeleteFunc(req.Groups, func(id string) bool { return !first(id) })
	for i, err := range s.groups.Delete(s.stopped, ids) {
		resp.Groups = append(resp.Groups, kmsg.DeleteGroupsResponseGroup{Group: ids[i], ErrorCode: groupErrorCode(err)})
	}
	return resp
}
