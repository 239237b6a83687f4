package downlink

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"ferry/bridge/mqtt/packet"
	"ferry/broker"
	"ferry/broker/progress"
	"ferry/storage"
	"ferry/storage/batch"
	"ferry/storage/state"
	"ferry/storage/vfs"
	"ferry/test/logtest"
)

func TestOutcomes(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	n, now := startNode(t, b.Broker, testConfig()).reading(), b.Clock.Now()
	c := n.device("pump", "set/pump/#")
	produce(t, b.Broker,
		order(now, "ignored", "1", "mqtt-topic", "set/pump/speed", "mqtt-response-topic", "answer", "mqtt-correlation-data", "id", "by", "me", "trace", "\xff"),
		order(now, "other", "x"), order(now, "set/pump/#", "x"), order(now, "", "x"), order(now, "set/pump/a\x00", "x"),
		order(now, "set/pump/a", "x", "ferry-to", "another"), order(now, "set/pump/a", "x", "ferry-expiry", "soon"),
		order(now, "set/pump/a", "x", "mqtt-response-topic", "a/+"), batch.Record{Timestamp: now.UnixMilli(), Key: []byte("set/pump/a")},
		order(now.Add(-time.Minute), "set/pump/a", "x", "ferry-expiry", "1h"), order(now.Add(-3*time.Second), "set/pump/a", "x", "ferry-expiry", "2"),
		order(now, "set/valve", "x"), order(now.Add(time.Hour), "set/pump/a", "2"),
	)
	c.Ack(packet.TypePuback, c.Expect("PUBLISH set/pump/speed=1 qos1 [0x02:60 0x08:answer 0x09:id 0x26:by=me]").ID)
	obey(t, c, "2")
	receipts := expectReceipts(t, b.Broker, Delivered, Refused, Refused, Refused, Refused, Refused, Refused, Refused, Refused, Expired, Expired, NoSubscriber, Delivered)
	if r := receipts[1]; r.Node != "gw" || r.Downlink != "commands" || r.Topic != topicName || !strings.Contains(r.Reason, "publish") {
		t.Errorf("receipt %+v", r)
	}
	c.Ping()
	if b.Topic("mqtt") != nil {
		t.Error("a command was routed")
	}
}

func TestSessionsThatAreAway(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	n := startNode(t, b.Broker, testConfig()).reading()
	n.device("pump", "set/#").Disconnect()
	watcher := n.device("watcher", "set/seen")
	produce(t, b.Broker, order(b.Clock.Now(), "set/a", "late", "ferry-expiry", "10s"), order(b.Clock.Now(), "set/seen", "1"), order(b.Clock.Now(), "set/a", "2"))
	obey(t, watcher, "1")
	watcher.Ping()
	n.holds(3)
	n.stop()
	b = b.Restart()
	b.Clock.Advance(20 * time.Second)
	n = startNode(t, b.Broker, testConfig()).reading()
	watcher = n.device("watcher", "")
	pump := n.device("pump", "")
	for owed := map[string]bool{"1": true, "2": true}; len(owed) > 0; { // their MQTT topics differ, so either may come first
		p := pump.Next()
		if p.Type != packet.TypePublish || !owed[p.Payload] || p.Dup {
			t.Fatalf("got %v, want one of %v", p, owed)
		}
		delete(owed, p.Payload)
		pump.Ack(packet.TypePuback, p.ID)
	}
	if r := expectReceipts(t, b.Broker, Expired, Delivered, Delivered)[1]; r.Subscribers != 2 || r.Acknowledged != 2 {
		t.Errorf("receipt %+v", r)
	}
	watcher.Ping()
}

func TestPowerCutRepeatsNothing(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	n := startNode(t, b.Broker, testConfig()).reading()
	c := n.device("pump", "set/#")
	produce(t, b.Broker, order(b.Clock.Now(), "set/a", "1", "ferry-guid", "one"))
	c.Next()
	b = b.PowerCut(1)
	n = startNode(t, b.Broker, testConfig()).reading()
	c = n.device("pump", "")
	produce(t, b.Broker, order(b.Clock.Now(), "set/a", "1", "ferry-guid", "one"), order(b.Clock.Now(), "set/a", "2"))
	obey(t, c, "2")
	expectReceipts(t, b.Broker, Unknown, Delivered)
}

