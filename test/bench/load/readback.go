//go:build bench

package load

import (
	"testing"

	"github.com/twmb/franz-go/pkg/kgo"

	"ferry/test/device"
)

// ReadTopics tallies all that a Kafka broker holds in some topics.
func ReadTopics(t testing.TB, addr string, topics ...string) (read Tally) {
	t.Helper()
	device.ReadAll(t, addr, func(r *kgo.Record) { read.Add(r.Value) }, topics...)
	return read
}

// Expect fails unless exactly what was acknowledged has been read back.
func (t Tally) Expect(tb testing.TB, read Tally) {
	tb.Helper()
	if read != t {
		tb.Fatalf("acknowledged %+v, but read back %+v", t, read)
	}
}
