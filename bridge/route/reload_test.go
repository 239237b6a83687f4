package route

import "testing"

func (f *fixture) reload(routes string) {
	f.t.Helper()
	config, err := loadText(f.t, "routes: ["+routes+"]")
	must(f.t, err)
	apply, err := f.Prepare(config.Routes)
	must(f.t, err)
	apply()
}

func TestAReloadKeepsCountsAndMessagesUnderWay(t *testing.T) {
	const kept = `{match: "a/#", topic: a}, `
	f := newFixture(t, kept+`{match: "b/#", topic: old}`)
	f.publish(message("a/1", "1"), message("b/1", "2"))
	underWay := f.NewBatch()
	defer underWay.Release()
	f.add(underWay, message("a/1", "3"), message("b/1", "4"))

	f.reload(kept + `{match: "b/#", topic: new}`)
	f.add(underWay, message("b/1", "5"))
	f.commit(underWay)
	if before, after := f.read("old"), f.read("new"); len(before) != 2 || len(after) != 1 || string(after[0].value) != "5" {
		t.Errorf("the old topic has %v and the new one %v", before, after)
	}
	if s := f.Status(); s.Routed != 5 || s.Routes[0].Messages != 2 || s.Routes[1].Messages != 1 {
		t.Errorf("%+v", s)
	}
}

func TestAReloadForgetsDevicesOnlyIfTheirNamesMayChange(t *testing.T) {
	for routes, watched := range map[string]int{
		`{match: "a/{d}", topic: other}, {match: "b/#", topic: b}`:  1,
		`{match: "a/{d}", topic: a, key: "{d}"}`:                    0,
		`{match: "a/1", exclude: true}, {match: "a/{d}", topic: a}`: 0,
	} {
		f := newFixture(t, `{match: "a/{d}", topic: a}`)
		f.publish(message("a/1", ""))
		f.reload(routes)
		if got := f.Status().Devices.Watched; got != watched {
			t.Errorf("%s: %d devices are watched", routes, got)
		}
	}
}