func TestWeekWithoutPowerAndWithoutATimeService(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	n := startNode(t, b.Broker, testConfig()).reading()
	n.device("pump", "set/#").Disconnect()
	produce(t, b.Broker, order(b.Clock.Now(), "set/a", "old"), order(b.Clock.Now(), "set/b", "old"))
	n.holds(2)
	b.Clock.SetSynchronised(false) // the clock goes on from where it stood
	b = b.PowerCut(1)
	n = startNode(t, b.Broker, testConfig()).reading()
	c := n.device("pump", "")
	n.await("the problem", func(s Status) bool { return strings.Contains(s.Problem, "cannot be told (2 wait)") })
	produce(t, b.Broker, order(b.Clock.Now(), "set/a", "new"))
	obey(t, c, "new")
	expectReceipts(t, b.Broker, Expired, Delivered)
	b.Clock.Step(7*24*time.Hour - time.Hour) // retention leaves the receipts
	b.Clock.SetSynchronised(true)
	b.Clock.Advance(time.Second)
	expectReceipts(t, b.Broker, Expired, Expired, Delivered)
	c.Ping()
}

func TestAbsentDeviceHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	n := startNode(t, b.Broker, testConfig()).reading()
	n.device("away", "set/away").Disconnect()
	c := n.device("pump", "set/pump")
	var flood []batch.Record
	for i := range maxCommands {
		flood = append(flood, order(b.Clock.Now(), "set/away", fmt.Sprint(i)))
	}
	produce(t, b.Broker, append(flood, order(b.Clock.Now(), "set/pump", "1"))...)
	n.holds(maxCommands)
	b.Clock.Advance(maxStandstill)
	obey(t, c, "1")
	n.await("the oldest to give way", func(s Status) bool { return s.Refused == maxCommands/8 && s.Delivered == 1 })
	obey(t, n.device("away", ""), fmt.Sprint(maxCommands/8))
}

func TestGUIDsAreBoundedAndSurvive(t *testing.T) {
	t.Parallel()
	var before, after guids
	const count = guidPages*guidsInPage + 100
	stored := map[string][]byte{}
	for guid := range uint64(count) {
		before.add(guid)
		for _, op := range before.appendChanges(nil) {
			stored[op.Key] = op.Value
		}
	}
	for _, value := range stored {
		after.load(value)
	}
	if len(after.known) > guidPages*guidsInPage || after.add(count-8000) || after.add(count-1) || !after.add(0) {
		t.Errorf("%d are known, or the wrong ones", len(after.known))
	}
}

func TestReloadJudgesWaitingCommandsByTheNewKeys(t *testing.T) {
	t.Parallel()
	b, config := newBroker(t), testConfig()
	n := startNode(t, b.Broker, config).reading()
	n.device("pump", "set/#").Disconnect()
	produce(t, b.Broker, order(b.Clock.Now(), "set/a", "x"), order(b.Clock.Now(), "set/b", "1"))
	n.holds(2)
	config.Publish = []string{"set/b"}
	n.set.Reload(n.declare(config))
	device := n.device("pump", "")
	obey(t, device, "1")
	device.Disconnect()
	expectReceipts(t, b.Broker, Refused, Delivered)

	produce(t, b.Broker, order(b.Clock.Now(), "set/b", "x"))
	n.holds(1)
	config.Topic = "other.{node}"
	n.set.Reload(n.declare(config))
	if r := expectReceipts(t, b.Broker, Refused, Delivered, Expired)[2]; r.Topic != topicName {
		t.Errorf("receipt %+v", r)
	}
	n.await("counts that go on", func(s Status) bool { return s.Topic == "other.gw" && s.Delivered == 1 && s.Expired == 1 })
}

