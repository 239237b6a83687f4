package route

import (
	"math/rand/v2"
	"os"
	"regexp"
	"strings"
	"testing"

	"ferry/broker"
	"ferry/internal/pattern"
)

func nameFor(t *testing.T, match, template, topic string) string {
	t.Helper()
	p, _ := pattern.Parse(match)
	parsed, err := p.TopicTemplate(template)
	if err != nil {
		t.Fatal(err)
	}
	f := fields{topic: topic}
	name, _ := f.topicName([]byte("kept"), parsed)
	return strings.TrimPrefix(string(name), "kept")
}

// The manual's table doubles as the record of names that must never change.
func TestNamesAreThoseOfTheManual(t *testing.T) {
	manual, err := os.ReadFile("../../docs/routes.md")
	rows := regexp.MustCompile("(?m)^\\| `(.*\\{.*)` \\| `(.*)` \\| `(.*)` \\|$").FindAllStringSubmatch(string(manual), -1)
	if err != nil || len(rows) < 5 {
		t.Fatalf("found %d rows: %v", len(rows), err)
	}
	for _, row := range rows {
		if got := nameFor(t, "plant/{device}", row[1], row[2]); got != row[3] {
			t.Errorf("%s of %q is %s, not %s", row[1], row[2], got, row[3])
		}
	}
}

func TestNamesAreLegalAndNeverMerge(t *testing.T) {
	pieces := []string{
		"", "a", "b", ".", "..", "-", "--", "_", "__", " ", "温", "度", "ferry", "ferry-gaps", "dead-letters", "ferry-fallback",
		"consumer_offsets", strings.Repeat("x", 124), strings.Repeat("x", 300),
	}
	rng := rand.New(rand.NewPCG(3, 4))
	level := func() string { return pieces[rng.IntN(len(pieces))] + pieces[rng.IntN(len(pieces))] }
	for _, template := range []string{"{mqtt_topic}", "{a}-{b}", "{a}.{b}", "t.{a}--{b}.x", "ferry-{a}_{b}"} {
		origins := map[string]string{}
		for range 20_000 {
			topic := level() + "/" + level()
			name := nameFor(t, "{a}/{b}", template, topic)
			if other, seen := origins[name]; seen && other != topic {
				t.Fatalf("%s: %q and %q both give %s", template, topic, other, name)
			}
			origins[name] = topic
			own := strings.HasPrefix(name, "__") || name == fallbackTopic || name == broker.TopicGaps || name == broker.TopicDeadLetters
			if err := broker.CheckTopicName(name); err != nil || own {
				t.Fatalf("%s: %q gives %s: %v", template, topic, name, err)
			}
		}
	}
}

func TestADeviceCannotChooseATakenName(t *testing.T) {
	tagged := nameFor(t, "{a}", "{a}", "a b")
	for _, topic := range []string{tagged, "", ".", "..", broker.TopicGaps, broker.TopicDeadLetters, fallbackTopic, "ferry-future", "__consumer_offsets"} {
		if name := nameFor(t, "{a}", "{a}", topic); name == topic || broker.CheckTopicName(name) != nil {
			t.Errorf("%q gives %q", topic, name)
		}
	}
}
