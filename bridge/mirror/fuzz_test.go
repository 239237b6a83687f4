package mirror

import (
	"slices"
	"testing"
	"time"

	"ferry/broker"
	"ferry/broker/brokertest"
)

// FuzzStoredProgress reads any bytes as the day's spending and as the progress of a resend.
func FuzzStoredProgress(f *testing.F) {
	b := brokertest.New(f, func(o *broker.Options) { o.Topics = []broker.TopicSpec{{Name: "t", Partitions: 1}} })
	r := &resender{topic: b.Topic("t")}
	head := r.encodeProgress(&progress{})
	head = head[:len(head)-1] // with the topic's id, which is new in each run
	f.Add(appendInts(nil, 9, 2, 5))
	f.Add(appendInts([]byte{spendingVersion}, 1000, 50))
	f.Fuzz(func(t *testing.T, value []byte) {
		m := meter{uptime: func() time.Duration { return time.Hour }}
		if m.load(value); m.spent < 0 || m.dayStart < 0 {
			t.Fatalf("%d bytes were spent since %v", m.spent, m.dayStart)
		}
		r.decodeProgress(value) // must not panic
		p := r.decodeProgress(slices.Concat(head, value))
		if again := r.decodeProgress(r.encodeProgress(&p)); again.next != p.next || !slices.Equal(again.rejected, p.rejected) {
			t.Fatalf("%+v came back as %+v", p, again)
		}
	})
}
