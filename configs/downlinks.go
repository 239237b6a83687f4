package configs

import (
	"slices"
	"strings"
	"time"

	"ferry/internal/pattern"
)

// Downlink carries the records of a Kafka topic to MQTT devices.
type Downlink struct {
	Name    string        `mapstructure:"name"`
	Mirror  string        `mapstructure:"mirror"`  // empty: Topic is a local one
	Topic   string        `mapstructure:"topic"`   // may hold {node}
	Publish []string      `mapstructure:"publish"` // MQTT topic filters
	Expiry  time.Duration `mapstructure:"expiry"`  // once validated, zero only with Retain
	Retain  bool          `mapstructure:"retain"`
	Source  string        `mapstructure:"source"` // empty: the built-in broker
}

const (
	defaultExpiry = 5 * time.Minute
	maxExpiry     = 7 * 24 * time.Hour
	// minSourceExpiry leaves a whole second for a broker that counts in seconds and rounds up.
	minExpiry, minSourceExpiry = time.Second, 3 * time.Second
	// expiryUnset tells a key that was left out from one that is zero.
	expiryUnset = time.Duration(-1 << 63)
)

// setDefaults is called on each entry of the list before its keys are read.
func (d *Downlink) setDefaults() { d.Expiry = expiryUnset }

// TopicFor returns the name of the topic at a site.
func (d Downlink) TopicFor(site string) string {
	return strings.ReplaceAll(d.Topic, "{node}", pattern.TopicSafe(site))
}

// Shared says that other gateways read the topic too, so that a command must name its own.
func (d Downlink) Shared() bool { return !strings.Contains(d.Topic, "{node}") }

// validateDownlinks also keeps each local topic of commands out of the mirrors that do not name it.
func (c *Config) validateDownlinks(r report) {
	seen := names{}
	for i := range c.Downlinks {
		d := &c.Downlinks[i]
		seen.check(r.at(i), d.Name)
		if d.Retain && d.Expiry != expiryUnset {
			c.warnings = append(c.warnings, "downlink "+d.Name+": expiry has no effect with retain, since desired state holds until it is replaced")
		}
		d.validate(r.at(i), c)
		topic := d.TopicFor(c.SiteName())
		for _, other := range c.Downlinks[:i] {
			if other.Mirror == d.Mirror && other.Source == d.Source && other.TopicFor(c.SiteName()) == topic {
				r.at(i).add("topic", d.Topic, "is also that of downlink %s, so a command would be delivered twice or get two receipts; give each its own", other.Name)
			}
		}
		for j := range c.Mirrors {
			if m := &c.Mirrors[j]; d.Mirror == "" && pattern.Selects(m.Topics, topic) && !slices.Contains(m.Topics, topic) {
				m.Topics = append(slices.Clip(m.Topics), "!"+topic)
			}
		}
	}
}

func (d *Downlink) validate(r report, c *Config) {
	switch topic := d.TopicFor(c.SiteName()); {
	case d.Topic == "":
		r.add("topic", nil, `is missing; name the Kafka topic of the commands, such as "commands.{node}"`)
	case !topicName.MatchString(topic) || topic == "." || topic == "..":
		r.add("topic", d.Topic, "does not make a topic name; use {node}, letters, digits, '.', '_' and '-'")
	case slices.Contains([]string{"ferry-receipts", "ferry-starts", "ferry-gaps", "ferry-status", "ferry-dead-letters", "ferry-unrouted"}, topic):
		r.add("topic", d.Topic, "is one of Ferry's own; use another")
	}
	if len(d.Publish) == 0 {
		r.add("publish", nil, `is missing; list the only MQTT topics that commands may go to, such as "plant/+/set/#"`)
	}
	for i, filter := range d.Publish {
		if !pattern.ValidFilter(filter) {
			r.in("publish").at(i).add("", filter, "is not an MQTT topic filter; + must fill a level, and # the last one")
		} else if strings.Contains(filter, "{node}") {
			d.Publish[i] = strings.ReplaceAll(filter, "{node}", strings.NewReplacer("+", "_", "#", "_").Replace(c.SiteName()))
		}
	}
	if d.Mirror != "" && !slices.ContainsFunc(c.Mirrors, func(m Mirror) bool { return m.Name == d.Mirror }) {
		r.add("mirror", d.Mirror, "is not among mirrors; name one, or remove it to read a local topic")
	}
	switch known := slices.ContainsFunc(c.MQTT.Sources, func(s Source) bool { return s.Name == d.Source }); {
	case c.Cluster.Enabled(): // another node may have the source or the listener
	case d.Source != "" && !known:
		r.add("source", d.Source, "is not among mqtt.sources; name one, or remove it to use the built-in broker")
	case d.Source == "" && len(c.MQTT.Listen) == 0:
		r.add("source", nil, "is missing, and the built-in broker is off; name one of mqtt.sources, or set mqtt.listen")
	}
	d.validateExpiry(r)
}

func (d *Downlink) validateExpiry(r report) {
	least := minExpiry
	if d.Source != "" {
		least = minSourceExpiry
	}
	switch {
	case d.Retain:
		d.Expiry = 0
	case d.Expiry == expiryUnset:
		d.Expiry = defaultExpiry
	case d.Expiry < least || d.Expiry > maxExpiry:
		r.add("expiry", d.Expiry, "is out of range; use %v to 7d", least)
	}
}
