package batch

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/pierrec/lz4/v4"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// withBody gives b another codec and body.
func withBody(b Batch, c Codec, body []byte) Batch {
	out := slices.Concat(b[:HeaderSize], body)
	out.setCodec(c)
	out.finish()
	return out
}

// encodeWithKmsg is an independent encoder.
func encodeWithKmsg(records []Record) Batch {
	first, last := records[0], records[len(records)-1]
	rb := kmsg.RecordBatch{
		FirstOffset: first.Offset, Magic: 2, LastOffsetDelta: int32(last.Offset - first.Offset), FirstTimestamp: first.Timestamp,
		ProducerID: -1, ProducerEpoch: -1, FirstSequence: -1, NumRecords: int32(len(records)),
	}
	for _, r := range records {
		rb.MaxTimestamp = max(rb.MaxTimestamp, r.Timestamp)
		kr := kmsg.Record{TimestampDelta64: r.Timestamp - first.Timestamp, OffsetDelta: int32(r.Offset - first.Offset), Key: r.Key, Value: r.Value}
		for _, h := range r.Headers {
			kr.Headers = append(kr.Headers, kmsg.Header{Key: string(h.Key), Value: h.Value})
		}
		kr.Length = int32(len(kr.AppendTo(nil)) - 1)
		rb.Records = kr.AppendTo(rb.Records)
	}
	out := Batch(rb.AppendTo(nil))
	out.finish()
	return out
}

func TestBuilderAgreesWithKmsg(t *testing.T) {
	for seed := range uint64(30) {
		records := sampleRecords(seed, 1+int(seed)*7)
		got := build(records)
		if !bytes.Equal(got, encodeWithKmsg(records)) {
			t.Fatalf("seed %d: the encodings differ", seed)
		}
		bound := HeaderSize
		for i := range records {
			bound += records[i].MaxSize()
		}
		if len(got) > bound {
			t.Fatalf("seed %d: %d bytes exceed the bound of %d", seed, len(got), bound)
		}
	}
}

func TestKgoReadsEveryCodec(t *testing.T) {
	all := sampleRecords(3, 600)
	for _, c := range allCodecs {
		b, err := Filter(compressed(t, build(all), c), testLimit, func(r *Record) bool { return r.Offset != all[0].Offset })
		if err != nil {
			t.Fatal(err)
		}
		for skipped, b := range []Batch{compressed(t, build(all), c), b} {
			fetched, next := kgo.ProcessFetchPartition(kgo.ProcessFetchPartitionOpts{},
				&kmsg.FetchResponseTopicPartition{RecordBatches: b}, kgo.DefaultDecompressor(), nil)
			same := slices.EqualFunc(fetched.Records, all[skipped:], func(got *kgo.Record, want Record) bool {
				return got.Offset == want.Offset && got.Timestamp.UnixMilli() == want.Timestamp && bytes.Equal(got.Value, want.Value)
			})
			if fetched.Err != nil || !same || next != b.NextOffset() {
				t.Errorf("%v: kgo read %d records up to %d: %v", c, len(fetched.Records), next, fetched.Err)
			}
		}
	}
}

func compressWithKgo(t testing.TB, b Batch, codec kgo.CompressionCodec) Batch {
	t.Helper()
	compressor, err := kgo.DefaultCompressor(codec)
	if err != nil {
		t.Fatal(err)
	}
	body, kind := compressor.Compress(new(bytes.Buffer), b[HeaderSize:])
	return withBody(b, Codec(kind), body)
}

var kgoCodecs = []kgo.CompressionCodec{kgo.GzipCompression(), kgo.SnappyCompression(), kgo.Lz4Compression(), kgo.ZstdCompression()}

func TestReadsWhatKgoCompresses(t *testing.T) {
	for _, count := range []int{1, 2000} {
		want := sampleRecords(4, count)
		for _, codec := range kgoCodecs {
			expectRecords(t, compressWithKgo(t, build(want), codec), want)
		}
	}
}

