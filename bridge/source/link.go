package source

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"github.com/eclipse/paho.mqtt.golang/packets"

	"ferry/internal/clock"
	"ferry/internal/varint"
)

const (
	readBufferSize = 32 << 10
	// maxControlPacket is ample for the answer to any subscription.
	maxControlPacket = 64 << 10
	// goodbyeWait is how long the broker gets to close after DISCONNECT. A busy
	// Mosquitto takes seconds to reach it behind a window of acknowledgements.
	goodbyeWait = 5 * time.Second
)

var (
	errClosedByBroker = errors.New("the broker closed the connection")
	errSilent         = errors.New("the broker has stopped answering")
	errNotMQTT        = errors.New("the broker sent something that is not MQTT 3.1.1")
	// errLinkDown is all that paho is told. It would ignore net.ErrClosed, and never report the loss.
	errLinkDown = errors.New("the connection is down")

	pingRequest = []byte{packets.Pingreq << 4, 0}
)

// link is the connection as paho sees it. It does five things that paho does not:
// it bounds what is read ahead, it skips an oversized payload without holding it, it makes a topic legal,
// it keeps the connection alive while nothing is being read, and it sends a
// window's acknowledgements in one write.
type link struct {
	net.Conn
	window     *window
	maxPayload int
	timeout    time.Duration
	// qos0 counts the messages that have begun to arrive, and that the broker will not send again.
	qos0 atomic.Int64

	// down ends with the link; its cause says why.
	down    context.Context
	setDown context.CancelCauseFunc

	in     *bufio.Reader
	start  []byte // the current message's topic and identifier, as they came
	head   []byte // the current packet up to its body, or to a message's payload
	unsent []byte // the part of head that paho has yet to read
	body   int    // bytes of the current packet still to pass through

	writeMu  sync.Mutex
	out      []byte
	awaiting int // acknowledgements to collect before out is sent
}

func newLink(conn net.Conn, memory *allowance, maxPayload int, keepAlive time.Duration) *link {
	l := &link{Conn: conn, window: newWindow(memory), maxPayload: maxPayload, timeout: keepAlive * 3 / 2}
	l.down, l.setDown = context.WithCancelCause(context.Background())
	l.in = bufio.NewReaderSize(timeoutReader{conn, l.timeout}, readBufferSize)
	return l
}

// timeoutReader sets a deadline for each read, so that time in which Ferry does not read
// is not taken for the broker's silence.
type timeoutReader struct {
	conn    net.Conn
	timeout time.Duration
}

func (r timeoutReader) Read(p []byte) (int, error) {
	if err := r.conn.SetReadDeadline(time.Now().Add(r.timeout)); err != nil {
		return 0, err
	}
	return r.conn.Read(p)
}

// fail ends the link. The first cause is the one that is kept.
func (l *link) fail(cause error) error {
	switch {
	case errors.Is(cause, io.EOF), errors.Is(cause, io.ErrUnexpectedEOF):
		cause = errClosedByBroker
	case errors.Is(cause, os.ErrDeadlineExceeded), errors.Is(cause, context.DeadlineExceeded):
		cause = errSilent
	}
	l.setDown(cause)
	l.window.close()
	_ = l.Conn.Close()
	return errLinkDown
}

func (l *link) Close() error {
	_ = l.fail(errLinkDown)
	return nil
}

func (l *link) Read(p []byte) (n int, err error) {
	for len(l.unsent) == 0 && l.body == 0 {
		if err := l.nextPacket(); err != nil {
			return 0, l.fail(err)
		}
	}
	if len(l.unsent) > 0 {
		n = copy(p, l.unsent)
		l.unsent = l.unsent[n:]
		return n, nil
	}
	n, err = l.in.Read(p[:min(len(p), l.body)])
	l.body -= n
	if err != nil {
		return n, l.fail(err)
	}
	return n, nil
}

func (l *link) nextPacket() error {
	first, length, err := readFixedHeader(l.in)
	if err != nil {
		return err
	}
	if first>>4 == packets.Publish {
		return l.nextPublish(first, length)
	}
	if length > maxControlPacket {
		return fmt.Errorf("%w: a control packet of %d bytes", errNotMQTT, length)
	}
	l.pass(first, nil, length)
	return nil
}

