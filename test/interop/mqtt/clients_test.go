//go:build interop

// Package mqtt_test runs stock MQTT clients against the built-in listener, and compares it with Mosquitto.
package mqtt_test

import (
	"context"
	"fmt"
	"net"
	"net/url"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/coder/websocket"
	"github.com/eclipse/paho.golang/packets"
	paho5 "github.com/eclipse/paho.golang/paho"
	paho3 "github.com/eclipse/paho.mqtt.golang"
	"github.com/twmb/franz-go/pkg/kgo"

	"ferry/test/gateway"
	"ferry/test/peers"
)

// roundTrip subscribes to topic, publishes "reading-N" to it at each QoS N (in 5.0 with
// the user property unit:bar), and returns a line for each message that comes back.
type roundTrip func(t *testing.T, address *url.URL, level int, topic string) string

func TestStockClients(t *testing.T) {
	tcp, web := "tcp://"+peers.FreeAddr(t), "ws://"+peers.FreeAddr(t)
	g := gateway.Start(t, fmt.Sprintf("mqtt: {listen: [%q, %q]}", tcp, web))
	want := map[string][]string{}
	for _, client := range []struct {
		name      string
		run       roundTrip
		levels    []int
		addresses []string
	}{
		{"mosquitto", mosquittoClients, []int{3, 4, 5}, []string{tcp}},
		{"paho-python", pahoPython, []int{3, 4, 5}, []string{tcp, web}},
		{"paho-go", pahoGo3, []int{3, 4}, []string{tcp, web}},
		{"paho-go", pahoGo5, []int{5}, []string{tcp, web}},
		{"mqtt.js", mqttJS, []int{3, 4, 5}, []string{tcp, web}},
	} {
		for _, level := range client.levels {
			for _, text := range client.addresses {
				address, _ := url.Parse(text)
				topic := fmt.Sprintf("%s/%s/level%d", client.name, address.Scheme, level)
				t.Run(topic, func(t *testing.T) {
					var lines []string
					for qos := range 3 {
						reading := fmt.Sprint("reading-", qos)
						if level == 5 {
							reading += " unit:bar"
						}
						want[topic], lines = append(want[topic], reading), append(lines, fmt.Sprint(qos, " ", reading))
					}
					if got := client.run(t, address, level, topic); !slices.Equal(strings.Fields(got), strings.Fields(strings.Join(lines, " "))) {
						t.Errorf("the subscription brought %q, want %q", got, lines)
					}
				})
			}
		}
	}
	checkStored(t, g, want)
}

// checkStored reads the readings back as Kafka records.
func checkStored(t *testing.T, g *gateway.Gateway, want map[string][]string) {
	consumer, err := kgo.NewClient(kgo.SeedBrokers(g.KafkaAddr), kgo.ConsumeTopics("mqtt"))
	must(t, err)
	defer consumer.Close()
	got, ctx := map[string][]string{}, patient(t)
	for left := 3 * len(want); left > 0; {
		fetches := consumer.PollFetches(ctx)
		must(t, fetches.Err())
		for _, record := range fetches.Records() {
			reading := string(record.Value)
			for _, header := range record.Headers {
				if header.Key == "unit" {
					reading += " unit:" + string(header.Value)
				}
			}
			got[string(record.Key)] = append(got[string(record.Key)], reading)
			left--
		}
	}
	if fmt.Sprint(got) != fmt.Sprint(want) {
		t.Errorf("stored %q, want %q", got, want)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), peers.Patience)
	t.Cleanup(cancel)
	return ctx
}

func receive(t *testing.T, lines <-chan string) string {
	t.Helper()
	select {
	case line := <-lines:
		return line + "\n"
	case <-patient(t).Done():
		t.Fatal("no message came")
		return ""
	}
}

func script(t *testing.T, name string) string {
	path, err := filepath.Abs(filepath.Join("testdata", name))
	must(t, err)
	return path
}

func pahoPython(t *testing.T, address *url.URL, level int, topic string) string {
	return peers.Run(t, exec.Command(peers.Python(t), script(t, "round_trip.py"), address.String(), fmt.Sprint(level), topic))
}

