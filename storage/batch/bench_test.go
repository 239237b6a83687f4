package batch

import (
	"testing"

	"ferry/internal/readings"
)

// readingsBatch returns a batch of readings and the size of their payloads.
func readingsBatch(b *testing.B) (Batch, int) {
	all, err := readings.Load()
	if err != nil {
		b.Fatal(err)
	}
	var records []Record
	payload := 0
	for i, r := range all[:min(len(all), 2000)] {
		topic := []byte(r.Topic)
		records = append(records, Record{Offset: int64(i), Timestamp: int64(i), Key: topic, Value: r.Payload, Headers: []Header{{[]byte("mqtt-topic"), topic}}})
		payload += len(r.Payload)
	}
	return build(records), payload
}

func BenchmarkCompress(b *testing.B) {
	plain, payload := readingsBatch(b)
	for _, c := range allCodecs[1:] {
		b.Run(c.String(), func(b *testing.B) {
			var out Batch
			cold := allocatedBy(func() { out = compressed(b, plain, c) })
			b.SetBytes(int64(len(plain)))
			for b.Loop() {
				out, _ = Compress(out, plain, c)
			}
			b.ReportMetric(float64(len(out))/float64(payload), "B/payload-B")
			b.ReportMetric(float64(cold), "cold-B")
		})
	}
}

func BenchmarkEach(b *testing.B) {
	plain, _ := readingsBatch(b)
	for _, c := range allCodecs {
		in := compressed(b, plain, c)
		b.Run(c.String(), func(b *testing.B) {
			b.SetBytes(int64(len(plain)))
			for b.Loop() {
				if err := in.Each(testLimit, ignore); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
