//go:build interop

// Package page tests the status page in headless Chromium.
package page

import (
	"errors"
	"fmt"
	"testing"

	paho "github.com/eclipse/paho.mqtt.golang"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/plain"

	"ferry/internal/faultproxy"
	"ferry/test/gateway"
	"ferry/test/peers"
)

// markup would show, or be reported by the browser, if the page ever took it for HTML.
const markup = `<img src=x onerror="document.title='ran'"><b id=injected>`

const config = `
node: {name: gw-7}
topics: [{name: telemetry, partitions: 2}, {name: private, partitions: 1}]
routes: [{match: "plant/{device}", topic: telemetry, key: "{device}", partition: 1}]
mirrors: [{name: central, brokers: [%q]}]
auth:
  users:
    - {name: root, password: secret}
    - {name: technician, password: secret, allow: {monitor: true, kafka: {read: telemetry}}}`

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestThePageInABrowser(t *testing.T) {
	link, err := faultproxy.Listen("")
	must(t, err)
	defer link.Close()
	link.SetMode(faultproxy.Down)
	ferry := gateway.Start(t, fmt.Sprintf(config, link.Addr()))

	device := paho.NewClient(paho.NewClientOptions().AddBroker("tcp://" + ferry.MQTTAddr).SetUsername("root").SetPassword("secret"))
	must(t, paho.WaitTokenTimeout(device.Connect(), peers.Patience))
	defer device.Disconnect(0)
	for _, message := range [][2]string{
		{"plant/pump", "\x00\xff"}, {"plant/pump", "left\u202eright"}, {"plant/" + markup, markup}, {"stray/" + markup, "1"},
	} {
		must(t, paho.WaitTokenTimeout(device.Publish(message[0], 1, false, message[1]), peers.Patience))
	}

	client, err := kgo.NewClient(kgo.SeedBrokers(ferry.KafkaAddr), kgo.SASL(plain.Auth{User: "root", Pass: "secret"}.AsMechanism()))
	must(t, err)
	defer client.Close()
	var offsets kadm.Offsets
	offsets.AddOffset("telemetry", 1, 1, -1)
	committed, err := kadm.NewClient(client).CommitOffsets(t.Context(), markup, offsets)
	must(t, errors.Join(err, committed.Error()))

	browser := peers.Node(t, "testdata/visit.js", peers.Program(t, "chromium", "chromium"), ferry.HTTPAddr, ferry.MQTTAddr, markup)
	var log peers.Log
	log.ShowOnFailure(t, "the browser")
	must(t, peers.Spawn(t, browser, &log).Wait(t))
}
