package source

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"time"

	"github.com/eclipse/paho.mqtt.golang/packets"

	"ferry/bridge/mqtt/packet"
	"ferry/bridge/outlet"
	"ferry/internal/varint"
)

// publishWindow is how many commands may await their PUBACK.
const publishWindow = 64

var (
	errNoTimeLeft = errors.New("too little of its time is left")
	errNotTaken   = errors.New("the broker has said that it does not take such a message")
	errNotMQTT5   = errors.New("the broker does not speak MQTT 5")
)

// publisherConn is a connection that only publishes.
type publisherConn struct {
	net.Conn
	in        *bufio.Reader
	version   packet.Version
	keepAlive time.Duration
	pings     uint64 // how many its writer has sent

	// What the broker takes.
	window, maxPacket int
	maxQoS            byte
	retains           bool
}

func (s *source) connectPublisher(ctx context.Context) (*publisherConn, error) {
	c, err := s.connectPublisherAs(ctx, packet.V5)
	if !errors.Is(err, errNotMQTT5) {
		return c, err
	}
	c, err = s.connectPublisherAs(ctx, packet.V311)
	if err == nil {
		s.warnings.Warn("the source's broker lacks MQTT 5 and cannot let a queued command expire, so commands go to it at QoS 0")
	}
	return c, err
}

func (s *source) connectPublisherAs(ctx context.Context, version packet.Version) (*publisherConn, error) {
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	conn, err := s.dial(ctx)
	if err != nil {
		return nil, err
	}
	if t, ok := conn.(*transport); ok { // so that the kernel drops what it has not sent, even if the process is killed
		if tcp, ok := t.socket.(interface{ SetLinger(int) error }); ok {
			_ = tcp.SetLinger(0)
		}
	}
	c := &publisherConn{
		Conn: conn, version: version, keepAlive: s.config.KeepAlive, window: publishWindow, maxPacket: packet.MaxLength, maxQoS: 1, retains: true,
	}
	c.in = bufio.NewReaderSize(timeoutReader{conn, c.keepAlive * 3 / 2}, 512)
	defer context.AfterFunc(ctx, c.abort)()
	err = c.write(s.connectPacket(version), nil)
	if err == nil {
		err = c.readConnack()
	}
	if err != nil {
		c.abort()
		return nil, err
	}
	return c, nil
}

func (s *source) connectPacket(version packet.Version) []byte {
	const cleanStart, hasPassword, hasUser = 0x02, 0x40, 0x80
	id := s.config.ClientID + "-down"
	if s.config.ClientID == defaultClientID(s.broker.InstanceID(), s.config.Name) {
		id = defaultClientID(s.broker.InstanceID(), s.config.Name+"/down")
	}
	flags, fields := byte(cleanStart), []string{id}
	if s.config.Username != "" {
		flags, fields = flags|hasUser, append(fields, s.config.Username)
	}
	if s.config.Password != "" {
		flags, fields = flags|hasPassword, append(fields, s.config.Password)
	}
	body := binary.BigEndian.AppendUint16(append([]byte("\x00\x04MQTT"), byte(version), flags), uint16(s.config.KeepAlive.Seconds()))
	if version == packet.V5 {
		body = append(body, 0) // no properties
	}
	for _, field := range fields {
		body = append(binary.BigEndian.AppendUint16(body, uint16(len(field))), field...)
	}
	return append(binary.AppendUvarint([]byte{packets.Connect << 4}, uint64(len(body))), body...)
}

func (c *publisherConn) readConnack() error {
	kind, body, err := c.readPacket()
	switch {
	case c.version == packet.V5 && (errors.Is(err, errClosedByBroker) || err == nil && (len(body) == 2 || len(body) > 2 && body[1] == byte(packet.UnsupportedVersion))):
		return errNotMQTT5
	case err != nil:
		return err
	case kind != packet.TypeConnack || len(body) < 2:
		return errNotMQTT
	case body[1] != 0:
		return fmt.Errorf("the broker refused Ferry with the code %#02x; check username and password", body[1])
	}
	for p := range packet.Properties(varint.NewReader(body[2:]).Bytes()).All() {
		switch p.ID {
		case packet.ReceiveMaximum:
			c.window = max(min(c.window, int(p.Number)), 1)
		case packet.MaximumPacketSize:
			c.maxPacket = int(min(p.Number, packet.MaxLength))
		case packet.MaximumQoS:
			c.maxQoS = byte(min(p.Number, 1))
		case packet.RetainAvailable:
			c.retains = p.Number != 0
		case packet.ServerKeepAlive:
			if p.Number > 0 {
				c.keepAlive = min(c.keepAlive, time.Duration(p.Number)*time.Second)
			}
		}
	}
	return nil
}

func (c *publisherConn) readPacket() (packet.Type, []byte, error) {
	first, length, err := readFixedHeader(c.in)
	if length > maxControlPacket {
		return 0, nil, errNotMQTT
	}
	body := make([]byte, length)
	if err == nil {
		_, err = io.ReadFull(c.in, body)
	}
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		err = errClosedByBroker
	} else if errors.Is(err, os.ErrDeadlineExceeded) {
		err = errSilent
	}
	return packet.Type(first >> 4), body, err
}

func (c *publisherConn) readAcks(acknowledged func(packet.Ack), pingAnswered func(number uint64)) error {
	for answers := uint64(0); ; {
		kind, body, err := c.readPacket()
		if err != nil {
			return err
		}
		if kind == packet.TypePingresp {
			answers++
			pingAnswered(answers)
		}
		if kind == packet.TypePuback {
			var ack packet.Ack
			if err := ack.Decode(c.version, body); err != nil {
				return err
			}
			acknowledged(ack)
		}
	}
}

// publication returns the PUBLISH for a message that has so much time left, without its identifier.
func (c *publisherConn) publication(m *outlet.Message, left time.Duration) (packet.Publish, error) {
	p := packet.Publish{Topic: []byte(m.Topic), Payload: m.Payload, Properties: m.Properties, QoS: c.maxQoS, Retain: m.Retain}
	switch {
	case m.Retain:
	case c.version != packet.V5 && left > 0:
		p.QoS = 0 // so that the broker queues it for nobody
	case left < 2*time.Second:
		return p, errNoTimeLeft
	default: // Mosquitto counts in whole seconds, and keeps a message through the last of them.
		p.Properties = slices.Clip(m.Properties).WithNumber(packet.MessageExpiry, uint32(left/time.Second-1))
	}
	if p.Size(c.version) > c.maxPacket || p.Retain && !c.retains {
		return p, errNotTaken
	}
	return p, nil
}

func (c *publisherConn) write(head, payload []byte) error {
	if err := c.SetWriteDeadline(time.Now().Add(c.keepAlive * 3 / 2)); err != nil {
		return err
	}
	_, err := c.Write(append(slices.Clip(head), payload...))
	return err
}

// abort ends the connection, and has the kernel drop what it has not sent.
func (c *publisherConn) abort() { _ = c.Close() }
