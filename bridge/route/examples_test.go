package route

import (
	"fmt"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"ferry/configs"
)

func loadFile(path string) (*configs.Config, error) {
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	configs.AddFileFlag(flags)
	if err := flags.Parse([]string{"--config", path}); err != nil {
		return nil, err
	}
	return configs.Load(flags)
}

func summary(e Explanation) string {
	switch {
	case e.Index < 0:
		return "unrouted"
	case e.Route.Exclude:
		return "excluded"
	}
	text := fmt.Sprintf("%s %s", e.Topic, e.Record.Key)
	if e.Record.Timestamp >= 0 {
		text += fmt.Sprint(" at ", e.Record.Timestamp)
	}
	if e.GUID != nil {
		text += " derived"
	}
	return text + strings.Repeat(" noted", len(e.Notes))
}

func TestExamples(t *testing.T) {
	const reading = `{"ts":"2025-03-01T08:00:00Z","id":"A17"}`
	for file, cases := range map[string][][3]string{
		"beside-mosquitto": {
			{"plant/pump-1/flow", "12.5", "mqtt plant/pump-1/flow"},
			{"plant/pump-1/debug", "", "excluded"},
			{"$SYS/broker/uptime", "", "unrouted"},
		},
		"factory-line": {
			{"factory/line1/press-3/telemetry", reading, "telemetry.line1 press-3 at 1740816000000 derived"},
			{"factory/line1/press-3/telemetry/raw", "\x00\x01", "telemetry.line1 press-3 noted noted"},
			{"factory/line1/press-3/alarm", reading, "alarms line1/press-3 at 1740816000000 derived"},
			{"factory/line1/press-3/state", "running", "machine-state line1/press-3"},
			{"factory/line1/press-3/heartbeat", "", "excluded"},
			{"office/printer", "", "unsorted office/printer"},
		},
		"zigbee2mqtt-tasmota": {
			{"zigbee2mqtt/Living Room", `{"temperature":21}`, "zigbee Living Room"},
			{"zigbee2mqtt/Living Room/availability", "online", "availability zigbee/Living Room"},
			{"zigbee2mqtt/hall/lamp", "{}", "zigbee zigbee2mqtt/hall/lamp"},
			{"zigbee2mqtt/lamp/set", "ON", "excluded"},
			{"zigbee2mqtt/bridge/devices", "[]", "excluded"},
			{"tele/plug/LWT", "Online", "availability tasmota/plug"},
			{"tele/plug/SENSOR", `{"Time":"2025-03-01T09:00:00"}`, "tasmota plug"},
			{"stat/plug/POWER", "ON", "tasmota plug"},
		},
		"sparkplug-b": {
			{"spBv1.0/plant/NBIRTH/edge-1", "\x08\x01", "sparkplug plant/edge-1"},
			{"spBv1.0/plant/DBIRTH/edge-1/press", "\x08\x02", "sparkplug plant/edge-1"},
			{"spBv1.0/plant/DDATA/edge-1/oven", "\x08\x03", "sparkplug plant/edge-1"},
			{"spBv1.0/plant/NDEATH/edge-1", "\x08\x04", "sparkplug plant/edge-1"},
			{"spBv1.0/STATE/scada", `{"online":true}`, "sparkplug-hosts scada"},
			{"STATE/scada", "ONLINE", "sparkplug-hosts scada"},
		},
	} {
		config, err := loadFile("../../configs/" + file + ".yaml")
		if err != nil {
			t.Fatal(err)
		}
		for _, c := range cases {
			e, err := Explain(config, &Message{Topic: []byte(c[0]), Payload: []byte(c[1])})
			if got := summary(e); err != nil || got != c[2] {
				t.Errorf("%s: %s gives %q, not %q: %v", file, c[0], got, c[2], err)
			}
		}
	}
}
