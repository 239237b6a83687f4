//go:build interop

package downlinks

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"ferry/bridge/downlink"
	"ferry/bridge/mqtt/mqtttest"
	"ferry/bridge/mqtt/packet"
	"ferry/test/gateway"
	"ferry/test/peers"
	"ferry/test/site"
)

func subscribe(t *testing.T, addr, id, filter string) *mqtttest.Client {
	t.Helper()
	c := mqtttest.Dial(t, addr, packet.V5)
	c.Connect(mqtttest.Hello{ID: id, Resume: true})
	c.Next()
	c.Subscribe(filter, 1)
	c.Expect("SUBACK 0x01")
	return c
}

func obey(t *testing.T, c *mqtttest.Client, payload string) mqtttest.Packet {
	t.Helper()
	p := c.Next()
	if p.Type != packet.TypePublish || p.Payload != payload || p.Dup {
		t.Fatalf("got %v, want %q", p, payload)
	}
	c.Ack(packet.TypePuback, p.ID)
	return p
}

// awaitRecord waits until a topic of the centre has a record whose value or headers hold a text.
func (c *centre) awaitRecord(t *testing.T, topic, text string) {
	t.Helper()
	peers.Eventually(t, text+" in "+topic, func() error {
		var all strings.Builder
		for _, r := range c.records(t, topic) {
			fmt.Fprintf(&all, "%s %s\n", r.Value, r.Headers)
		}
		if !strings.Contains(all.String(), text) {
			return fmt.Errorf("it has %s", all.String())
		}
		return nil
	})
}

// manual runs the commands of the manual's example as that page has them.
func (c *centre) manual(t *testing.T) {
	t.Parallel()
	page, err := os.ReadFile(filepath.Join(peers.Root(t), "docs", "downlinks.md"))
	must(t, err)
	text := strings.ReplaceAll(string(page), "central.example.com:9092", c.DirectAddr)
	blocks := regexp.MustCompile("(?s)```\\w*\n(.*?)\n```").FindAllStringSubmatch(text, -1)
	peers.Tool(t, peers.Topics, strings.Fields(blocks[0][1])[1:]...)
	g := gateway.New(t, blocks[1][1])
	peers.Run(t, gateway.Command(t, "mirrors", "test", "central", "--config", g.ConfigFile))
	g.Start()
	awaitReading(g, 1)
	pump := subscribe(t, g.MQTTAddr, "pump-3", "plant/pump-3/set/#")

	peers.Kcat(t)
	lines := strings.Split(blocks[2][1], "\n")
	shell := func(line string) string {
		return peers.Run(t, exec.Command("sh", "-c", strings.TrimPrefix(line, "$ ")))
	}
	shell(lines[0])
	obey(t, pump, "1450")
	c.awaitRecord(t, "ferry-receipts", "gw-7")
	timestamp := regexp.MustCompile(`"timestamp":\d+`)
	if got := shell(lines[1]); timestamp.ReplaceAllString(got, "") != timestamp.ReplaceAllString(lines[2], "")+"\n" {
		t.Errorf("the receipt is %s", got)
	}

	c.send(t, "commands.gw-7", "plant/pump-3/set/speed", "900", "mqtt-response-topic", "answers/pump-3", "mqtt-correlation-data", "order-17", "by", "ada")
	asked := obey(t, pump, "900")
	if !strings.HasSuffix(asked.String(), "0x08:answers/pump-3 0x09:order-17 0x26:by=ada]") {
		t.Errorf("the pump got %v", asked)
	}
	pump.Publish(mqtttest.Message{Topic: "answers/pump-3", Payload: "done", QoS: 1, Properties: []packet.Property{{ID: packet.CorrelationData, Value: []byte("order-17")}}})
	c.awaitRecord(t, "mqtt", "{mqtt-correlation-data order-17}")
	if readings := c.records(t, "mqtt"); len(readings) != 1 {
		t.Errorf("upstream has %d readings, and the pump sent one", len(readings))
	}
}

