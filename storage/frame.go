package storage

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// A commit's frames each start with their kind. Numbers are unsigned varints,
// and "bytes" is a length and that many bytes.
//
//	records  topic id (16), partition, segment base, position, bytes of whole batches
//	put      bytes of key, bytes of value
//	delete   bytes of key
const (
	frameRecords = 1
	framePut     = 2
	frameDelete  = 3

	// maxFrameOverhead bounds what a frame adds to its batches, or to its key and value.
	maxFrameOverhead = 48
)

// recordsFrame says which bytes belong where in a segment, so that writing
// them there again is always safe.
type recordsFrame struct {
	log       logKey
	base, pos int64
	batches   []byte
}

func appendBytes(dst, b []byte) []byte {
	return append(binary.AppendUvarint(dst, uint64(len(b))), b...)
}

func (f recordsFrame) appendTo(dst []byte) []byte {
	dst = append(append(dst, frameRecords), f.log.topic[:]...)
	dst = binary.AppendUvarint(dst, uint64(f.log.partition))
	dst = binary.AppendUvarint(dst, uint64(f.base))
	dst = binary.AppendUvarint(dst, uint64(f.pos))
	return appendBytes(dst, f.batches)
}

func appendStateFrame(dst []byte, key string, value []byte) []byte {
	if value == nil {
		return appendBytes(append(dst, frameDelete), []byte(key))
	}
	return appendBytes(appendBytes(append(dst, framePut), []byte(key)), value)
}

var errBadFrame = errors.New("malformed frame in a commit whose checksum holds")

type frameReader struct {
	rest []byte
	err  error
}

func (r *frameReader) take(n uint64) []byte {
	if n > uint64(len(r.rest)) {
		r.err, r.rest = errBadFrame, nil
		return nil
	}
	taken := r.rest[:n:n]
	r.rest = r.rest[n:]
	return taken
}

func (r *frameReader) number() uint64 {
	v, n := binary.Uvarint(r.rest)
	if n <= 0 {
		r.err, r.rest = errBadFrame, nil
		return 0
	}
	r.rest = r.rest[n:]
	return v
}

func (r *frameReader) bytes() []byte { return r.take(r.number()) }

// eachFrame decodes a commit's frames. Either function may be nil; the slices
// that they get point into frames.
func eachFrame(frames []byte, records func(recordsFrame) error, change func(key string, value []byte)) error {
	r := frameReader{rest: frames}
	for len(r.rest) > 0 {
		switch kind := r.take(1)[0]; kind {
		case frameRecords:
			var f recordsFrame
			copy(f.log.topic[:], r.take(uint64(len(f.log.topic))))
			f.log.partition = int32(r.number())
			f.base, f.pos, f.batches = int64(r.number()), int64(r.number()), r.bytes()
			if r.err == nil && records != nil {
				if err := records(f); err != nil {
					return err
				}
			}
		case framePut, frameDelete:
			key, value := r.bytes(), []byte(nil)
			if kind == framePut {
				value = r.bytes()
			}
			if r.err == nil && change != nil {
				change(string(key), value)
			}
		default:
			return fmt.Errorf("%w: kind %d", errBadFrame, kind)
		}
	}
	return r.err
}
