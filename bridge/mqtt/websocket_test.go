package mqtt

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/coder/websocket"

	"ferry/bridge/mqtt/mqtttest"
	"ferry/bridge/mqtt/packet"
)

func TestWebSocketCarriesPacketsInAnyFraming(t *testing.T) {
	r := newRig(t)
	ws, _, err := websocket.Dial(t.Context(), "ws://"+r.webAddr+"/mqtt", &websocket.DialOptions{Subprotocols: []string{"mqtt"}}) //nolint:bodyclose // the library does
	if err != nil || ws.Subprotocol() != "mqtt" {
		t.Fatal(err)
	}
	c := mqtttest.On(t, websocket.NetConn(context.Background(), ws, websocket.MessageBinary), v5)
	for piece := range slices.Chunk(hello{ID: "hmi"}.Encode(v5), 3) {
		c.Send(piece)
	}
	c.Subscribe("b", 0)
	c.Expect("CONNACK", "SUBACK")
	large := strings.Repeat("x", 200000)
	c.Publish(msg{Topic: "a", Payload: large, QoS: 1}, msg{Topic: "a", Payload: "small", QoS: 1, ID: 2})
	c.Expect("PUBACK 1", "PUBACK 2")
	r.expectStored(large, "small")
	r.publish(msg{Topic: "b", Payload: large})
	c.Expect("PUBLISH b=" + large)
	r.connect(v3, hello{ID: "hmi"})
	c.ExpectDropped(packet.SessionTakenOver)
}

func TestWebPagesNeedToBeListed(t *testing.T) {
	r := newRig(t, func(r *rig) { r.config.AllowedOrigins = []string{"https://hmi.example", "*.plant.example:8080"} })
	const browser = "Mozilla/5.0"
	for _, test := range []struct {
		path, host, origin, agent string
		want                      int
	}{
		{"/mqtt", "", "", "", http.StatusSwitchingProtocols},
		{"/mqtt", "", "https://HMI.example", browser, http.StatusSwitchingProtocols},
		{"/mqtt", "", "http://a.plant.example:8080", browser, http.StatusSwitchingProtocols},
		{"/mqtt", "", "http://" + r.webAddr, browser, http.StatusSwitchingProtocols},
		{"/mqtt", "gateway.example:80", "http://gateway.example:80", "", http.StatusSwitchingProtocols},
		{"/mqtt", "rebound.example:80", "http://rebound.example:80", browser, http.StatusForbidden},
		{"/mqtt", "", "http://hmi.example", browser, http.StatusForbidden},
		{"/mqtt", "", "http://127.0.0.1:1", browser, http.StatusForbidden},
		{"/mqtt", "", "null", browser, http.StatusForbidden},
		{"/other", "", "", "", http.StatusNotFound},
	} {
		options := &websocket.DialOptions{Host: test.host, HTTPHeader: http.Header{"Origin": {test.origin}, "User-Agent": {test.agent}}}
		ws, response, err := websocket.Dial(t.Context(), "ws://"+r.webAddr+test.path, options) //nolint:bodyclose // the library does
		if response == nil || response.StatusCode != test.want {
			t.Errorf("%+v: %v", test, err)
		}
		if err == nil {
			_ = ws.CloseNow()
		}
	}
}
