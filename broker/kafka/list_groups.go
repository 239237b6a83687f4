package kafka

import (
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kmsg"
)

const classicGroupType = "classic"

// listGroups filters by state from v4, and by type from v5.
func (s *Server) listGroups(r *request, req *kmsg.ListGroupsRequest) kmsg.Response {
	resp := req.ResponseKind().(*kmsg.ListGroupsResponse)
	if !passesFilter(req.TypesFilter, classicGroupType) {
		return resp
	}
	for _, g := range s.groups.List() {
		if r.managesGroup(g.ID) && passesFilter(req.StatesFilter, string(g.State)) {
			resp.Groups = append(resp.Groups, kmsg.ListGroupsResponseGroup{
				Group: g.ID, ProtocolType: g.ProtocolType, GroupState: string(g.State), GroupType: classicGroupType,
			})
		}
	}
	return resp
}

func passesFilter(filter []string, value string) bool {
	return len(filter) == 0 ||
		slices.ContainsFunc(filter, func(wanted string) bool { return strings.EqualFold(strings.TrimSpace(wanted), value) })
}