// readFixedHeader returns a packet's first byte and its remaining length.
func readFixedHeader(in io.ByteReader) (first byte, length int, err error) {
	first, err = in.ReadByte()
	if err != nil {
		return 0, 0, err
	}
	n, err := varint.Read(in, 4)
	if errors.Is(err, varint.ErrTooLong) {
		err = errNotMQTT
	}
	return first, int(n), err
}

// pass gives paho a packet made of start and the next body bytes of the stream.
func (l *link) pass(first byte, start []byte, body int) {
	l.head = append(binary.AppendUvarint(append(l.head[:0], first), uint64(len(start)+body)), start...)
	l.unsent, l.body = l.head, body
}

// nextPublish passes a message on, an oversized one without its payload. Once the
// window has closed it drops them unacknowledged, for the broker to send again.
func (l *link) nextPublish(first byte, length int) error {
	prefix, err := l.in.Peek(2)
	if err != nil {
		return err
	}
	header := 2 + int(binary.BigEndian.Uint16(prefix))
	if qos := first >> 1 & 3; qos > 0 {
		header += 2
	} else {
		l.qos0.Add(1)
	}
	if header > length {
		return fmt.Errorf("%w: a topic longer than its packet", errNotMQTT)
	}
	payload, skipped := length-header, 0
	if payload > l.maxPayload {
		payload, skipped = 0, payload
	}
	l.start = slices.Grow(l.start[:0], header)[:header]
	if _, err := io.ReadFull(l.in, l.start); err != nil {
		return err
	}
	if _, err := l.in.Discard(skipped); err != nil {
		return err
	}
	start := withLegalTopic(l.start)
	if l.window.admit(len(start)+payload, skipped) {
		l.pass(first, start, payload)
		return nil
	}
	_, err = l.in.Discard(payload)
	return err
}

// withLegalTopic takes a message's topic and identifier. It reads a byte that is not UTF-8 as Latin-1 and replaces a NUL,
// since paho would end the connection for either, and the broker would then send that message again for ever.
func withLegalTopic(start []byte) []byte {
	end := 2 + int(binary.BigEndian.Uint16(start))
	topic := start[2:end]
	if utf8.Valid(topic) && bytes.IndexByte(topic, 0) < 0 {
		return start
	}
	var legal []byte
	for len(topic) > 0 && len(legal) <= math.MaxUint16-utf8.UTFMax {
		r, size := utf8.DecodeRune(topic)
		if r == 0 {
			r = utf8.RuneError
		} else if size == 1 {
			r = rune(topic[0])
		}
		legal, topic = utf8.AppendRune(legal, r), topic[size:]
	}
	return slices.Concat(binary.BigEndian.AppendUint16(nil, uint16(len(legal))), legal, start[end:])
}

// collect holds back what is written until n more acknowledgements have come.
func (l *link) collect(n int) {
	l.writeMu.Lock()
	defer l.writeMu.Unlock()
	l.awaiting += n
}

// Write takes one whole packet, which is how paho writes.
func (l *link) Write(packet []byte) (int, error) {
	kind := packet[0] >> 4
	if err := l.send(packet, kind == packets.Puback || kind == packets.Pubrec); err != nil {
		return 0, l.fail(err)
	}
	if kind == packets.Disconnect {
		// Closing with input unread resets the connection, which can cost the last acknowledgements.
		clock.Sleep(l.down, goodbyeWait)
	}
	return len(packet), nil
}

func (l *link) send(packet []byte, isAck bool) error {
	l.writeMu.Lock()
	defer l.writeMu.Unlock()
	l.out = append(l.out, packet...)
	if isAck {
		l.awaiting--
		if l.awaiting > 0 && len(l.out) < readBufferSize {
			return nil
		}
	}
	out := l.out
	l.out = l.out[:0]
	if err := l.SetWriteDeadline(time.Now().Add(l.timeout)); err != nil {
		return err
	}
	_, err := l.Conn.Write(out)
	return err
}

// ping goes on until the link is down. paho's own pings stop at the first one
// whose answer is stuck behind messages that there is no room for.
func (l *link) ping(interval time.Duration) {
	for clock.Sleep(l.down, interval) {
		_, _ = l.Write(pingRequest) // an error takes the link down
	}
}
