package downlink

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"ferry/broker"
	"ferry/broker/brokertest"
	"ferry/broker/kafka/kafkatest"
	"ferry/configs"
	"ferry/internal/faultproxy"
	"ferry/storage/batch"
)

// centre is another Ferry, behind a link that can fail.
type centre struct {
	*brokertest.Broker
	t      *testing.T
	link   *faultproxy.Proxy
	mirror configs.Mirror
	config configs.Downlink
}

func newCentre(t *testing.T) *centre {
	link, err := faultproxy.Listen("")
	must(t, err)
	t.Cleanup(func() { _ = link.Close() })
	server := kafkatest.Start(t, func(c *kafkatest.Config) {
		c.Advertise, c.Broker = link.Addr(), func(o *broker.Options) { o.DefaultPartitions, o.DedupWindow = 1, 0 }
	})
	link.SetTarget(server.Addr)
	c := &centre{Broker: server.Broker, t: t, link: link, mirror: configs.NewMirror("central", link.Addr()), config: testConfig()}
	c.mirror.Linger, c.mirror.MaxBackoff, c.mirror.Compression, c.config.Mirror = 0, 10*time.Millisecond, "none", "central"
	return c
}

// withTopic creates the topic of the commands.
func (c *centre) withTopic() *centre {
	_, err := c.EnsureTopic(c.t.Context(), topicName)
	must(c.t, err)
	return c
}

// card returns a gateway's broker whose clock is a day behind the centre's.
func (c *centre) card() *brokertest.Broker {
	b := newBroker(c.t, c.mirror)
	b.Clock.SetSynchronised(false)
	b.Clock.Advance(time.Second) // the broker may have asked already, and keeps the answer so long
	b.Clock.Step(c.Clock.Now().Sub(b.Clock.Now()) - 24*time.Hour)
	return b
}

func (c *centre) start(b *brokertest.Broker) *node {
	return startNode(c.t, b.Broker, c.config, c.mirror)
}

// startWithAWaitingCommand returns a gateway that has stored the command "1" for a pump that is away.
func (c *centre) startWithAWaitingCommand() (*brokertest.Broker, *node) {
	b := c.card()
	n := c.start(b).reading()
	n.device("pump", "set/#").Disconnect()
	c.send("set/a", "1")
	n.holds(1)
	return b, n
}

// pass moves the clocks of the centre and of a gateway.
func (c *centre) pass(b *brokertest.Broker, d time.Duration) {
	c.Clock.Advance(d)
	b.Clock.Advance(d)
}

func (c *centre) send(key, value string, headers ...string) {
	produce(c.t, c.Broker.Broker, order(c.Clock.Now(), key, value, headers...))
}

func (c *centre) expect(outcomes ...Outcome) {
	c.t.Helper()
	expectReceipts(c.t, c.Broker.Broker, outcomes...)
}

func TestMissingTopicOutageAndSize(t *testing.T) {
	t.Parallel()
	c := newCentre(t)
	b := c.card()
	n := c.start(b).await("the problem", func(s Status) bool { return strings.Contains(s.Problem, "has no topic commands.gw") && !s.LinkDown })
	_, err := c.EnsureTopic(t.Context(), topicName)
	must(t, err)
	device := n.reading().device("pump", "set/#")
	c.send("set/a", "1")
	obey(t, device, "1")
	c.expect(Delivered)

	c.link.SetMode(faultproxy.Down)
	n.await("the outage", func(s Status) bool { return s.LinkDown && s.Problem != "" })
	c.send("set/a", "late")
	c.pass(b, time.Hour)
	c.send("set/a", strings.Repeat("x", 65<<10))
	produce(t, c.Broker.Broker, order(c.Clock.Now().Add(time.Minute), "set/a", "from a clock that is ahead"))
	c.send("set/a", "2")
	c.link.SetMode(faultproxy.Pass)
	obey(t, device, "2")
	c.expect(Delivered, Expired, Refused, Refused, Delivered)
}

func TestSharedTopic(t *testing.T) {
	t.Parallel()
	c := newCentre(t)
	c.config.Topic = topicName
	c.send("set/a", "x", "ferry-to", "gw-2")
	n := c.start(c.card()).reading()
	device := n.device("pump", "set/#")
	c.send("set/a", "x")
	c.send("set/a", "x", "ferry-to", "gw-2")
	c.send("set/a", "1", "ferry-to", "gw")
	c.send("set/a", "2", "ferry-to", "*")
	obey(t, device, "1", "2")
	c.expect(Delivered, Delivered)
	n.await("the count", func(s Status) bool { return s.Unaddressed == 1 })
}

