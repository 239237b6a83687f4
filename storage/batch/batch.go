// Package batch reads and writes Kafka v2 record batches, which are both
// Ferry's wire format and its format on disk.
//
// A batch is a fixed header and its records, which may be compressed:
//
//	 0 base offset   8 length           12 leader epoch       16 magic
//	17 CRC-32C      21 attributes       23 last offset delta  27 first timestamp
//	35 max time     43 producer id      51 producer epoch     53 base sequence
//	57 count        61 records
//
// The process has one decoder and one encoder, for which callers queue, so that
// their memory does not grow with the number of clients.
package batch

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math"
)

// HeaderSize is the size of a batch that holds no records.
const HeaderSize = 61

const (
	atBaseOffset      = 0
	atLength          = 8
	atLeaderEpoch     = 12
	atMagic           = 16
	atCRC             = 17
	atAttributes      = 21
	atLastOffsetDelta = 23
	atFirstTimestamp  = 27
	atMaxTimestamp    = 35
	atProducerID      = 43
	atProducerEpoch   = 51
	atBaseSequence    = 53
	atCount           = 57

	// atFlags is the low byte of the attributes, which holds all that are defined.
	atFlags           = atAttributes + 1
	flagsCodec        = 0x07
	flagLogAppendTime = 0x08
	flagTransactional = 0x10
	flagControl       = 0x20

	magic = 2
	// lengthPrefix is what the length field leaves out: itself and the base offset.
	lengthPrefix = atLeaderEpoch
)

// Errors are wrapped with their particulars; test for them with errors.Is.
var (
	ErrShort         = errors.New("record batch is cut short")
	ErrCorrupt       = errors.New("record batch is corrupt")
	ErrMagic         = errors.New("not a version 2 record batch")
	ErrInvalidRecord = errors.New("invalid record")
	ErrTooLarge      = errors.New("too large")
	ErrCodec         = errors.New("unknown compression codec")
)

var (
	bigEndian  = binary.BigEndian
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
)

// Batch is an encoded record batch. Its accessors need only the first
// HeaderSize bytes, which Peek or Next must have accepted.
type Batch []byte

// Peek returns the size that the header at the start of b announces. It checks
// neither that so many bytes follow nor the checksum.
func Peek(b []byte) (size int, err error) {
	if len(b) < HeaderSize {
		return 0, ErrShort
	}
	if b[atMagic] != magic {
		return 0, ErrMagic
	}
	length := bigEndian.Uint32(b[atLength:])
	if length < HeaderSize-lengthPrefix || length > math.MaxInt32-lengthPrefix {
		return 0, fmt.Errorf("%w: impossible length %d", ErrCorrupt, length)
	}
	return int(length) + lengthPrefix, nil
}

// Next splits the first batch off b, without verifying its checksum.
func Next(b []byte) (first Batch, rest []byte, err error) {
	size, err := Peek(b)
	if err != nil {
		return nil, b, err
	}
	if size > len(b) {
		return nil, b, ErrShort
	}
	return Batch(b[:size:size]), b[size:], nil
}

// Verify checks that b is exactly one batch and that its checksum holds.
func (b Batch) Verify() error {
	if err := b.checkLength(); err != nil {
		return err
	}
	if stored, actual := bigEndian.Uint32(b[atCRC:]), b.checksum(); stored != actual {
		return fmt.Errorf("%w: checksum is %08x, the header says %08x", ErrCorrupt, actual, stored)
	}
	return nil
}

func (b Batch) checkLength() error {
	size, err := Peek(b)
	if err == nil && size != len(b) {
		err = fmt.Errorf("%w: %d bytes long, the header says %d", ErrCorrupt, len(b), size)
	}
	return err
}

func (b Batch) checksum() uint32 { return crc32.Checksum(b[atAttributes:], castagnoli) }

func (b Batch) int32At(at int) int32     { return int32(bigEndian.Uint32(b[at:])) }
func (b Batch) int64At(at int) int64     { return int64(bigEndian.Uint64(b[at:])) }
func (b Batch) putInt32(at int, v int32) { bigEndian.PutUint32(b[at:], uint32(v)) }
func (b Batch) putInt64(at int, v int64) { bigEndian.PutUint64(b[at:], uint64(v)) }