func TestRetentionSparesUnreadCommands(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	topic, err := b.CreateTopic(t.Context(), broker.TopicSpec{Name: topicName, Settings: map[string]string{"retention.ms": "1000", "segment.ms": "1000"}})
	must(t, err)
	retain := func() int64 {
		for range 3 {
			b.Clock.Advance(2 * time.Second)
			must(t, b.Upkeep(t.Context()))
		}
		return topic.Partition(0).LogStart()
	}
	n := startNode(t, b.Broker, testConfig()).reading()
	n.device("pump", "set/#").Disconnect()
	produce(t, b.Broker, order(b.Clock.Now(), "set/a", "1"))
	n.holds(1)
	n.stop()
	produce(t, b.Broker, order(b.Clock.Now(), "set/a", "2"))
	if start := retain(); start != 0 {
		t.Fatalf("retention took the commands before %d", start)
	}
	n = startNode(t, b.Broker, testConfig())
	obey(t, n.device("pump", ""), "1", "2")
	expectReceipts(t, b.Broker, Delivered, Delivered)
	await(t, "retention to take what has its receipt", func() bool { return retain() == 2 })

	// What is lost all the same is reported, and nothing is kept for a downlink that has gone.
	n.stop()
	produce(t, b.Broker, order(b.Clock.Now(), "set/a", "3"), order(b.Clock.Now(), "set/a", "4"))
	must(t, topic.Partition(0).DeleteRecords(t.Context(), 3))
	gaps := logtest.Records(t, b.Topic(broker.TopicGaps).Partition(0))
	if len(gaps) != 1 || !strings.Contains(string(gaps[0].Value), `"downlink":"commands"`) || strings.Contains(string(gaps[0].Value), `"mirror"`) {
		t.Errorf("the gap reports are %s", gaps[0].Value)
	}
	other := testConfig()
	other.Topic = "other"
	startNode(t, b.Broker, other)
	await(t, "retention to take the rest", func() bool { return retain() == 4 })
}

func TestBackupReplaysNothingWithoutACentre(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	n := startNode(t, b.Broker, testConfig()).reading()
	n.device("pump", "set/#").Disconnect()
	produce(t, b.Broker, order(b.Clock.Now(), "set/a", "1"))
	n.holds(1)
	backup, err := b.BeginBackup(t.Context())
	must(t, err)
	defer backup.Close()
	var stream bytes.Buffer
	must(t, backup.Send(&stream))
	disk := vfs.NewMem()
	_, err = storage.ReceiveBackup(disk, "/data", &stream, func(dir string) (state.DB, bool, error) { return state.OpenOn(disk, dir) })
	must(t, err)

	b = putBack(t, b, disk)
	device := startNode(t, b.Broker, testConfig()).reading().device("pump", "")
	produce(t, b.Broker, order(b.Clock.Now(), "set/a", "2"))
	obey(t, device, "2")
	expectReceipts(t, b.Broker, Unknown, Delivered)
}

func TestRemovedDownlinkFreesItsTopicAfterASlowCard(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	startNode(t, b.Broker, testConfig()).reading().stop()
	must(t, b.Progress().Declare(t.Context(), progress.Downlink, nil))
	stall, cancel := context.WithTimeout(t.Context(), stopTime+retryPause)
	defer cancel()
	b.FS.SetHook(func(op vfs.Op, _ string) error {
		if op == vfs.OpSync {
			<-stall.Done()
		}
		return nil
	})
	defer Start(Options{Broker: b.Broker}).Close()
	await(t, "its reader to be forgotten", func() bool { return b.Progress().Reader(specOf(testConfig(), "gw").ID()) == nil })
}

func TestImageOfALocalTopicReplaysNothing(t *testing.T) {
	t.Parallel()
	for _, history := range []string{"", "boot", "boot start", "deliver", "deliver boot", "deliver boot start", "start deliver", "boot start deliver"} {
		t.Run(history, func(t *testing.T) {
			t.Parallel()
			b, config := newBroker(t), testConfig()
			n := startNode(t, b.Broker, config).reading()
			n.device("pump", "set/#").Disconnect()
			produce(t, b.Broker, order(b.Clock.Now(), "set/a", "1"))
			n.holds(1)
			image := b.FS.Kill()
			for step := range strings.FieldsSeq(history) {
				switch step {
				case "boot":
					n.stop()
					reboot(t)
				case "start":
					n.stop()
					b = putBack(t, b, image.Kill())
					n = startNode(t, b.Broker, config).reading()
				case "deliver":
					produce(t, b.Broker, order(b.Clock.Now(), "set/a", "x"))
					n.device("pump", "").Next()
				}
			}
			n.stop()

			b = putBack(t, b, image)
			n = startNode(t, b.Broker, config).reading()
			config.Expiry *= 2 // a reload must neither clear a doubt nor raise one
			n.set.Reload(n.declare(config))
			device := n.reading().device("pump", "")
			produce(t, b.Broker, order(b.Clock.Now(), "set/a", "2"))
			if history == "" {
				obey(t, device, "1", "2")
				expectReceipts(t, b.Broker, Delivered, Delivered)
			} else {
				obey(t, device, "2")
				expectReceipts(t, b.Broker, Unknown, Delivered)
			}
		})
	}
}
