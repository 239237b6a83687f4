package packet

import (
	"bytes"
	"encoding/binary"
	"unicode/utf8"
)

// reader takes fields off a body. Its first error sticks, and later fields read as zero.
type reader struct {
	rest []byte
	err  error
}

func (r *reader) fail(reason Reason, text string) {
	if r.err == nil {
		r.err = &Error{reason, text}
	}
	r.rest = nil
}

func (r *reader) take(n int) []byte {
	if n > len(r.rest) {
		r.fail(MalformedPacket, "a field runs past the end of its packet")
		return nil
	}
	field := r.rest[:n:n]
	r.rest = r.rest[n:]
	return field
}

func (r *reader) byte() byte {
	if b := r.take(1); len(b) == 1 {
		return b[0]
	}
	return 0
}

func (r *reader) uint16() uint16 {
	if b := r.take(2); len(b) == 2 {
		return binary.BigEndian.Uint16(b)
	}
	return 0
}

func (r *reader) uint32() uint32 {
	if b := r.take(4); len(b) == 4 {
		return binary.BigEndian.Uint32(b)
	}
	return 0
}

func (r *reader) varint() uint32 {
	var value uint32
	for shift := 0; shift < 28; shift += 7 {
		b := r.byte()
		value |= uint32(b&0x7F) << shift
		if b < 0x80 {
			return value
		}
	}
	r.fail(MalformedPacket, "a variable-length integer takes more than four bytes")
	return 0
}

func (r *reader) binary() []byte { return r.take(int(r.uint16())) }

func (r *reader) text() []byte {
	s := r.binary()
	if !utf8.Valid(s) || bytes.IndexByte(s, 0) >= 0 {
		r.fail(MalformedPacket, "a string is not UTF-8 or holds a null character")
	}
	return s
}

func (r *reader) topicName() []byte {
	name := r.text()
	if hasWildcard(name) {
		r.fail(TopicNameInvalid, "a topic name holds a wildcard")
	}
	return name
}

func hasWildcard(name []byte) bool {
	return bytes.IndexByte(name, '+') >= 0 || bytes.IndexByte(name, '#') >= 0
}

func (r *reader) packetID() uint16 {
	id := r.uint16()
	if id == 0 {
		r.fail(ProtocolError, "the packet identifier is zero")
	}
	return id
}

// finish returns the first error, counting bytes left over as one.
func (r *reader) finish() error {
	if len(r.rest) > 0 {
		r.fail(MalformedPacket, "a packet goes on after its last field")
	}
	return r.err
}
