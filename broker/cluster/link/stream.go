package link

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"
)

const (
	lengthBytes = 4
	// gatherBytes is how much of a frame is copied together, so that a small one is one packet.
	gatherBytes = 4 << 10
)

// ErrTooLarge means that a frame is beyond the limit of the node that sends or receives it.
var ErrTooLarge = errors.New("frame too large")

// Stream carries frames in order, both ways, on a connection of its own.
type Stream struct {
	conn     *tls.Conn
	peer     int32
	maxFrame int
	ctx      context.Context
	cancel   context.CancelFunc // closes the connection

	sending sync.Mutex
	gather  []byte
}

// Peer returns the id of the node at the other end.
func (s *Stream) Peer() int32 { return s.peer }

// Send writes the parts as one frame. It is safe for concurrent use.
func (s *Stream) Send(parts ...[]byte) error {
	size := 0
	for _, part := range parts {
		size += len(part)
	}
	if err := s.checkSize(size); err != nil {
		return err
	}
	s.sending.Lock()
	defer s.sending.Unlock()
	s.gather = binary.BigEndian.AppendUint32(s.gather[:0], uint32(size))
	for _, part := range parts {
		fits := min(len(part), gatherBytes-len(s.gather))
		s.gather = append(s.gather, part[:fits]...)
		if fits < len(part) {
			if err := s.write(s.gather, part[fits:]); err != nil {
				return err
			}
			s.gather = s.gather[:0]
		}
	}
	return s.write(s.gather)
}

func (s *Stream) checkSize(size int) error {
	if size > s.maxFrame {
		return fmt.Errorf("%w: %d bytes, and the limit is %d", ErrTooLarge, size, s.maxFrame)
	}
	return nil
}

func (s *Stream) write(pieces ...[]byte) error {
	for _, piece := range pieces {
		if _, err := s.conn.Write(piece); err != nil {
			s.Close() // half a frame may have gone
			return err
		}
	}
	return nil
}

// Recv returns the next frame, in buf if that has the capacity. It is for one
// caller at a time. After an error the stream is of no more use.
func (s *Stream) Recv(buf []byte) ([]byte, error) { return readFrame(s.conn, buf, s.maxFrame) }

func readFrame(r io.Reader, buf []byte, limit int) ([]byte, error) {
	var length [lengthBytes]byte
	if _, err := io.ReadFull(r, length[:]); err != nil {
		return nil, err
	}
	size := int64(binary.BigEndian.Uint32(length[:]))
	if size > int64(limit) {
		return nil, fmt.Errorf("%w: %d bytes, and the limit is %d: give every node the same max_message_bytes", ErrTooLarge, size, limit)
	}
	if int64(cap(buf)) < size {
		buf = make([]byte, size)
	}
	if _, err := io.ReadFull(r, buf[:size]); err != nil {
		return nil, err
	}
	return buf[:size], nil
}

// SetDeadline bounds Send and Recv. The zero time lifts the bound.
func (s *Stream) SetDeadline(t time.Time) {
	_ = s.conn.SetDeadline(t) // fails only on a closed connection, as the next call will
}

// Close ends the stream, and interrupts Send and Recv.
func (s *Stream) Close() {
	s.cancel()
	_ = s.conn.NetConn().Close() // TLS's own Close would wait for a peer that does not read
}
