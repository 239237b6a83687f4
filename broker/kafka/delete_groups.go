package kafka

import (
	"slices"

	"github.com/twmb/franz-go/pkg/kmsg"
)

func (s *Server) deleteGroups(r *request, req *kmsg.DeleteGroupsRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.DeleteGroupsResponse)
	first := firstTimes[string]()
	ids := slices.DeleteFunc(req.Groups, func(id string) bool { return !first(id) })
	ids = slices.DeleteFunc(ids, func(id string) bool {
		err := r.mayManageGroup(id)
		if err != nil {
			resp.Groups = append(resp.Groups, kmsg.DeleteGroupsResponseGroup{Group: id, ErrorCode: errorCode(err)})
		}
		return err != nil
	})
	for i, err := range s.groups.Delete(s.stopped, ids) {
		resp.Groups = append(resp.Groups, kmsg.DeleteGroupsResponseGroup{Group: ids[i], ErrorCode: groupErrorCode(err)})
	}
	return resp
}