func through(t testing.TB, w io.WriteCloser, body []byte) {
	t.Helper()
	_, err := w.Write(body)
	if err = errors.Join(err, w.Close()); err != nil {
		t.Fatal(err)
	}
}

func lz4Body(t testing.TB, body []byte, options ...lz4.Option) []byte {
	var out bytes.Buffer
	w := lz4.NewWriter(&out)
	if err := w.Apply(options...); err != nil {
		t.Fatal(err)
	}
	through(t, w, body)
	return out.Bytes()
}

func TestLZ4Frames(t *testing.T) {
	want := sampleRecords(5, 300)
	want[7].Value = make([]byte, 200<<10) // incompressible, so that some blocks are stored
	_, _ = rand.NewChaCha8([32]byte{}).Read(want[7].Value)
	plain := build(want)
	body := plain[HeaderSize:]
	for _, size := range []lz4.BlockSize{lz4.Block64Kb, lz4.Block256Kb, lz4.Block4Mb} {
		frame := lz4Body(t, body, lz4.BlockSizeOption(size), lz4.BlockChecksumOption(true), lz4.ChecksumOption(true), lz4.SizeOption(uint64(len(body))))
		expectRecords(t, withBody(plain, LZ4, frame), want)
		for _, at := range []int{0, 4, 5, 8, 14, 30, len(frame) - 9, len(frame) - 1} {
			damaged := bytes.Clone(frame)
			damaged[at] ^= 0x20
			if err := withBody(plain, LZ4, damaged).Each(testLimit, ignore); !errors.Is(err, ErrInvalidRecord) {
				t.Errorf("block size %d, damage at %d: %v", size, at, err)
			}
		}
	}
	ours := compressed(t, plain, LZ4)[HeaderSize:]
	if flags, size := ours[4], ours[5]; flags&lz4Independent == 0 || size != 0x40 {
		t.Errorf("descriptor %x is not for independent 64 KiB blocks", ours[4:6])
	}
}

func TestAccessorsAgreeWithKmsg(t *testing.T) {
	b := build(sampleRecords(6, 5))
	b.SetBaseOffset(1 << 40)
	b.SetLeaderEpoch(9)
	if err := b.Verify(); err != nil {
		t.Fatal("the offset and epoch are outside the checksum:", err)
	}
	b.SetProducer(1<<50, 3, 77)
	b.SetLogAppendTime(12345)
	if err := b.Verify(); !errors.Is(err, ErrCorrupt) {
		t.Fatal("before Seal:", err)
	}
	b.Seal()
	var rb kmsg.RecordBatch
	if err := errors.Join(rb.ReadFrom(b), b.Verify()); err != nil {
		t.Fatal(err)
	}
	h := b[:HeaderSize]
	got := []int64{h.BaseOffset(), int64(h.LeaderEpoch()), h.ProducerID(), int64(h.ProducerEpoch()), int64(h.BaseSequence()), h.MaxTimestamp()}
	theirs := []int64{rb.FirstOffset, int64(rb.PartitionLeaderEpoch), rb.ProducerID, int64(rb.ProducerEpoch), int64(rb.FirstSequence), rb.MaxTimestamp}
	if want := []int64{1 << 40, 9, 1 << 50, 3, 77, 12345}; !slices.Equal(got, want) || !slices.Equal(theirs, want) || rb.Attributes != 8 {
		t.Errorf("got %v, kmsg read %v with attributes %x", got, theirs, rb.Attributes)
	}
	if records, err := collect(b); err != nil || records[3].Timestamp != 12345 || records[0].Offset != 1<<40 {
		t.Errorf("read %v, %v", records, err)
	}
	binary.BigEndian.PutUint16(b[atAttributes:], 0x30)
	if !b.Transactional() || !b.Control() || b.LogAppendTime() {
		t.Error("flags are misread")
	}
}
