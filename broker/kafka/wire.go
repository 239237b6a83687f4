package kafka

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/twmb/franz-go/pkg/kbin"

	"ferry/internal/varint"
)

var errMalformed = errors.New("malformed request")

// decoder reads the fields of one request straight off the socket, without
// holding the whole of it. The first error sticks, and later reads give zeros.
type decoder struct {
	src      *bufio.Reader
	left     int // bytes of the request not yet read
	flexible bool
	err      error
}

// beginFrame reads the size that precedes a request.
func (d *decoder) beginFrame() int {
	d.left, d.flexible = 4, false
	d.left = int(d.int32())
	return d.left
}

func (d *decoder) fail(format string, args ...any) {
	if d.err == nil {
		d.err = fmt.Errorf("%w: "+format, append([]any{errMalformed}, args...)...)
	}
}

// claim counts n bytes as read, if the request has that many.
func (d *decoder) claim(n int) bool {
	if n < 0 || n > d.left {
		d.fail("a field of %d bytes where %d remain", n, d.left)
	}
	if d.err != nil {
		return false
	}
	d.left -= n
	return true
}

// take returns at most readBufferSize bytes, valid until the next read.
func (d *decoder) take(n int) []byte {
	if !d.claim(n) {
		return nil
	}
	b, err := d.src.Peek(n)
	if err != nil {
		d.err = err
		return nil
	}
	_, _ = d.src.Discard(n)
	return b
}

func (d *decoder) fill(b []byte) {
	if d.claim(len(b)) {
		_, d.err = io.ReadFull(d.src, b)
	}
}

func (d *decoder) skip(n int) {
	if d.claim(n) {
		_, d.err = d.src.Discard(n)
	}
}

func (d *decoder) int16() int16 {
	if b := d.take(2); b != nil {
		return int16(binary.BigEndian.Uint16(b))
	}
	return 0
}

func (d *decoder) int32() int32 {
	if b := d.take(4); b != nil {
		return int32(binary.BigEndian.Uint32(b))
	}
	return 0
}

// ReadByte implements io.ByteReader.
func (d *decoder) ReadByte() (byte, error) {
	if b := d.take(1); b != nil {
		return b[0], nil
	}
	return 0, d.err
}

func (d *decoder) uvarint() int {
	value, err := varint.Read(d, binary.MaxVarintLen32)
	if err != nil || value > math.MaxInt32 {
		d.fail("a length beyond 31 bits") // an error of the stream stays the first
		return 0
	}
	return int(value)
}

// length reads the length of an array or of bytes, which is negative for null.
func (d *decoder) length() int {
	if d.flexible {
		return d.bounded(d.uvarint() - 1)
	}
	return d.bounded(int(d.int32()))
}

// stringLength reads the length of a string, which is negative for null.
func (d *decoder) stringLength() int {
	if d.flexible {
		return d.length()
	}
	return d.bounded(int(d.int16()))
}

func (d *decoder) bounded(length int) int {
	if length > d.left {
		d.fail("a length of %d where %d bytes remain", length, d.left)
	}
	if d.err != nil {
		return 0
	}
	return length
}

func (d *decoder) skipTags() {
	if !d.flexible {
		return
	}
	for count := d.uvarint(); count > 0 && d.err == nil; count-- {
		d.uvarint()
		d.skip(d.uvarint())
	}
}

// encoder builds a response.
type encoder struct {
	buf      []byte
	flexible bool
}

func beginResponse(correlationID int32, flexible bool) encoder {
	e := encoder{buf: make([]byte, 4, 128), flexible: flexible}
	e.int32(correlationID)
	e.tags()
	return e
}

// finish fills in the frame's size, which includes extra bytes that are sent from elsewhere.
func (e *encoder) finish(extra int) []byte {
	binary.BigEndian.PutUint32(e.buf, uint32(len(e.buf)-4+extra))
	return e.buf
}

func (e *encoder) int16(v int16) { e.buf = kbin.AppendInt16(e.buf, v) }
func (e *encoder) int32(v int32) { e.buf = kbin.AppendInt32(e.buf, v) }
func (e *encoder) int64(v int64) { e.buf = kbin.AppendInt64(e.buf, v) }

// length writes the length of an array or of bytes; -1 is null.
func (e *encoder) length(n int) {
	if e.flexible {
		e.buf = kbin.AppendUvarint(e.buf, uint32(n+1))
	} else {
		e.int32(int32(n))
	}
}

func (e *encoder) string(s string) { e.nullableString(&s) }

func (e *encoder) nullableString(s *string) {
	if e.flexible {
		e.buf = kbin.AppendCompactNullableString(e.buf, s)
	} else {
		e.buf = kbin.AppendNullableString(e.buf, s)
	}
}

// tags ends a structure.
func (e *encoder) tags() {
	if e.flexible {
		e.buf = append(e.buf, 0)
	}
}