// problems adds downlinks by a reload: one that works, one whose topic is missing, one whose topic is denied and a local one.
func (c *centre) problems(t *testing.T) {
	t.Parallel()
	c.createTopic(t, "good.plant", 1)
	c.createTopic(t, "denied.plant", 1)
	allow := peers.Restrict(t, c.admin, "denied.plant", kadm.OpWrite)
	config := "node: {name: plant}\n" + c.mirror()
	g := gateway.Start(t, config)
	g.Configure(config + `
downlinks:
  - {name: good, mirror: central, topic: "good.{node}", publish: ["set/#"]}
  - {name: missing, mirror: central, topic: "missing.{node}", publish: ["set/#"]}
  - {name: denied, mirror: central, topic: "denied.{node}", publish: ["set/#"]}
  - {name: local, topic: "local.{node}", publish: ["set/#"]}`)
	must(t, syscall.Kill(g.Pid(), syscall.SIGHUP))
	g.AwaitFinding("downlink", "upstream has no topic missing.plant")
	g.AwaitFinding("downlink", "upstream denies it Read on topic denied.plant")
	check := gateway.Command(t, "mirrors", "test", "central", "--config", g.ConfigFile)
	out, _ := check.CombinedOutput()
	for _, want := range []string{"topic good.plant exists; allowed: Read", "topic missing.plant is missing", "no Read on topic denied.plant"} {
		if check.ProcessState.ExitCode() != 1 || !strings.Contains(string(out), want) {
			t.Errorf("want status 1 and %q in:\n%s", want, out)
		}
	}

	pump := subscribe(t, g.MQTTAddr, "pump", "set/#")
	c.send(t, "good.plant", "set/a", "1")
	obey(t, pump, "1")
	local := exec.Command(peers.Kcat(t), "-P", "-b", g.KafkaAddr, "-t", "local.plant", "-K", "=")
	local.Stdin = strings.NewReader("set/a=2\n")
	peers.Run(t, local)
	obey(t, pump, "2")
	c.expectReceipts(t, "plant", downlink.Delivered, downlink.Delivered)
	if len(c.records(t, "plant.local.plant")) > 0 {
		t.Error("a local topic of commands was mirrored")
	}

	c.createTopic(t, "missing.plant", 1)
	allow()
	c.send(t, "missing.plant", "set/a", "3")
	obey(t, pump, "3")
	awaitReading(g, 4)
	c.awaitRecord(t, "ferry-status", `{"name":"local","waiting":0,"delivered":1,"undelivered":0}`)
}

// unreadableReceipts starts an old image of a card where the centre's receipts cannot give it away.
func (c *centre) unreadableReceipts(t *testing.T) {
	t.Parallel()
	c.createTopic(t, "mill.ferry-receipts", 1)
	peers.Restrict(t, c.admin, "mill.ferry-receipts", kadm.OpWrite)
	g, _ := c.startSite(t, "mill")
	g.Stop()
	image := takeImage(t, g)
	for _, payload := range []string{"1", "2"} {
		g.Start()
		awaitReading(g, 1)
		pump := subscribe(t, g.MQTTAddr, "pump", "set/#")
		c.send(t, "commands.mill", "set/a", payload)
		obey(t, pump, payload)
		peers.Eventually(t, "a receipt at the centre", func() error {
			ends, err := c.admin.ListEndOffsets(t.Context(), "mill.ferry-receipts")
			if end, _ := ends.Lookup("mill.ferry-receipts", 0); end.Offset < 1 {
				return fmt.Errorf("%+v, %w", end, err)
			}
			return nil
		})
		g.Kill()
		restoreImage(t, g, image)
		g.Reboot()
	}
}

// startSite returns a gateway that reads commands.<name>, and a pump that subscribes to them.
func (c *centre) startSite(t *testing.T, name string) (*gateway.Gateway, *mqtttest.Client) {
	c.createTopic(t, "commands."+name, 1)
	g := gateway.Start(t, c.mirror()+`
node: {name: `+name+`}
downlinks: [{name: commands, mirror: central, topic: "commands.{node}", publish: ["set/#"]}]`)
	awaitReading(g, 1)
	return g, subscribe(t, g.MQTTAddr, "pump", "set/#")
}

// snapshot puts back an image of a running gateway, whose later life has left neither a receipt nor a start at the centre.
func (c *centre) snapshot(t *testing.T) {
	t.Parallel()
	g, pump := c.startSite(t, "kiln")
	c.send(t, "commands.kiln", "set/a", "1")
	obey(t, pump, "1")
	c.expectReceipts(t, "kiln", downlink.Delivered)
	freeze(g)
	image := takeImage(t, g)
	g.Thaw()
	c.send(t, "commands.kiln", "set/a", "2")
	pump.Next()
	g.Kill()
	restoreImage(t, g, image)
	g.Reboot()
	g.Start()
	c.expectReceipts(t, "kiln", downlink.Delivered, downlink.Unknown)

	// A clean stop vouches for the card, so what is sent during that reboot is delivered.
	g.Stop()
	c.send(t, "commands.kiln", "set/a", "3")
	g.Reboot()
	g.Start()
	pump = mqtttest.Dial(t, g.MQTTAddr, packet.V5)
	pump.Connect(mqtttest.Hello{ID: "pump", Resume: true})
	pump.Next()
	obey(t, pump, "3")
	c.expectReceipts(t, "kiln", downlink.Delivered, downlink.Unknown, downlink.Delivered)
}