func TestANewCardGivesEveryCommandItsReceipt(t *testing.T) {
	t.Parallel()
	c := newCentre(t).withTopic()
	n := c.start(c.card()).reading()
	c.send("set/a", "1")
	c.expect(NoSubscriber)
	n.stop()
	const count = minLookBack + 100
	produce(t, c.Broker.Broker, slices.Repeat([]batch.Record{order(c.Clock.Now(), "set/a", "x")}, count)...)
	c.Clock.Advance(time.Hour)
	c.start(c.card())
	c.expect(append([]Outcome{NoSubscriber}, slices.Repeat([]Outcome{Unknown}, count)...)...)
}

func TestANewCardGivesAReceiptWhereRetentionHasLeftNone(t *testing.T) {
	t.Parallel()
	c := newCentre(t).withTopic()
	n := c.start(c.card()).reading()
	c.send("set/a", "1")
	c.expect(NoSubscriber)
	n.stop()
	for _, name := range []string{topicName, broker.TopicReceipts} {
		must(t, c.Topic(name).Partition(0).DeleteRecords(t.Context(), 1))
	}
	c.send("set/a", "2")
	c.Clock.Advance(time.Hour)
	c.start(c.card())
	c.expect(Unknown)
}

func TestDesiredStateOfMoreKeysThanTheTableHolds(t *testing.T) {
	t.Parallel()
	for _, upstream := range []bool{false, true} {
		t.Run(fmt.Sprint("upstream ", upstream), func(t *testing.T) {
			t.Parallel()
			const keys = maxCommands + 50
			c, b := newCentre(t), newBroker(t)
			c.config.Retain, c.config.Expiry = true, 0
			log := c.Broker
			if !upstream {
				log, c.config.Mirror = b, ""
			}
			var history []batch.Record
			for i := range 2 * keys {
				history = append(history, order(log.Clock.Now(), fmt.Sprint("set/", i%keys), fmt.Sprint(i/keys), "ferry-guid", fmt.Sprint(i)))
			}
			if upstream { // neither a repeat nor a refused record replaces anything
				history = append(history, history[0], order(log.Clock.Now(), "set/1", "x", "ferry-to", "another"))
				produce(t, log.Broker, history...)
				b = c.card()
				c.start(b)
				expectReceipts(t, b.Broker, slices.Concat(slices.Repeat([]Outcome{Expired}, keys), slices.Repeat([]Outcome{Delivered}, keys), []Outcome{Refused})...)
				return
			}
			// A local topic has no receipts to go by, so only a ledger that knows it gives any for what came before the start.
			n := startNode(t, b.Broker, c.config).reading()
			produce(t, b.Broker, order(b.Clock.Now(), "set/0", "first"))
			expectReceipts(t, b.Broker, Delivered)
			n.stop()
			produce(t, b.Broker, history...)
			startNode(t, b.Broker, c.config)
			expectReceipts(t, b.Broker, slices.Concat([]Outcome{Delivered}, slices.Repeat([]Outcome{Expired}, keys), slices.Repeat([]Outcome{Delivered}, keys))...)
		})
	}
}

// Without a trailing fetch, the second command of a pair comes with the first or a whole round trip after it.
func TestCommandThatJustMissesAFetch(t *testing.T) {
	t.Parallel()
	const roundTrip = 200 * time.Millisecond
	c := newCentre(t).withTopic()
	c.link.Shape(0, roundTrip)
	device := c.start(c.card()).reading().device("pump", "set/#")
	await(t, "a pair that comes half a round trip apart", func() bool {
		time.Sleep(2 * roundTrip) // a poll waits again
		c.send("set/a", "1")
		time.Sleep(roundTrip / 8)
		c.send("set/a", "2")
		obey(t, device, "1")
		first := time.Now()
		obey(t, device, "2")
		return roundTrip/4 < time.Since(first) && time.Since(first) < 3*roundTrip/4
	})
	c.send("set/a", strings.Repeat("x", 2*trailBytes))
	c.send("set/a", "3")
	obey(t, device, strings.Repeat("x", 2*trailBytes), "3")
}

