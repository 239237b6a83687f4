package group

import (
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"

	"ferry/broker"
)

// mirrorPrefix starts the names of the read-only groups that show the mirrors' positions.
const mirrorPrefix = "ferry-mirror-"

// errReadOnly is an error that no client retries.
var errReadOnly error = kerr.GroupAuthorizationFailed

// reserved covers names that no mirror has yet, so that adding a mirror never hides a group.
func reserved(groupID string) bool { return strings.HasPrefix(groupID, mirrorPrefix) }

func (c *Coordinator) mirror(groupID string) *broker.Hold {
	if name, ok := strings.CutPrefix(groupID, mirrorPrefix); ok {
		return c.broker.Hold(name)
	}
	return nil
}

func mirrorSummary(hold *broker.Hold) Summary {
	return Summary{ID: mirrorPrefix + hold.Name(), State: Empty, ProtocolType: consumerProtocolType}
}

func (c *Coordinator) mirrorOffsets(hold *broker.Hold) []Offset {
	var offsets []Offset
	for _, topic := range c.broker.Topics() {
		if !hold.Covers(topic) {
			continue
		}
		for _, p := range topic.Partitions() {
			offsets = append(offsets, Offset{Topic: topic.Name(), Partition: p.Index(), Offset: hold.Position(p), LeaderEpoch: -1})
		}
	}
	return offsets
}