// BaseOffset is the first offset that the batch spans.
func (b Batch) BaseOffset() int64 { return b.int64At(atBaseOffset) }

// NextOffset is one past the last offset that the batch spans.
func (b Batch) NextOffset() int64 { return b.BaseOffset() + int64(b.LastOffsetDelta()) + 1 }

// Size is the length of the whole batch according to its header.
func (b Batch) Size() int { return int(b.int32At(atLength)) + lengthPrefix }

// LeaderEpoch is the epoch of the leader that appended the batch.
func (b Batch) LeaderEpoch() int32 { return b.int32At(atLeaderEpoch) }

// Codec says how the records are compressed.
func (b Batch) Codec() Codec { return Codec(b[atFlags] & flagsCodec) }

// Count is the number of records, which gaps make smaller than the span.
func (b Batch) Count() int32 { return b.int32At(atCount) }

// LastOffsetDelta is the last offset that the batch spans, less its first.
func (b Batch) LastOffsetDelta() int32 { return b.int32At(atLastOffsetDelta) }

// FirstTimestamp is the time, in epoch milliseconds, that records count from.
func (b Batch) FirstTimestamp() int64 { return b.int64At(atFirstTimestamp) }

// MaxTimestamp is the newest record's time, if the producer filled it in.
func (b Batch) MaxTimestamp() int64 { return b.int64At(atMaxTimestamp) }

// ProducerID is -1 unless the producer is idempotent.
func (b Batch) ProducerID() int64 { return b.int64At(atProducerID) }

// ProducerEpoch is -1 unless the producer is idempotent.
func (b Batch) ProducerEpoch() int16 { return int16(bigEndian.Uint16(b[atProducerEpoch:])) }

// BaseSequence is the producer's sequence number for the base offset, or -1.
func (b Batch) BaseSequence() int32 { return b.int32At(atBaseSequence) }

// LogAppendTime reports whether MaxTimestamp stands for every record's time.
func (b Batch) LogAppendTime() bool { return b[atFlags]&flagLogAppendTime != 0 }

// Transactional reports whether the batch belongs to a transaction.
func (b Batch) Transactional() bool { return b[atFlags]&flagTransactional != 0 }

// Control reports whether the batch holds a marker instead of data.
func (b Batch) Control() bool { return b[atFlags]&flagControl != 0 }

// SetBaseOffset moves the batch. The checksum does not cover it.
func (b Batch) SetBaseOffset(offset int64) { b.putInt64(atBaseOffset, offset) }

// SetLeaderEpoch stamps the batch. The checksum does not cover it.
func (b Batch) SetLeaderEpoch(epoch int32) { b.putInt32(atLeaderEpoch, epoch) }

// SetMaxTimestamp corrects the newest record's time. Call Seal afterwards.
func (b Batch) SetMaxTimestamp(ms int64) { b.putInt64(atMaxTimestamp, ms) }

// SetLogAppendTime gives every record the same time. Call Seal afterwards.
func (b Batch) SetLogAppendTime(ms int64) {
	b[atFlags] |= flagLogAppendTime
	b.SetMaxTimestamp(ms)
}

// SetProducer names the idempotent producer. Call Seal afterwards.
func (b Batch) SetProducer(id int64, epoch int16, sequence int32) {
	b.putInt64(atProducerID, id)
	bigEndian.PutUint16(b[atProducerEpoch:], uint16(epoch))
	b.putInt32(atBaseSequence, sequence)
}

// Seal recomputes the checksum.
func (b Batch) Seal() { bigEndian.PutUint32(b[atCRC:], b.checksum()) }

func (b Batch) setCodec(c Codec) { b[atFlags] = b[atFlags]&^flagsCodec | byte(c) }

// finish fills in the length and the checksum.
func (b Batch) finish() {
	b.putInt32(atLength, int32(len(b)-lengthPrefix))
	b.Seal()
}
