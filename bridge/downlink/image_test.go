package downlink

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"ferry/configs"
	"ferry/internal/faultproxy"
)

func TestCardThatGoesBackInTimeReplaysNothing(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"wiped", "image"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := newCentre(t).withTopic()
			b := c.card()
			n := c.start(b).reading()
			device := n.device("pump", "set/#")
			c.send("set/a", "1")
			obey(t, device, "1")
			c.expect(Delivered)
			n.stop()
			next, image := b.Restart(), c.card()
			if name == "image" {
				image = next.Kill()
				next = next.Kill()
			}

			n = c.start(next).reading()
			device = n.device("pump", "")
			c.send("set/a", "2")
			obey(t, device, "2")
			c.expect(Delivered, Delivered)
			c.send("set/a", "3")
			device.Next()
			c.link.SetMode(faultproxy.Down)
			n.stop()

			reboot(t)
			c.Clock.Advance(time.Second)
			n = c.start(image)
			device = n.device("pump", "set/#")
			c.pass(image, time.Second)
			c.send("set/a", "4") // after the start, and before the first contact
			c.link.SetMode(faultproxy.Pass)
			obey(t, device, "4")
			c.expect(Delivered, Delivered, Unknown, Delivered)
		})
	}
}

func TestImageReplaysNothingThoughNoReceiptGotOut(t *testing.T) {
	t.Parallel()
	for _, restored := range []bool{false, true} {
		t.Run(fmt.Sprint("restored ", restored), func(t *testing.T) {
			t.Parallel()
			c := newCentre(t).withTopic()
			b := c.card()
			n := c.start(b).reading()
			n.device("pump", "set/#").Disconnect()
			n.stop()
			image := b.Restart()
			c.send("set/a", "1")
			c.Clock.Advance(time.Second)
			if restored {
				n = c.start(image.Kill()).reading()
				n.device("pump", "").Next()
				c.link.SetMode(faultproxy.Down)
				n.stop()
				c.link.SetMode(faultproxy.Pass)
			}

			reboot(t)
			device := c.start(image.Kill()).reading().device("pump", "")
			c.send("set/a", "2")
			if restored {
				obey(t, device, "2")
				c.expect(Unknown, Delivered)
			} else {
				obey(t, device, "1", "2")
				c.expect(Delivered, Delivered)
			}
		})
	}
}

func TestImageOfARunningGatewayReplaysNothing(t *testing.T) {
	t.Parallel()
	c := newCentre(t).withTopic()
	b, n := c.startWithAWaitingCommand()
	image := b.FS.Kill()
	device := n.device("pump", "")
	obey(t, device, "1")
	c.expect(Delivered)
	c.send("set/a", "2") // it is not acknowledged, so it has no receipt
	device.Next()
	n.stop()

	reboot(t)
	c.pass(b, time.Second)
	device = c.start(putBack(t, b, image, c.mirror)).reading().device("pump", "")
	c.send("set/a", "3")
	obey(t, device, "3")
	c.expect(Delivered, Unknown, Delivered)
}

func TestSnapshotReplaysNothingThoughTheCentreHasNoTraceOfIt(t *testing.T) {
	t.Parallel()
	for _, boots := range []bool{false, true} {
		t.Run(fmt.Sprint("boots ", boots), func(t *testing.T) {
			t.Parallel()
			c := newCentre(t).withTopic()
			b, n := c.startWithAWaitingCommand()
			snapshot := b.FS.Kill()
			device := n.device("pump", "")
			device.Next()
			c.send("set/a", "2") // the snapshot has not read it
			device.Next()
			c.link.SetMode(faultproxy.Down)
			n.stop()

			if boots {
				reboot(t)
			}
			c.pass(b, time.Second)
			b = putBack(t, b, snapshot, c.mirror)
			// A clean stop before the first contact must not vouch for the snapshot.
			c.start(b).cutOff().stop()
			c.link.SetMode(faultproxy.Pass)
			device = c.start(b).reading().device("pump", "")
			c.send("set/a", "3")
			obey(t, device, "3")
			c.expect(Unknown, Unknown, Delivered)
		})
	}
}

func TestCommandsOutlastAKillAndACleanReboot(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"kill", "reboot", "kill, outage and reboot"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := newCentre(t).withTopic()
			b, n := c.startWithAWaitingCommand()
			killed := b.FS.Kill()
			n.stop()
			if name != "reboot" {
				b = putBack(t, b, killed, c.mirror)
			}
			if name == "kill, outage and reboot" {
				c.link.SetMode(faultproxy.Down)
				c.start(b).cutOff().stop()
				c.link.SetMode(faultproxy.Pass)
			}
			if name != "kill" {
				reboot(t)
			}
			c.send("set/a", "late", "ferry-expiry", "1s")
			c.send("set/a", "2")
			c.pass(b, 10*time.Second)
			obey(t, c.start(b).reading().device("pump", ""), "1", "2")
			c.expect(Delivered, Expired, Delivered)
		})
	}
}