func (c *centre) transactions(t *testing.T) {
	t.Parallel()
	_, pump := c.startSite(t, "press")
	producer, err := kgo.NewClient(kgo.SeedBrokers(c.DirectAddr), kgo.TransactionalID("press"))
	must(t, err)
	defer producer.Close()
	for _, payload := range []string{"aborted", "committed"} {
		must(t, producer.BeginTransaction())
		must(t, producer.ProduceSync(t.Context(), record("commands.press", "set/a", payload)).FirstErr())
		must(t, producer.EndTransaction(t.Context(), payload == "committed"))
	}
	obey(t, pump, "committed")
	c.expectReceipts(t, "press", downlink.Delivered)
}

// source has a source that hears all of its broker's traffic, the commands included.
func (c *centre) source(t *testing.T) {
	t.Parallel()
	c.createTopic(t, "commands.yard", 1)
	c.createTopic(t, "desired.yard", 1)
	mosquitto := peers.StartMosquitto(t, "")
	g := gateway.Start(t, c.mirror()+fmt.Sprintf(`
node: {name: yard}
mqtt: {sources: [{name: old, url: "tcp://%s", subscribe: ["#"]}]}
downlinks:
  - {name: commands, mirror: central, topic: "commands.{node}", publish: ["set/#"], source: old}
  - {name: desired, mirror: central, topic: "desired.{node}", publish: ["want/#"], source: old, retain: true}`, mosquitto.Addr))
	awaitReading(g, 2)
	pump := subscribe(t, mosquitto.Addr, "pump", "set/#")
	c.send(t, "commands.yard", "set/a", "1")
	obey(t, pump, "1")
	c.expectReceipts(t, "yard", downlink.Delivered)
	c.send(t, "desired.yard", "want/a", "on")
	c.expectReceipts(t, "yard", downlink.Delivered, downlink.Delivered)

	g.Kill()
	c.send(t, "commands.yard", "set/a", "late", "ferry-expiry", "1ms")
	c.send(t, "commands.yard", "set/a", "2")
	g.Start()
	obey(t, pump, "2")
	c.expectReceipts(t, "yard", downlink.Delivered, downlink.Delivered, downlink.Expired, downlink.Delivered)
	if p := obey(t, subscribe(t, mosquitto.Addr, "valve", "want/#"), "on"); !p.Retain {
		t.Errorf("got %v", p)
	}
	pump.Publish(mqtttest.Message{Topic: "flow", Payload: "reading", QoS: 1})
	c.awaitRecord(t, "yard.mqtt", "reading")
	for _, r := range c.records(t, "yard.mqtt") {
		if string(r.Value) != "reading" {
			t.Errorf("the echo %s=%s was routed", r.Key, r.Value)
		}
	}
}

// cluster kills the node that runs a downlink, while a device on another node holds a command that it has not acknowledged.
// Then it kills the others too, after which every card could be an old image.
func (c *centre) cluster(t *testing.T) {
	t.Parallel()
	c.createTopic(t, "commands.hall", 1)
	s := site.Start(t, site.Options{Name: "hall", Direct: true, Config: c.mirror() + `
downlinks: [{name: commands, mirror: central, topic: "commands.{node}", publish: ["set/#"]}]`})
	s.AwaitPreferred("ferry-receipts")
	var runner *site.Node
	peers.Eventually(t, "a node to read", func() error {
		i := slices.IndexFunc(s.Nodes, func(n *site.Node) bool { return statuses(n.Gateway)[0].Reading })
		if i < 0 {
			return fmt.Errorf("%+v", statuses(s.Node(1).Gateway))
		}
		runner = s.Nodes[i]
		return nil
	})
	pump := startPump(t, s.Others(runner)[0].MQTTAddr, "pump")
	var got []string
	await := func(count int) {
		peers.Eventually(t, "the pump", func() error {
			arrivals, lapses := pump.history()
			got = nil
			for _, a := range slices.DeleteFunc(arrivals, func(a arrival) bool { return a.dup }) {
				got = append(got, a.payload)
			}
			if len(got) < count || len(lapses) == 0 || lapses[0].to.After(time.Now()) {
				return fmt.Errorf("it has not subscribed, or has only %v", got)
			}
			return nil
		})
	}
	send := func(number int) { c.send(t, "commands.hall", "set/pump/a", fmt.Sprint(number)) }
	await(0)
	send(1)
	c.expectReceipts(t, "hall", downlink.Delivered)
	pump.stopAcknowledging()
	send(2)
	await(2)
	runner.Kill()
	pump.leave(0)
	send(3)
	await(3)
	c.expectReceipts(t, "hall", downlink.Delivered, downlink.Unknown, downlink.Delivered)

	for _, n := range s.Others(runner) {
		n.Kill()
	}
	send(4)
	for _, n := range s.Nodes {
		n.Launch()
	}
	c.expectReceipts(t, "hall", downlink.Delivered, downlink.Unknown, downlink.Delivered, downlink.Unknown)
	send(5)
	if await(4); !slices.Equal(got, []string{"1", "2", "3", "5"}) {
		t.Errorf("the pump got %v", got)
	}
}
