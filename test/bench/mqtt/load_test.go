//go:build bench

// Package mqtt_test measures the built-in MQTT listener beside Mosquitto.
package mqtt_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"ferry/bridge/mqtt/mqtttest"
	"ferry/bridge/mqtt/packet"
	"ferry/internal/readings"
	"ferry/test/peers"
)

const pubackSize = 4

// publisher keeps a window of QoS 1 messages in flight. They are encoded
// beforehand, so that it costs one read and one write for each burst of acknowledgements.
type publisher struct {
	socket net.Conn
	wire   []byte
	starts []int // of each message in wire, and its end
	// sent and acked count messages over all runs.
	sent, acked int
	acks        []byte
}

func newPublisher(b *testing.B, socket net.Conn, hello mqtttest.Hello, messages []readings.Reading) *publisher {
	c := mqtttest.On(b, socket, packet.V311)
	c.Connect(hello)
	c.Expect("CONNACK")
	p := &publisher{socket: c.Conn, starts: []int{0}, acks: make([]byte, pubackSize*len(messages))}
	for i, r := range messages {
		p.wire = mqtttest.Message{Topic: r.Topic, Payload: string(r.Payload), QoS: 1, ID: uint16(i + 1)}.Append(p.wire, packet.V311)
		p.starts = append(p.starts, len(p.wire))
	}
	return p
}

// run publishes while more says so, and then waits for the last acknowledgements.
func (p *publisher) run(window int, more func() bool) error {
	cycle := len(p.starts) - 1
	_ = p.socket.SetDeadline(time.Now().Add(peers.Patience))
	for {
		for p.sent-p.acked < window && more() {
			first := p.sent % cycle
			last := min(first+window-(p.sent-p.acked), cycle)
			if _, err := p.socket.Write(p.wire[p.starts[first]:p.starts[last]]); err != nil {
				return err
			}
			p.sent += last - first
		}
		if p.sent == p.acked {
			return nil
		}
		if err := p.readAcks(cycle); err != nil {
			return err
		}
	}
}

func (p *publisher) readAcks(cycle int) error {
	n, err := p.socket.Read(p.acks)
	if part := n % pubackSize; err == nil && part > 0 {
		_, err = io.ReadFull(p.socket, p.acks[n:n+pubackSize-part])
	}
	for i := 0; i < n && err == nil; i += pubackSize {
		id := p.acked%cycle + 1
		if ack := [pubackSize]byte(p.acks[i:]); ack != [pubackSize]byte{0x40, 2, byte(id >> 8), byte(id)} {
			return fmt.Errorf("got %x in place of PUBACK %d", ack, id)
		}
		p.acked++
	}
	return err
}

// runAll runs the publishers at once, and returns how many messages were acknowledged.
func runAll(b *testing.B, publishers []*publisher, run func(*publisher) error) (acked int) {
	var group sync.WaitGroup
	errs := make([]error, len(publishers))
	for i, p := range publishers {
		acked -= p.acked
		group.Go(func() { errs[i] = run(p) })
	}
	group.Wait()
	if err := errors.Join(errs...); err != nil {
		b.Fatal(err)
	}
	for _, p := range publishers {
		acked += p.acked
	}
	return acked
}

// cpuTime is the user and system time of a process, which Linux counts in hundredths of a second.
func cpuTime(b *testing.B, pid int) time.Duration {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if err != nil {
		b.Fatal(err)
	}
	fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')'):]))
	user, _ := strconv.Atoi(fields[12])
	system, _ := strconv.Atoi(fields[13])
	return time.Duration(user+system) * 10 * time.Millisecond
}

func peakMiB(b *testing.B, pid int) float64 {
	peak, err := peers.PeakRSS(pid)
	if err != nil {
		b.Fatal(err)
	}
	return float64(peak) / (1 << 20)
}