func TestAfterAPowerCutCommandsGoFromTheStartOn(t *testing.T) {
	t.Parallel()
	c := newCentre(t).withTopic()
	b, n := c.startWithAWaitingCommand()
	card := b.FS.Kill()
	c.link.SetMode(faultproxy.Down)
	n.stop()
	reboot(t)
	c.send("set/a", "2")
	c.pass(b, time.Second)

	n = c.start(putBack(t, b, card, c.mirror))
	c.pass(b, time.Second)
	c.send("set/a", "3") // after the start, and before the first contact
	c.link.SetMode(faultproxy.Pass)
	c.expect(Unknown, Unknown)
	n.holds(1)
	c.pass(b, time.Second)
	c.config.Expiry *= 2 // the next run does not suspect it again
	n.set.Reload(n.declare(c.config))
	obey(t, n.device("pump", ""), "3")
	c.expect(Unknown, Unknown, Delivered)
}

func TestACommandThatRetentionTookFromAnImageIsNotCalledExpired(t *testing.T) {
	t.Parallel()
	c := newCentre(t).withTopic()
	b, n := c.startWithAWaitingCommand()
	n.stop()
	image := b.FS.Kill()
	n = c.start(b).reading()
	n.device("pump", "").Next()
	c.link.SetMode(faultproxy.Down)
	n.stop()
	must(t, c.Topic(topicName).Partition(0).DeleteRecords(t.Context(), 1))
	reboot(t)
	c.link.SetMode(faultproxy.Pass)
	c.start(putBack(t, b, image, c.mirror))
	c.expect(Unknown)
}

func TestRenamingADownlinkAndBackReplaysNothing(t *testing.T) {
	t.Parallel()
	for _, upstream := range []bool{false, true} {
		t.Run(fmt.Sprint("upstream ", upstream), func(t *testing.T) {
			t.Parallel()
			c := newCentre(t).withTopic()
			b, log := c.card(), c.Broker
			if !upstream {
				c.config.Mirror, log = "", b
			}
			n := c.start(b).reading()
			device := n.device("pump", "set/#")
			for i, name := range []string{"commands", "setpoints", "commands"} {
				c.config.Name = name
				n.set.Reload(n.declare(c.config))
				n.reading()
				produce(t, log.Broker, order(c.Clock.Now(), "set/a", fmt.Sprint(i)))
				obey(t, device, fmt.Sprint(i))
				if upstream {
					c.expect(slices.Repeat([]Outcome{Delivered}, i+1)...)
				}
				n.await("its receipt", func(s Status) bool { return s.Delivered == 1 })
				c.pass(b, 5*time.Second)
			}
		})
	}
}

func TestRemovingADownlinkLeavesAnotherOnItsTopicAlone(t *testing.T) {
	t.Parallel()
	c := newCentre(t).withTopic()
	n := c.start(c.card())
	other := c.config
	other.Name, other.Source, other.Publish = "yard", "yard", []string{"yard/#"}
	n.set.Reload([]configs.Downlink{c.config, other})
	await(t, "both to read", func() bool { s := n.set.Status(); return s[0].Reading && s[1].Reading })
	n.device("pump", "set/#").Disconnect()
	c.send("set/a", "1")
	n.holds(1)
	c.expect(Refused)
	n.set.Reload([]configs.Downlink{c.config})
	obey(t, n.device("pump", ""), "1")
	c.expect(Refused, Delivered)
}

func TestANewCardDoesNotDeliverWhatWasRefusedLongBeforeItsTimestamp(t *testing.T) {
	t.Parallel()
	const lead = 10 * time.Minute
	c := newCentre(t).withTopic()
	n := c.start(c.card()).reading()
	produce(t, c.Broker.Broker, order(c.Clock.Now().Add(lead), "set/a", "x"))
	c.expect(Refused)
	n.stop()
	c.Clock.Advance(lead - 20*time.Second)
	c.link.SetMode(faultproxy.Down)
	b := c.card()
	device := c.start(b).device("pump", "set/#")
	c.pass(b, 30*time.Second)
	c.send("set/a", "2")
	c.link.SetMode(faultproxy.Pass)
	obey(t, device, "2")
	c.expect(Refused, Delivered)
}

func TestANameThatIsReusedForAnotherSourceHidesNoDelivery(t *testing.T) {
	t.Parallel()
	c := newCentre(t).withTopic()
	b, other := c.card(), c.config
	n := c.start(b).reading()
	device := n.device("pump", "set/#")
	other.Name = "setpoints"
	n.set.Reload([]configs.Downlink{other})
	n.reading()
	c.send("set/a", "1")
	obey(t, device, "1")
	c.expect(Delivered)
	c.pass(b, 5*time.Second)
	other.Source, other.Publish = "yard", []string{"yard/#"}
	n.set.Reload([]configs.Downlink{c.config, other})
	n.reading()
	c.send("set/a", "2")
	obey(t, device, "2")
}