func mqttJS(t *testing.T, address *url.URL, level int, topic string) string {
	return peers.Run(t, peers.Node(t, script(t, "round_trip.js"), address.String(), fmt.Sprint(level), topic))
}

// mosquittoClients goes through a retained message at QoS 0, and through a persistent session above it.
func mosquittoClients(t *testing.T, address *url.URL, level int, topic string) (lines string) {
	run := func(program string, args ...string) string {
		version := map[int]string{3: "mqttv31", 4: "mqttv311", 5: "mqttv5"}[level]
		args = append([]string{"-h", address.Hostname(), "-p", address.Port(), "-V", version, "-t", topic}, args...)
		return peers.Run(t, exec.Command(peers.Program(t, program, "mosquitto-clients"), args...))
	}
	publish := func(qos int, args ...string) {
		if level == 5 {
			args = append(args, "-D", "publish", "user-property", "unit", "bar")
		}
		run("mosquitto_pub", append(args, "-i", "publisher", "-q", fmt.Sprint(qos), "-m", fmt.Sprint("reading-", qos))...)
	}
	subscribe := func(args ...string) string {
		return run("mosquitto_sub", append(args, "-c", "-i", fmt.Sprint("subscriber", level), "-q", "2", "-F", "%q %p %P", "-W", "60")...)
	}
	publish(0, "-r")
	run("mosquitto_sub", "-i", "publisher", "-E") // waits for that connection to have been read
	lines = subscribe("-C", "1")
	publish(1)
	publish(2)
	return lines + subscribe("-C", "2", "-R")
}

func pahoGo3(t *testing.T, address *url.URL, level int, topic string) (lines string) {
	await := func(token paho3.Token) {
		t.Helper()
		if !token.WaitTimeout(peers.Patience) {
			t.Fatal("no answer came")
		}
		must(t, token.Error())
	}
	client := paho3.NewClient(paho3.NewClientOptions().AddBroker(address.String()).SetProtocolVersion(uint(level)).SetClientID("go"))
	await(client.Connect())
	defer client.Disconnect(1000)
	arrived := make(chan string, 3)
	await(client.Subscribe(topic, 2, func(_ paho3.Client, m paho3.Message) { arrived <- fmt.Sprintf("%d %s", m.Qos(), m.Payload()) }))
	for qos := range byte(3) {
		await(client.Publish(topic, qos, false, fmt.Sprint("reading-", qos)))
		lines += receive(t, arrived)
	}
	return lines
}

func pahoGo5(t *testing.T, address *url.URL, _ int, topic string) (lines string) {
	ctx, arrived := patient(t), make(chan string, 3)
	client := paho5.NewClient(paho5.ClientConfig{
		Conn: packets.NewThreadSafeConn(dial(t, address)),
		OnPublishReceived: []func(paho5.PublishReceived) (bool, error){func(r paho5.PublishReceived) (bool, error) {
			arrived <- fmt.Sprintf("%d %s unit:%s", r.Packet.QoS, r.Packet.Payload, r.Packet.Properties.User.Get("unit"))
			return true, nil
		}},
	})
	_, err := client.Connect(ctx, &paho5.Connect{CleanStart: true, KeepAlive: 30})
	must(t, err)
	_, err = client.Subscribe(ctx, &paho5.Subscribe{Subscriptions: []paho5.SubscribeOptions{{Topic: topic, QoS: 2}}})
	must(t, err)
	for qos := range byte(3) {
		properties := &paho5.PublishProperties{User: paho5.UserProperties{{Key: "unit", Value: "bar"}}}
		_, err = client.Publish(ctx, &paho5.Publish{Topic: topic, QoS: qos, Payload: fmt.Append(nil, "reading-", qos), Properties: properties})
		must(t, err)
		lines += receive(t, arrived)
	}
	must(t, client.Disconnect(&paho5.Disconnect{}))
	return lines
}

func dial(t *testing.T, address *url.URL) net.Conn {
	if address.Scheme == "ws" {
		ws, _, err := websocket.Dial(patient(t), address.String(), &websocket.DialOptions{Subprotocols: []string{"mqtt"}})
		must(t, err)
		return websocket.NetConn(t.Context(), ws, websocket.MessageBinary)
	}
	socket, err := net.Dial("tcp", address.Host)
	must(t, err)
	return socket
}
