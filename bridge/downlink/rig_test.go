package downlink

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"ferry/bridge/heartbeat"
	"ferry/bridge/mirror"
	"ferry/bridge/mqtt"
	"ferry/bridge/mqtt/mqtttest"
	"ferry/bridge/mqtt/packet"
	"ferry/bridge/outlet"
	"ferry/bridge/route"
	"ferry/broker"
	"ferry/broker/auth/authtest"
	"ferry/broker/brokertest"
	"ferry/broker/progress"
	"ferry/configs"
	"ferry/storage"
	"ferry/storage/batch"
	"ferry/storage/vfs"
	"ferry/test/logtest"
)

const topicName = "commands.gw"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting for " + what)
		}
	}
}

func testConfig() configs.Downlink {
	return configs.Downlink{Name: "commands", Topic: "commands.{node}", Publish: []string{"set/#"}, Expiry: time.Minute}
}

func allIsWell(context.Context) heartbeat.Verdict { return heartbeat.Verdict{State: heartbeat.OK} }

// node is one downlink with the built-in broker and any mirrors.
type node struct {
	t      *testing.T
	broker *broker.Broker
	addr   string
	set    *Set
	stop   func()
}

func startNode(t *testing.T, b *broker.Broker, config configs.Downlink, mirrors ...configs.Mirror) *node {
	log := slog.New(slog.NewTextHandler(t.Output(), nil))
	router, err := route.New(b, nil, log)
	must(t, err)
	server, err := mqtt.New(t.Context(), b, router, authtest.Open(), configs.Default().MQTT, log)
	must(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	server.Serve(listener, configs.Listener{URL: "tcp://127.0.0.1:0"})
	uplinks, err := mirror.Start(b, mirrors, allIsWell, log)
	must(t, err)
	n, stopped := &node{t: t, broker: b, addr: listener.Addr().String()}, false
	n.set = Start(Options{
		Downlinks: n.declare(config), Broker: b, Logger: log, Lend: uplinks.Lend, BootMarks: filepath.Join(runtimeDir(t), "mark"),
		Outlet: func(d configs.Downlink) outlet.Outlet {
			if d.Retain {
				return server.DesiredState()
			}
			return server.Commands()
		},
	})
	n.stop = func() {
		if !stopped {
			stopped = true
			n.set.Close()
			server.Close()
			uplinks.Close()
		}
	}
	t.Cleanup(n.stop)
	return n
}

// runtimeDir is the same folder throughout a test.
func runtimeDir(t *testing.T) string {
	dir := filepath.Join(filepath.Dir(t.TempDir()), "run")
	must(t, os.MkdirAll(dir, 0o700))
	return dir
}

// reboot loses the boot marks. No node may run meanwhile.
func reboot(t *testing.T) { must(t, os.RemoveAll(runtimeDir(t))) }

func (n *node) declare(config configs.Downlink) []configs.Downlink {
	downlinks := []configs.Downlink{config}
	must(n.t, n.broker.Progress().Declare(n.t.Context(), progress.Downlink, Readers(downlinks, n.broker.SiteName())))
	return downlinks
}

func newBroker(t *testing.T, mirrors ...configs.Mirror) *brokertest.Broker {
	return brokertest.New(t, func(o *broker.Options) {
		o.NodeName, o.DefaultPartitions, o.MaxMessageBytes, o.Readers = "gw", 1, 64<<10, mirror.Readers(mirrors)
	})
}

// putBack opens an image of b's card on the same machine.
func putBack(t *testing.T, b *brokertest.Broker, image *vfs.Mem, mirrors ...configs.Mirror) *brokertest.Broker {
	restored := brokertest.New(t, func(o *broker.Options) {
		o.NodeName, o.DefaultPartitions, o.Readers, o.FS, o.Clock = "gw", 1, mirror.Readers(mirrors), image, b.Clock
	})
	restored.Clock = b.Clock
	return restored
}

func (n *node) await(what string, done func(Status) bool) *node {
	n.t.Helper()
	defer func() {
		if n.t.Failed() {
			n.t.Logf("%+v", n.set.Status())
		}
	}()
	await(n.t, what, func() bool { return done(n.set.Status()[0]) })
	return n
}

func (n *node) reading() *node {
	return n.await("the downlink to read", func(s Status) bool { return s.Reading })
}

func (n *node) cutOff() *node {
	return n.await("the outage", func(s Status) bool { return s.LinkDown })
}

// holds waits until so many commands have been addressed and stored.
func (n *node) holds(count int) {
	n.t.Helper()
	await(n.t, "commands to wait", func() bool {
		d, looked := (*n.set.downlinks.Load())[0], 0
		d.mu.Lock()
		defer d.mu.Unlock()
		for _, r := range d.runners {
			_ = r.state.Scan(r.prefix+commandKeys, func(_ string, value []byte) error {
				looked += strings.Count(string(value), `"waiting"`)
				return nil
			})
		}
		return looked == count
	})
	must(n.t, n.broker.Checkpoint(n.t.Context()))
}

// device connects with a persistent session, and subscribes if that is new.
func (n *node) device(id, filter string) *mqtttest.Client {
	n.t.Helper()
	c := mqtttest.Dial(n.t, n.addr, packet.V5)
	c.Connect(mqtttest.Hello{ID: id, Resume: true})
	if !c.Next().SessionPresent {
		c.Subscribe(filter, 1)
		c.Expect("SUBACK 0x01")
	}
	return c
}

// obey takes and acknowledges messages with these payloads.
func obey(t *testing.T, c *mqtttest.Client, payloads ...string) {
	t.Helper()
	for _, want := range payloads {
		p := c.Next()
		if p.Type != packet.TypePublish || p.Payload != want || p.Dup {
			t.Fatalf("got %v, want %q", p, want)
		}
		c.Ack(packet.TypePuback, p.ID)
	}
}

// order makes a command; its headers are pairs of name and value.
func order(at time.Time, key, value string, headers ...string) batch.Record {
	r := batch.Record{Timestamp: at.UnixMilli(), Key: []byte(key), Value: []byte(value)}
	for pair := range slices.Chunk(headers, 2) {
		r.Headers = append(r.Headers, batch.Header{Key: []byte(pair[0]), Value: []byte(pair[1])})
	}
	return r
}

func produce(t *testing.T, b *broker.Broker, records ...batch.Record) {
	t.Helper()
	produceTo(t, b, topicName, records...)
}

func produceTo(t *testing.T, b *broker.Broker, name string, records ...batch.Record) {
	t.Helper()
	topic, err := b.EnsureTopic(t.Context(), name)
	must(t, err)
	var messages []broker.Message
	for _, r := range records {
		m := broker.Message{Partition: topic.Partition(0), Record: r}
		m.GUID, _ = r.Header(broker.HeaderGUID)
		messages = append(messages, m)
	}
	commit, err := b.Append(t.Context(), messages)
	must(t, storage.Await(t.Context(), commit, err))
}

// expectReceipts waits for the outcomes of all commands so far, by offset.
func expectReceipts(t *testing.T, b *broker.Broker, want ...Outcome) (receipts []Receipt) {
	t.Helper()
	await(t, fmt.Sprint("the receipts ", want), func() bool {
		receipts = nil
		if topic := b.Topic(broker.TopicReceipts); topic != nil {
			for _, record := range logtest.Records(t, topic.Partition(0)) {
				var r Receipt
				must(t, json.Unmarshal(record.Value, &r))
				receipts = append(receipts, r)
			}
		}
		return len(receipts) >= len(want)
	})
	slices.SortStableFunc(receipts, func(a, b Receipt) int { return int(a.Offset - b.Offset) })
	if !slices.EqualFunc(receipts, want, func(r Receipt, o Outcome) bool { return r.Outcome == o }) {
		t.Fatalf("receipts %+v, want %v", receipts, want)
	}
	return receipts
}
