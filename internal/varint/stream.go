package varint

import (
	"errors"
	"io"
)

// ErrTooLong means that a varint has more bytes than its protocol allows.
var ErrTooLong = errors.New("a varint is too long")

// Read takes an unsigned varint of at most maxBytes, which is at most 9, from a stream.
// binary.ReadUvarint would take ten, and so accept padding that MQTT and Kafka forbid.
func Read(stream io.ByteReader, maxBytes int) (n uint64, err error) {
	for i := range maxBytes {
		b, err := stream.ReadByte()
		if err != nil {
			return 0, err
		}
		n |= uint64(b&0x7f) << (7 * i)
		if b < 0x80 {
			return n, nil
		}
	}
	return 0, ErrTooLong
}
