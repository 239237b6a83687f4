//go:build interop

// Package downlinks tests the real binary's downlinks against Apache Kafka.
//
// A gateway whose clock is never right meets faults of its link, its devices, its power and its card in a seeded
// order. Without root and a loop device, its power cuts are kills. The tests demand that:
//   - No command arrives after its expiry, outside publish, out of order, or twice except as MQTT's marked resend.
//   - Each has one receipt at the centre, which agrees with what the devices got. Only a restored card may send a
//     receipt again, under the same GUID.
//   - Each device ends with its latest desired state.
package downlinks

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"ferry/bridge/downlink"
	"ferry/internal/faultproxy"
	"ferry/test/device"
	"ferry/test/gateway"
	"ferry/test/peers"
	"ferry/test/site"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func long() bool { return os.Getenv("FERRY_LONG") == "1" }

// The tests share one Kafka. Only the chaos goes through its link, and only the manual's gateway has no rename.
func TestDownlinks(t *testing.T) {
	t.Parallel()
	c := &centre{link: site.Proxy(t, "")}
	c.Kafka = peers.StartKafka(t, peers.KafkaOptions{
		AdvertisedPort: int(netip.MustParseAddrPort(c.link.Addr()).Port()),
		Properties: map[string]string{
			"authorizer.class.name":          "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
			"allow.everyone.if.no.acl.found": "true",
			"auto.create.topics.enable":      "false",
		},
	})
	c.link.SetTarget(c.Addr)
	c.connect(t)
	t.Run("chaos", c.chaos)
	t.Run("manual", c.manual)
	t.Run("problems", c.problems)
	t.Run("unreadable receipts", c.unreadableReceipts)
	t.Run("snapshot", c.snapshot)
	t.Run("transactions", c.transactions)
	t.Run("source", c.source)
	t.Run("cluster", c.cluster)
}

type centre struct {
	*peers.Kafka
	link   *faultproxy.Proxy
	client *kgo.Client
	admin  *kadm.Client
}

func (c *centre) connect(t *testing.T) {
	client, err := kgo.NewClient(kgo.SeedBrokers(c.DirectAddr), kgo.ProducerLinger(0))
	must(t, err)
	t.Cleanup(client.Close)
	c.client, c.admin = client, kadm.NewClient(client)
}

// mirror returns the key mirrors of a gateway that reaches the centre without faults.
func (c *centre) mirror() string {
	return fmt.Sprintf(`mirrors: [{name: central, brokers: [%q], rename: "{node}.{topic}", linger: 0s, heartbeat: 2s, max_backoff: 200ms}]`, c.DirectAddr)
}

func (c *centre) createTopic(t *testing.T, name string, partitions int32) {
	t.Helper()
	_, err := c.admin.CreateTopic(t.Context(), partitions, 1, map[string]*string{"message.timestamp.type": new("LogAppendTime")}, name)
	must(t, err)
}

// record makes a command. Its headers are pairs of a name and a value.
func record(topic, key, value string, headers ...string) *kgo.Record {
	r := &kgo.Record{Topic: topic, Key: []byte(key), Value: []byte(value)}
	for pair := range slices.Chunk(headers, 2) {
		r.Headers = append(r.Headers, kgo.RecordHeader{Key: pair[0], Value: []byte(pair[1])})
	}
	return r
}

func (c *centre) send(t *testing.T, topic, key, value string, headers ...string) {
	t.Helper()
	must(t, c.client.ProduceSync(t.Context(), record(topic, key, value, headers...)).FirstErr())
}

// records returns none for a topic that has yet to be created.
func (c *centre) records(t *testing.T, topic string) (records []*kgo.Record) {
	t.Helper()
	if ends, err := c.admin.ListEndOffsets(t.Context(), topic); err == nil && ends.Error() == nil {
		device.ReadAll(t, c.DirectAddr, func(r *kgo.Record) { records = append(records, r) }, topic)
	}
	return records
}

func (c *centre) receipts(t *testing.T, node string) (receipts []downlink.Receipt) {
	t.Helper()
	for _, r := range c.records(t, node+".ferry-receipts") {
		var receipt downlink.Receipt
		must(t, json.Unmarshal(r.Value, &receipt))
		receipts = append(receipts, receipt)
	}
	return receipts
}

// expectReceipts waits for all of a gateway's outcomes so far, in the order of their receipts.
func (c *centre) expectReceipts(t *testing.T, node string, want ...downlink.Outcome) {
	t.Helper()
	var got []downlink.Receipt
	peers.Eventually(t, "receipts", func() error {
		if got = c.receipts(t, node); len(got) < len(want) {
			return fmt.Errorf("got %+v", got)
		}
		return nil
	})
	if !slices.EqualFunc(got, want, func(r downlink.Receipt, o downlink.Outcome) bool { return r.Outcome == o }) {
		t.Fatalf("got %+v, want %v", got, want)
	}
}

// takeImage copies the folder of a gateway that is not running, or is frozen.
func takeImage(t *testing.T, g *gateway.Gateway) (image string) {
	image = t.TempDir()
	must(t, os.CopyFS(image, os.DirFS(g.DataDir)))
	return image
}

// freeze returns once the gateway's folder can no longer change.
func freeze(g *gateway.Gateway) {
	g.Freeze()
	g.Await("every thread to stop", func() error {
		threads, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/stat", g.Pid()))
		for _, thread := range threads {
			if stat, _ := os.ReadFile(thread); !bytes.Contains(stat, []byte(") T ")) {
				return fmt.Errorf("one is at %s", stat)
			}
		}
		return err
	})
}

// restoreImage keeps the folders that it can, so that nothing on the card shows a copy, as with a real image.
func restoreImage(t *testing.T, g *gateway.Gateway, image string) {
	must(t, filepath.WalkDir(g.DataDir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || path == g.DataDir || path == filepath.Join(g.DataDir, "state") {
			return err
		}
		if err := os.RemoveAll(path); err != nil || !entry.IsDir() {
			return err
		}
		return fs.SkipDir
	}))
	must(t, os.CopyFS(g.DataDir, os.DirFS(image)))
}

func statuses(g *gateway.Gateway) []downlink.Status {
	var all struct{ Downlinks []downlink.Status }
	g.Status(&all)
	return all.Downlinks
}

// awaitReading waits until the gateway reads the topics of so many downlinks.
func awaitReading(g *gateway.Gateway, count int) {
	g.Await("the downlinks to read", func() error {
		all := statuses(g)
		if len(all) != count || slices.ContainsFunc(all, func(s downlink.Status) bool { return !s.Reading }) {
			return fmt.Errorf("%+v", all)
		}
		return nil
	})
}
