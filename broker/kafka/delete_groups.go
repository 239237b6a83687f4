package kafka

import (
	"cmp"
	"slices"

	"github.com/twmb/franz-go/pkg/kmsg"
)

func (s *Server) deleteGroups(r *request, req *kmsg.DeleteGroupsRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.DeleteGroupsResponse)
	first := firstTimes[string]()
	ids := slices.DeleteFunc(req.Groups, func(id string) bool { return !first(id) })
	groups, elsewhere := s.groups.Coordinator()
	ids = slices.DeleteFunc(ids, func(id string) bool {
		err := cmp.Or(r.mayManageGroup(id), elsewhere)
		if err != nil {
			resp.Groups = append(resp.Groups, kmsg.DeleteGroupsResponseGroup{Group: id, ErrorCode: groupErrorCode(err)})
		}
		return err != nil
	})
	if elsewhere != nil {
		return resp
	}
	for i, err := range groups.Delete(s.stopped, ids) {
		resp.Groups = append(resp.Groups, kmsg.DeleteGroupsResponseGroup{Group: ids[i], ErrorCode: groupErrorCode(err)})
	}
	return resp
}
