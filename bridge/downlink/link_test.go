package downlink

import (
	"slices"
	"strings"
	"testing"
	"time"

	"ferry/storage/batch"
)

func TestCommandsOvertakeABacklogUnderARateLimit(t *testing.T) {
	t.Parallel()
	const readings, commands = 3000, 5 // five minutes of the link, and five seconds
	c := newCentre(t).withTopic()
	c.mirror.RateLimit = 10_000
	b := c.card()
	reading := batch.Record{Timestamp: b.Clock.Now().UnixMilli(), Value: make([]byte, 1000)}
	produceTo(t, b.Broker, "readings", slices.Repeat([]batch.Record{reading}, readings)...)
	device := c.start(b).reading().device("pump", "set/#")
	drained := func() int64 {
		if topic := c.Topic("readings"); topic != nil {
			return topic.Partition(0).LogEnd()
		}
		return 0
	}
	await(t, "the drain to begin", func() bool { return drained() > 0 })
	before, payload := drained(), strings.Repeat("x", 10_000)
	for range commands {
		c.send("set/a", payload)
		obey(t, device, payload)
	}
	if passed := drained() - before; passed >= 25 { // taking turns with the backlog lets about 37 pass
		t.Errorf("%d readings went up while %d commands came down", passed, commands)
	}
}

func TestCommandsSpendTheDailyBudgetAndWaitForTheNextDay(t *testing.T) {
	t.Parallel()
	const budget = 50_000
	c := newCentre(t).withTopic()
	c.mirror.DailyBudget = budget
	b := c.card()
	n := c.start(b).reading()
	device := n.device("pump", "set/#")
	c.send("set/a", "1")
	obey(t, device, "1")
	c.send("elsewhere", strings.Repeat("x", budget))
	n.await("the problem", func(s Status) bool { return strings.Contains(s.Problem, "daily_budget is spent") })
	c.send("set/a", "late")
	c.pass(b, 25*time.Hour)
	c.send("set/a", "2")
	obey(t, device, "2")
	c.expect(Delivered, Refused, Expired, Delivered)
}
