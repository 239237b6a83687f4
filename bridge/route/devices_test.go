package route

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"
)

func (f *fixture) quiet() (names []string) {
	for _, d := range f.Status().Devices.Latest {
		names = append(names, d.Name)
	}
	return names
}

func TestADeviceIsQuietByItsOwnRhythm(t *testing.T) {
	f := newFixture(t, "{match: 'plant/{device}/#', topic: t, key: '{device}'}, {match: '#', topic: t, key: ''}")
	expect := func(want ...string) {
		t.Helper()
		if got := f.quiet(); !slices.Equal(got, want) {
			t.Fatalf("quiet: %q, want %q", got, want)
		}
	}
	f.publish(message("plant/once/flow", "1"))
	for tick := range 121 {
		f.publish(message("plant/fast/flow", "1"), message("plant/fast/heat", "1"))
		if tick%60 == 0 {
			f.publish(message("keyless/slow", "1"))
		}
		f.b.Clock.Advance(10 * time.Second)
	}
	f.b.Clock.Step(50 * 365 * 24 * time.Hour)
	expect()

	f.b.Clock.Advance(time.Minute)
	replay := message("plant/fast/flow", "1")
	replay.Retained = true
	f.publish(replay)
	if got := f.Status().Devices; got.Watched != 3 || !slices.Equal(got.Latest, []QuietDevice{{"fast", 70, 10}}) {
		t.Fatalf("%+v", got)
	}
	f.b.Clock.Advance(30 * time.Minute)
	expect("keyless/slow", "fast")
	f.publish(message("plant/fast/flow", "1"))
	expect("keyless/slow")

	// Its outage has not become its rhythm.
	f.b.Clock.Advance(7 * time.Minute)
	expect("fast", "keyless/slow")
	f.b.Clock.Advance(forgetAfter + time.Hour)
	expect()
}

func heardFrom(names ...string) (drafts []draft) {
	for _, name := range names {
		drafts = append(drafts, draft{rule: new(rule), mqttTopic: []byte(name)})
	}
	return drafts
}

func numbered(prefix string, count int) (names []string) {
	for i := range count {
		names = append(names, fmt.Sprint(prefix, i))
	}
	return names
}

func TestADeviceThatReportsInBurstsIsSoonUnderstood(t *testing.T) {
	var table devices
	var now time.Duration
	for burst := range 10 {
		for range 20 {
			now += 2 * time.Second
			table.hear(heardFrom("meter"), now)
		}
		if now += time.Hour; burst >= 3 && table.status(now).Quiet > 0 {
			t.Fatalf("quiet after burst %d", burst)
		}
	}
	if table.status(now+3*time.Hour).Quiet != 1 {
		t.Error("not quiet after missing three bursts")
	}
}

func TestAFloodOfNamesIsBoundedAndHidesNoQuietDevice(t *testing.T) {
	var table devices
	long := strings.Repeat("温", 1000)
	for second := range reportsToLearn {
		table.hear(heardFrom(numbered(long, 50)...), time.Duration(second)*time.Second)
	}
	table.hear(heardFrom(numbered("stray/", 3*maxDevices)...), time.Hour)
	s := table.status(time.Hour)
	if s.Watched != maxDevices || s.Unwatched != 2*maxDevices+50 || s.Quiet != 50 || len(s.Latest) != maxQuietDevices {
		t.Fatalf("%d watched, %d unwatched, %d quiet, %d listed", s.Watched, s.Unwatched, s.Quiet, len(s.Latest))
	}
	if name := s.Latest[0].Name; name != strings.Repeat("温", maxDeviceName/3)+"..." {
		t.Errorf("shown as %q", name)
	}
	for minute := range 60 {
		table.hear(heardFrom("newcomer"), 2*time.Hour+time.Duration(minute)*time.Minute)
	}
	if s = table.status(4 * time.Hour); s.Quiet != 51 || s.Latest[0].Name != "newcomer" || len(table.index) != maxDevices {
		t.Errorf("%d quiet, first %+v, %d indexed", s.Quiet, s.Latest[0], len(table.index))
	}
}

func TestHearingAKnownDeviceDoesNotAllocate(t *testing.T) {
	var table devices
	drafts := heardFrom(numbered("plant/pump-", 100)...)
	var now time.Duration
	if allocations := testing.AllocsPerRun(10, func() { now += time.Second; table.hear(drafts, now) }); allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}

// BenchmarkHear gives the time for one message, in appends of 20.
func BenchmarkHear(b *testing.B) {
	var table devices
	drafts := heardFrom(numbered("plant/line-1/telemetry/pump-", 1000)...)
	for i := 0; i < b.N; i += 20 {
		table.hear(drafts[i%1000:][:20], time.Duration(i)*time.Microsecond)
	}
}
