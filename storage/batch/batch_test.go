package batch

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
)

const testLimit = 1 << 20

var allCodecs = []Codec{None, Gzip, Snappy, LZ4, Zstd}

// sampleRecords has gaps, times that go backwards, nulls, empties and values
// that straddle chunks, at offsets beyond 32 bits.
func sampleRecords(seed uint64, count int) []Record {
	rng := rand.New(rand.NewPCG(seed, 1))
	offset := int64(1) << 33
	out := make([]Record, count)
	for i := range out {
		r := Record{Offset: offset, Timestamp: 1_700_000_000_000 + rng.Int64N(1e6)}
		offset += 1 + rng.Int64N(3)
		switch rng.IntN(40) {
		case 0:
		case 1:
			r.Key, r.Value = []byte{}, []byte{}
			r.Headers = []Header{{Key: []byte{}, Value: nil}, {Key: []byte("empty"), Value: []byte{}}}
		case 2:
			r.Value = bytes.Repeat(fmt.Appendf(nil, "%x", rng.Uint64()), rng.IntN(6000))
		default:
			r.Key = fmt.Appendf(nil, "pump-%d", rng.IntN(50))
			r.Value = fmt.Appendf(nil, `{"rpm":%d}`, rng.IntN(3000))
			r.Headers = []Header{{Key: []byte("mqtt-topic"), Value: []byte("plant/pump")}}
		}
		out[i] = r
	}
	return out
}

func build(records []Record) Batch {
	var b Builder
	b.Start(nil, records[0].Offset)
	for i := range records {
		b.Add(&records[i])
	}
	return b.Finish()
}

func compressed(t testing.TB, b Batch, c Codec) Batch {
	t.Helper()
	out, err := Compress(nil, b, c)
	if err != nil {
		t.Fatal(err)
	}
	return out
}

func collect(b Batch) (out []Record, err error) {
	err = b.Each(testLimit, func(r *Record) error {
		c := Record{Offset: r.Offset, Timestamp: r.Timestamp, Key: bytes.Clone(r.Key), Value: bytes.Clone(r.Value)}
		for _, h := range r.Headers {
			c.Headers = append(c.Headers, Header{bytes.Clone(h.Key), bytes.Clone(h.Value)})
		}
		out = append(out, c)
		return nil
	})
	return out, err
}

func expectRecords(t *testing.T, b Batch, want []Record) {
	t.Helper()
	got, err := collect(b)
	if err = errors.Join(err, b.Verify()); err != nil {
		t.Fatal(err)
	}
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("the %d records read differ from the %d written", len(got), len(want))
	}
}

func ignore(*Record) error { return nil }

func TestRoundTrip(t *testing.T) {
	for _, c := range allCodecs {
		for _, count := range []int{1, 30, 2000} {
			t.Run(fmt.Sprint(c, "/", count), func(t *testing.T) {
				want := sampleRecords(uint64(count), count)
				b := compressed(t, build(want), c)
				expectRecords(t, b, want)
				if b.Codec() != c || b.Size() != len(b) || b.NextOffset() != want[count-1].Offset+1 {
					t.Errorf("header: codec %v, size %d of %d, next offset %d", b.Codec(), b.Size(), len(b), b.NextOffset())
				}
			})
		}
	}
}

func TestFilterKeepsTheHeader(t *testing.T) {
	all := sampleRecords(1, 500)
	odd := func(r *Record) bool { return r.Offset%2 == 1 }
	for _, c := range allCodecs {
		b := compressed(t, build(all), c)
		b.SetProducer(7, 2, 99)
		b.SetLeaderEpoch(3)
		b.Seal()
		out, err := Filter(b, testLimit, odd)
		if err != nil {
			t.Fatal(c, err)
		}
		expectRecords(t, out, slices.DeleteFunc(slices.Clone(all), func(r Record) bool { return !odd(&r) }))
		if !bytes.Equal(out[atAttributes:atCount], b[atAttributes:atCount]) || out.LeaderEpoch() != 3 {
			t.Errorf("%v: the header changed", c)
		}
		empty, err := Filter(b, testLimit, func(*Record) bool { return false })
		if err != nil {
			t.Fatal(c, err)
		}
		expectRecords(t, empty, nil)
		if len(empty) != HeaderSize || empty.NextOffset() != b.NextOffset() || empty.BaseSequence() != 99 {
			t.Errorf("%v: the empty batch is %x", c, empty)
		}
	}
}
