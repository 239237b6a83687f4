// Package mqtttest is an MQTT client for tests that sends exactly the packets
// it is told to, and shows what comes back as text.
package mqtttest

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"ferry/bridge/mqtt/packet"
)

// patience is long because a loaded machine is slow, not broken.
const patience = time.Minute

// Client is one connection. Any surprise fails its test.
type Client struct {
	net.Conn
	Version packet.Version
	t       testing.TB
	reader  *bufio.Reader
}

// Dial connects over TCP and sends nothing.
func Dial(t testing.TB, addr string, v packet.Version) *Client {
	t.Helper()
	socket, err := net.Dial("tcp", addr)
	if err != nil {
		t.Fatal(err)
	}
	return On(t, socket, v)
}

// On speaks MQTT on a connection, and closes it when the test ends.
func On(t testing.TB, socket net.Conn, v packet.Version) *Client {
	t.Cleanup(func() { _ = socket.Close() })
	return &Client{Conn: socket, Version: v, t: t, reader: bufio.NewReader(socket)}
}

// Send writes packets with one write.
func (c *Client) Send(packets ...[]byte) {
	c.t.Helper()
	var all []byte
	for _, p := range packets {
		all = append(all, p...)
	}
	_ = c.SetWriteDeadline(time.Now().Add(patience))
	if _, err := c.Write(all); err != nil {
		c.t.Fatalf("sending: %v", err)
	}
}

// Connect sends a CONNECT.
func (c *Client) Connect(hello Hello) {
	c.t.Helper()
	c.Send(hello.Encode(c.Version))
}

// Publish sends messages with one write.
func (c *Client) Publish(messages ...Message) {
	c.t.Helper()
	var all []byte
	for _, m := range messages {
		all = m.Append(all, c.Version)
	}
	c.Send(all)
}

// Subscribe sends a SUBSCRIBE with the identifier 1.
func (c *Client) Subscribe(filter string, options packet.Options, ps ...packet.Property) {
	c.t.Helper()
	c.Send(frame(0x82, []byte{0, 1}, properties(c.Version, ps), text(filter), []byte{byte(options)}))
}

// Unsubscribe sends an UNSUBSCRIBE with the identifier 1.
func (c *Client) Unsubscribe(filter string) {
	c.t.Helper()
	c.Send(frame(0xA2, []byte{0, 1}, properties(c.Version, nil), text(filter)))
}

// Ack sends a PUBACK, PUBREC, PUBREL or PUBCOMP.
func (c *Client) Ack(t packet.Type, id uint16) {
	c.t.Helper()
	c.Send(packet.AppendAck(nil, c.Version, t, id, packet.Success))
}

// Ping returns once the server has read all that was sent before. Nothing else may come meanwhile.
func (c *Client) Ping() {
	c.t.Helper()
	c.Send([]byte{0xC0, 0})
	c.Expect("PINGRESP")
}

// Disconnect sends a DISCONNECT and waits for the server to close the connection.
func (c *Client) Disconnect() {
	c.t.Helper()
	c.Send([]byte{0xE0, 0})
	c.Expect(Closed)
}

// Next reads a packet. At the end of the connection it returns one that shows as Closed.
func (c *Client) Next() Packet {
	c.t.Helper()
	_ = c.SetReadDeadline(time.Now().Add(patience))
	first, err := c.reader.ReadByte()
	if errors.Is(err, os.ErrDeadlineExceeded) {
		c.t.Fatal("no packet came")
	} else if err != nil {
		return Packet{}
	}
	length, err := binary.ReadUvarint(c.reader)
	if err != nil || length > packet.MaxLength {
		c.t.Fatalf("reading a packet's length: %d, %v", length, err)
	}
	body := make([]byte, length)
	if _, err := io.ReadFull(c.reader, body); err != nil {
		c.t.Fatalf("reading a packet: %v", err)
	}
	return parse(c.Version, first, body)
}

// Expect reads a packet for each text, and returns the last.
func (c *Client) Expect(texts ...string) (last Packet) {
	c.t.Helper()
	for _, want := range texts {
		if last = c.Next(); last.String() != want {
			c.t.Fatalf("got %.200q, want %.200q", last, want)
		}
	}
	return last
}

// ExpectDropped checks that the server closes the connection, giving a 5.0 client the reason.
func (c *Client) ExpectDropped(reason packet.Reason) {
	c.t.Helper()
	if c.Version == packet.V5 {
		c.Expect(Packet{Type: packet.TypeDisconnect, Reasons: []byte{byte(reason)}}.String())
	}
	c.Expect(Closed)
}
