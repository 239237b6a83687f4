package faultproxy

import (
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"time"
)

// pair returns a proxy and the two ends of one connection through it.
func pair(t *testing.T) (p *Proxy, client, server net.Conn) {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	if p, err = Listen(l.Addr().String()); err != nil {
		t.Fatal(err)
	}
	if client, err = net.Dial("tcp", p.Addr()); err != nil {
		t.Fatal(err)
	}
	if server, err = l.Accept(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = errors.Join(client.Close(), server.Close(), p.Close()) })
	return p, client, server
}

func send(t *testing.T, c net.Conn, text string) {
	t.Helper()
	if _, err := io.WriteString(c, text); err != nil {
		t.Fatal(err)
	}
}

func expect(t *testing.T, c net.Conn, want string) {
	t.Helper()
	_ = c.SetReadDeadline(time.Now().Add(30 * time.Second))
	got := make([]byte, len(want))
	if _, err := io.ReadFull(c, got); err != nil || string(got) != want {
		t.Fatalf("read %q, %v; want %q", got, err, want)
	}
}

func expectSilence(t *testing.T, c net.Conn) {
	t.Helper()
	_ = c.SetReadDeadline(time.Now().Add(100 * time.Millisecond))
	if n, err := c.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("read %d bytes, %v; want silence", n, err)
	}
}

func TestForwardsAndCounts(t *testing.T) {
	p, client, server := pair(t)
	send(t, client, "ping")
	expect(t, server, "ping")
	send(t, server, "pong!")
	expect(t, client, "pong!")
	if got, want := p.Stats(), (Stats{Up: 4, Down: 5, Connections: 1, Open: 1}); got != want {
		t.Fatalf("got %+v, want %+v", got, want)
	}
}

func TestStallDeliversLate(t *testing.T) {
	p, client, server := pair(t)
	p.SetMode(Stall)
	send(t, client, "late")
	expectSilence(t, server)
	p.SetMode(Pass)
	expect(t, server, "late")
}

func TestSwallowedRepliesStayLost(t *testing.T) {
	p, client, server := pair(t)
	p.SetMode(SwallowReplies)
	send(t, client, "ping")
	expect(t, server, "ping")
	send(t, server, "pong")
	expectSilence(t, client)
	send(t, client, "again")
	expect(t, server, "again")
}

func TestDownResets(t *testing.T) {
	p, client, _ := pair(t)
	p.SetMode(Down)
	_ = client.SetReadDeadline(time.Now().Add(30 * time.Second))
	if _, err := client.Read(make([]byte, 1)); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("got %v, want a reset", err)
	}
}

func TestShapeIsNeverFasterThanAsked(t *testing.T) {
	p, client, server := pair(t)
	p.Shape(10_000, 200*time.Millisecond)
	text := string(make([]byte, 2000))
	start := time.Now()
	send(t, client, text)
	expect(t, server, text)
	if took := time.Since(start); took < 300*time.Millisecond {
		t.Fatalf("200 ms of bytes and 100 ms of latency took %v", took)
	}
}
