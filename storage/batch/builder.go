package batch

import (
	"encoding/binary"
	"math/bits"
	"slices"
)

// Builder encodes an uncompressed batch at the end of a caller's buffer. The
// zero value is ready for Start, and it may be reused after Finish.
type Builder struct {
	buf   []byte
	start int
	count int

	baseOffset, lastOffset       int64
	firstTimestamp, maxTimestamp int64
}

// Start begins a batch after the bytes of dst, with no producer id and leader epoch 0.
func (b *Builder) Start(dst []byte, baseOffset int64) {
	var header [HeaderSize]byte
	*b = Builder{
		buf: append(dst, header[:]...), start: len(dst),
		baseOffset: baseOffset, lastOffset: baseOffset - 1,
		firstTimestamp: -1, maxTimestamp: -1,
	}
}

// Add appends r. Offsets must rise, and stay within 2^31 of the base; gaps are allowed.
func (b *Builder) Add(r *Record) {
	if b.count == 0 {
		b.firstTimestamp, b.maxTimestamp = r.Timestamp, r.Timestamp
	}
	b.count++
	b.lastOffset = r.Offset
	b.maxTimestamp = max(b.maxTimestamp, r.Timestamp)

	timeDelta, offsetDelta := r.Timestamp-b.firstTimestamp, r.Offset-b.baseOffset
	size := 1 + varintSize(timeDelta) + varintSize(offsetDelta) + r.contentSize()
	buf := slices.Grow(b.buf, varintSize(int64(size))+size)
	buf = binary.AppendVarint(buf, int64(size))
	buf = append(buf, 0) // attributes
	buf = binary.AppendVarint(buf, timeDelta)
	buf = binary.AppendVarint(buf, offsetDelta)
	buf = appendNullable(buf, r.Key)
	buf = appendNullable(buf, r.Value)
	buf = binary.AppendVarint(buf, int64(len(r.Headers)))
	for i := range r.Headers {
		buf = appendBytes(buf, r.Headers[i].Key)
		buf = appendNullable(buf, r.Headers[i].Value)
	}
	b.buf = buf
}

// Extend makes the batch end just before next, as if its last records had been left out.
func (b *Builder) Extend(next int64) { b.lastOffset = max(b.lastOffset, next-1) }

// Count is the number of records added since Start.
func (b *Builder) Count() int { return b.count }

// Len is the size of the batch so far.
func (b *Builder) Len() int { return len(b.buf) - b.start }

// Finish returns Start's dst with the sealed batch appended.
func (b *Builder) Finish() []byte {
	out := Batch(b.buf[b.start:])
	out.SetBaseOffset(b.baseOffset)
	out[atMagic] = magic
	out.putInt32(atLastOffsetDelta, int32(b.lastOffset-b.baseOffset))
	out.putInt64(atFirstTimestamp, b.firstTimestamp)
	out.SetMaxTimestamp(b.maxTimestamp)
	out.SetProducer(-1, -1, -1)
	out.putInt32(atCount, int32(b.count))
	out.finish()
	return b.buf
}

func appendBytes(dst, value []byte) []byte {
	return append(binary.AppendVarint(dst, int64(len(value))), value...)
}

func appendNullable(dst, value []byte) []byte {
	if value == nil {
		return binary.AppendVarint(dst, -1)
	}
	return appendBytes(dst, value)
}

func varintSize(v int64) int { return (bits.Len64(uint64(v<<1^v>>63)|1) + 6) / 7 }

func bytesSize(value []byte) int { return varintSize(int64(len(value))) + len(value) }