func TestANewCardKnowsARepeatOfWhatItDoesNotLookAt(t *testing.T) {
	t.Parallel()
	c := newCentre(t).withTopic()
	c.config.Topic = topicName
	n := c.start(c.card()).reading()
	c.send("set/a", "1", "ferry-to", "gw", "ferry-guid", "one")
	c.expect(NoSubscriber)
	n.stop()
	produce(t, c.Broker.Broker, slices.Repeat([]batch.Record{order(c.Clock.Now(), "set/a", "x", "ferry-to", "gw-2")}, maxAudited)...)
	c.send("set/a", "1", "ferry-to", "gw", "ferry-guid", "one")
	if end := c.Topic(topicName).Partition(0).LogEnd(); end != maxAudited+2 {
		t.Fatalf("the centre has dropped the repeat: its log ends at %d", end)
	}
	c.Clock.Advance(time.Second)
	device := c.start(c.card()).reading().device("pump", "set/#")
	c.send("set/a", "2", "ferry-to", "gw")
	obey(t, device, "2")
	c.expect(NoSubscriber, Delivered)
}

func TestDesiredState(t *testing.T) {
	t.Parallel()
	c := newCentre(t)
	c.config.Retain, c.config.Expiry = true, 0
	for _, name := range []string{topicName, broker.TopicReceipts} { // or the centre's cleaner races with the month that passes below
		_, err := c.CreateTopic(t.Context(), broker.TopicSpec{Name: name, Settings: map[string]string{"retention.ms": "-1"}})
		must(t, err)
	}
	c.send("set/a", "1")
	n := c.start(c.card()).reading()
	c.expect(Delivered)
	device := n.device("pump", "set/#")
	obey(t, device, "1")

	c.link.SetMode(faultproxy.Stall) // the waiting fetch is answered with the first of these alone
	c.send("set/a", "2")
	c.send("set/b", "gone")
	c.send("set/a", "3")
	produce(t, c.Broker.Broker, batch.Record{Timestamp: c.Clock.Now().UnixMilli(), Key: []byte("set/b")})
	c.link.SetMode(faultproxy.Pass)
	obey(t, device, "3", "")
	c.expect(Delivered, Expired, Expired, Delivered, Delivered)
	n.stop()

	c.Clock.Advance(30 * 24 * time.Hour)
	c.link.SetMode(faultproxy.Down)
	n = c.start(c.card())
	device = n.device("pump", "set/#")
	c.link.SetMode(faultproxy.Pass)
	obey(t, device, "3")
	c.send("set/a", "4")
	obey(t, device, "4")
	c.expect(Delivered, Expired, Expired, Delivered, Delivered, Delivered)
}

func TestBacklogShowsAClockThatIsAhead(t *testing.T) {
	t.Parallel()
	const lead = 10 * time.Minute
	c := newCentre(t).withTopic()
	b := c.card()
	n := c.start(b).reading()
	device := n.device("pump", "set/#")
	c.send("set/a", "1")
	obey(t, device, "1")
	c.expect(Delivered)

	c.link.SetMode(faultproxy.Down)
	n.cutOff()
	produce(t, c.Broker.Broker, order(c.Clock.Now().Add(lead), "set/a", "late"))
	c.pass(b, lead) // its timestamp is now the centre's time
	produce(t, c.Broker.Broker, order(c.Clock.Now().Add(lead), "set/b", "x"))
	c.link.SetMode(faultproxy.Pass)
	c.expect(Delivered, Expired, Refused)
	device.Ping()
}

func TestProducerWhoseClockIsKnownToBeAhead(t *testing.T) {
	t.Parallel()
	const lead = 10 * time.Minute
	c := newCentre(t).withTopic()
	b := c.card()
	n := c.start(b).reading()
	device := n.device("pump", "set/#")
	c.send("set/a", "1") // once that has come, the gateway knows the time
	obey(t, device, "1")
	produce(t, c.Broker.Broker, order(c.Clock.Now().Add(lead), "set/a", "x"))
	if r := expectReceipts(t, c.Broker.Broker, Delivered, Refused)[1]; !strings.Contains(r.Reason, "too far ahead") {
		t.Errorf("receipt %+v", r)
	}
	n.stop()

	c.Clock.Advance(time.Second)
	produce(t, c.Broker.Broker, order(c.Clock.Now().Add(lead), "set/a", "late"))
	c.Clock.Advance(lead) // its timestamp is now the centre's time
	b = b.Restart()
	b.Clock.Advance(lead + time.Second)
	device = c.start(b).reading().device("pump", "")
	c.expect(Delivered, Refused, Expired)
	c.send("set/a", "3") // the clock has been put right
	obey(t, device, "3")
}
