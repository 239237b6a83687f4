//go:build interop

// Package source_test runs the real gateway against real Mosquittos.
package source_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	paho "github.com/eclipse/paho.mqtt.golang"
	"github.com/twmb/franz-go/pkg/kgo"

	"ferry/bridge/source"
	"ferry/internal/readings"
	"ferry/test/gateway"
	"ferry/test/peers"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func example(t *testing.T, name string) string {
	text, err := os.ReadFile(filepath.Join(peers.Root(t), "configs", name))
	must(t, err)
	return string(text)
}

// startGateway stores everything from the given sources, written as YAML, in one partition.
func startGateway(t *testing.T, routeKeys string, sources ...string) *gateway.Gateway {
	return gateway.Start(t, configuration(routeKeys, sources...))
}

func configuration(routeKeys string, sources ...string) string {
	return fmt.Sprintf("topics: [{name: mqtt, partitions: 1}]\nroutes: [{match: '#', topic: mqtt, %s}]\nmqtt: {sources: [{%s}]}",
		routeKeys, strings.Join(sources, "}, {"))
}

func plant(address string) string { return "name: plant, url: 'tcp://" + address + "'" }

// await waits until the named source's status passes check, and returns it.
func await(g *gateway.Gateway, name string, check func(source.Status) bool) (status source.Status) {
	g.Await("source "+name, func() error {
		var all struct{ Sources []source.Status }
		g.Status(&all)
		status = all.Sources[slices.IndexFunc(all.Sources, func(s source.Status) bool { return s.Name == name })]
		if !check(status) {
			return fmt.Errorf("its status is %+v", status)
		}
		return nil
	})
	return status
}

func subscribed(s source.Status) bool { return s.Subscribed }

func mosquittoPub(t *testing.T, m *peers.Mosquitto, topic string, args ...string) {
	t.Helper()
	args = append([]string{"-h", "127.0.0.1", "-p", fmt.Sprint(m.Port), "-q", "1", "-t", topic}, args...)
	peers.Run(t, exec.Command(peers.Program(t, "mosquitto_pub", "mosquitto-clients"), args...))
}

// publish returns once Mosquitto has taken every reading.
func publish(t *testing.T, m *peers.Mosquitto, qos byte, all []readings.Reading) {
	t.Helper()
	client := paho.NewClient(paho.NewClientOptions().AddBroker("tcp://" + m.Addr).SetAutoReconnect(false))
	wait := func(token paho.Token) {
		if !token.WaitTimeout(peers.Patience) || token.Error() != nil {
			t.Fatal("cannot publish:", token.Error())
		}
	}
	wait(client.Connect())
	defer client.Disconnect(1000)
	for window := range slices.Chunk(all, 500) {
		for _, r := range window {
			client.Publish(r.Topic, qos, false, r.Payload)
		}
		wait(client.Publish("$barrier", 1, false, "")) // no subscription matches it
	}
}

// storedUpToMark publishes a last message and returns the values stored before
// it, with a star after that of a retained replay.
func storedUpToMark(t *testing.T, g *gateway.Gateway, m *peers.Mosquitto) (values []string) {
	t.Helper()
	const mark = "plant/mark"
	mosquittoPub(t, m, mark, "-n")
	client, err := kgo.NewClient(kgo.SeedBrokers(g.KafkaAddr), kgo.ConsumeTopics("mqtt"))
	must(t, err)
	defer client.Close()
	ctx, cancel := context.WithTimeout(t.Context(), peers.Patience)
	defer cancel()
	for ctx.Err() == nil {
		for _, r := range client.PollFetches(ctx).Records() {
			if string(r.Key) == mark {
				return values
			}
			if slices.ContainsFunc(r.Headers, func(h kgo.RecordHeader) bool { return h.Key == "mqtt-retained" }) {
				r.Value = append(slices.Clip(r.Value), '*')
			}
			values = append(values, string(r.Value))
		}
	}
	t.Fatalf("the mark did not follow %d records", len(values))
	return nil
}

func payloads(all []readings.Reading) (values []string) {
	for _, r := range all {
		values = append(values, string(r.Payload))
	}
	return values
}

func expect(t *testing.T, got []string, want ...string) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Fatalf("stored %d, from %.30q\nwant %d, from %.30q", len(got), got[:min(len(got), 10)], len(want), want[:min(len(want), 10)])
	}
}
