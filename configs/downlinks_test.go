package configs

import (
	"slices"
	"strings"
	"testing"
	"time"
)

func TestDownlinks(t *testing.T) {
	c := mustLoad(t, "f.yaml", `
node: {name: "hall 7"}
mirrors: [{name: all, brokers: [a]}, {name: audit, brokers: [b], topics: [local]}]
downlinks:
  - {name: up, mirror: all, topic: "commands.{node}", publish: ["{node}/set/#"]}
  - {name: here, topic: local, publish: "want/#", retain: true}`)
	up, here := c.Downlinks[0], c.Downlinks[1]
	if up.TopicFor(c.SiteName()) != "commands.hall_7" || up.Shared() || up.Publish[0] != "hall 7/set/#" || up.Expiry != 5*time.Minute || here.Expiry != 0 {
		t.Errorf("got %+v", c.Downlinks)
	}
	if !slices.Equal(c.Mirrors[0].Topics, []string{"*", "!local"}) || !slices.Equal(c.Mirrors[1].Topics, []string{"local"}) {
		t.Errorf("the mirrors carry %v and %v", c.Mirrors[0].Topics, c.Mirrors[1].Topics)
	}

	for keys, want := range map[string]string{
		`topic: t`:                                                  "downlinks[0].publish: is missing",
		`publish: [a]`:                                              "downlinks[0].topic: is missing",
		`topic: "{site}", publish: [a]`:                             "does not make a topic name",
		`topic: ferry-starts, publish: [a]`:                         "is one of Ferry's own",
		`topic: ferry-receipts, publish: [a]`:                       "is one of Ferry's own",
		`topic: t, publish: ["a/#/b"]`:                              "is not an MQTT topic filter",
		`topic: t, publish: [a], expiry: 0s`:                        "is out of range",
		`topic: t, publish: [a], mirror: centre`:                    "is not among mirrors",
		`topic: t, publish: [a], source: plant`:                     "is not among mqtt.sources",
		`topic: t, publish: [a]}, {name: e, topic: t, publish: [b]`: "is also that of downlink d",
	} {
		writeFile(t, "f.yaml", "downlinks: [{name: d, "+keys+"}]")
		if _, err := loadArgs(t, "--config", "f.yaml"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", keys, err, want)
		}
	}
}
