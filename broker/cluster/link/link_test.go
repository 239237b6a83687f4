package link

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"
)

const testFrame = 64 << 10

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func testKey(secret string) func() *Key {
	return sync.OnceValue(func() *Key {
		key, err := NewKey(secret)
		if err != nil {
			panic(err)
		}
		return key
	})
}

var rightKey, wrongKey = testKey("right"), testKey("wrong")

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func echo(_ context.Context, s *Stream) {
	for {
		frame, err := s.Recv(nil)
		if err != nil || s.Send(fmt.Append(nil, s.Peer()), frame) != nil {
			return
		}
	}
}

// pair returns node 1, with changes to its options, and node 2, which serves.
func pair(t *testing.T, change func(*Options)) (client, server *Link) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	server = New(Options{Self: 2, Addresses: map[int32]string{1: "", 2: ""}, Key: rightKey(), MaxFrame: testFrame})
	server.Handle("echo", echo)
	server.Serve(listener)
	address := listener.Addr().String()
	opts := Options{Self: 1, Addresses: map[int32]string{2: address, 3: address}, Key: rightKey(), MaxFrame: testFrame}
	if change != nil {
		change(&opts)
	}
	client = New(opts)
	t.Cleanup(server.Close)
	t.Cleanup(client.Close)
	return client, server
}

// tapped keeps what is written to a connection.
type tapped struct {
	net.Conn
	written *bytes.Buffer
}

func (c tapped) Write(p []byte) (int, error) {
	c.written.Write(p)
	return c.Conn.Write(p)
}

func TestFramesArriveWholeAndEncrypted(t *testing.T) {
	var wire bytes.Buffer
	client, _ := pair(t, func(o *Options) {
		o.Dial = func(_ context.Context, _ int32, address string) (net.Conn, error) {
			conn, err := net.Dial("tcp", address)
			return tapped{conn, &wire}, err
		}
	})
	s, err := client.Open(t.Context(), 2, "echo")
	check(t, err)
	text := bytes.Repeat([]byte("reading "), testFrame/8)
	for _, sizes := range [][2]int{{0, 0}, {5, 0}, {gatherBytes - lengthBytes, 1}, {gatherBytes, gatherBytes}, {1, testFrame - 2}} {
		check(t, s.Send(text[:sizes[0]], text[sizes[0]:sizes[0]+sizes[1]]))
		if got, err := s.Recv(make([]byte, 16)); err != nil || string(got) != "1"+string(text[:sizes[0]+sizes[1]]) {
			t.Fatalf("parts of %v bytes come back as %d: %v", sizes, len(got), err)
		}
	}
	if err := s.Send(text, []byte{0}); !errors.Is(err, ErrTooLarge) {
		t.Fatal(err)
	}
	if bytes.Contains(wire.Bytes(), []byte("reading")) || wire.Len() < testFrame {
		t.Fatal("the text was sent in the clear, or not on this connection")
	}
}

func TestRefusalsNameTheCause(t *testing.T) {
	for want, c := range map[string]struct {
		change  func(*Options)
		node    int32
		service string
	}{
		"different cluster.secret":  {func(o *Options) { o.Key = wrongKey() }, 2, "echo"},
		"no other node 7":           {func(o *Options) { o.Self = 7 }, 2, "echo"},
		"no other node 2":           {func(o *Options) { o.Self = 2 }, 2, "echo"},
		"of node 3 leads to node 2": {nil, 3, "echo"},
		"4 is not in cluster.nodes": {nil, 4, "echo"},
		`does not serve "other"`:    {nil, 2, "other"},
	} {
		client, _ := pair(t, c.change)
		if _, err := client.Open(t.Context(), c.node, c.service); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestIdleConnectionsDoNotLockNodesOut(t *testing.T) {
	client, _ := pair(t, nil)
	var idle []net.Conn
	for range maxStrangers + 1 {
		conn, err := net.Dial("tcp", client.opts.Addresses[2])
		check(t, err)
		defer conn.Close()
		idle = append(idle, conn)
	}
	_, err := client.Open(t.Context(), 2, "echo")
	check(t, err)
	if _, err := idle[0].Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		t.Fatalf("the oldest idle connection: %v", err)
	}
}

func TestCallsRunSideBySide(t *testing.T) {
	client, server := pair(t, nil)
	const calls = 50
	var arrived, calling sync.WaitGroup
	arrived.Add(calls)
	server.HandleCalls("call", func(_ context.Context, from int32, request []byte) []byte {
		arrived.Done()
		arrived.Wait()
		return fmt.Appendf(nil, "%d from %d", request[0], from)
	})
	for n := range byte(calls) {
		calling.Go(func() {
			reply, err := client.Call(t.Context(), 2, "call", []byte{n})
			if string(reply) != fmt.Sprintf("%d from 1", n) || err != nil {
				t.Errorf("call %d: %q, %v", n, reply, err)
			}
		})
	}
	calling.Wait()
}

func TestDropEndsACallAtBothEndsAndTheNextConnectsAgain(t *testing.T) {
	client, server := pair(t, nil)
	var calls atomic.Int32
	ended := make(chan struct{})
	server.HandleCalls("call", func(ctx context.Context, _ int32, _ []byte) []byte {
		if calls.Add(1) == 1 {
			client.Drop(2)
			<-ctx.Done()
			close(ended)
		}
		return nil
	})
	if _, err := client.Call(t.Context(), 2, "call", nil); err == nil {
		t.Fatal("the call outlived its connection")
	}
	<-ended
	_, err := client.Call(t.Context(), 2, "call", nil)
	check(t, err)
}

// swallowing is a connection that stays open, and from some time on loses what is written to it.
type swallowing struct {
	net.Conn
	on *atomic.Bool
}

func (c swallowing) Write(p []byte) (int, error) {
	if c.on.Load() {
		return len(p), nil
	}
	return c.Conn.Write(p)
}

func TestCallsGiveUpASilentConnectionButNotASlowHandler(t *testing.T) {
	var swallow atomic.Bool
	client, server := pair(t, func(o *Options) {
		o.Dial = func(_ context.Context, _ int32, address string) (net.Conn, error) {
			conn, err := net.Dial("tcp", address)
			return swallowing{conn, &swallow}, err
		}
	})
	server.HandleCalls("call", func(_ context.Context, _ int32, request []byte) []byte {
		if string(request) == "slow" {
			time.Sleep(timeout + timeout/6)
		}
		return nil
	})
	_, err := client.Call(t.Context(), 2, "call", []byte("slow"))
	check(t, err)

	// A call that was given up counts as well, or calls shorter than the timeout would never find out.
	swallow.Store(true)
	shared, err := client.callerOf(callee{2, "call"})
	check(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), timeout/6)
	defer cancel()
	if _, err = client.Call(ctx, 2, "call", nil); err == nil {
		t.Fatal("a swallowed call was answered")
	}
	<-shared.ended
	swallow.Store(false)
	_, err = client.Call(t.Context(), 2, "call", nil)
	check(t, err)
}

func FuzzFrames(f *testing.F) {
	framed := func(body []byte) []byte { return append([]byte{0, 0, 0, byte(len(body))}, body...) }
	f.Add(framed(greeting{1, 2, "echo"}.encode()))
	f.Add(framed([]byte("\x00\x00\x00\x00\x00\x00\x00\x07\x01text")))
	f.Add([]byte{0xff, 0xff, 0xff, 0xff})
	f.Fuzz(func(t *testing.T, data []byte) {
		frame, err := readFrame(bytes.NewReader(data), nil, maxGreeting)
		if err != nil {
			return
		}
		if len(frame) > maxGreeting || !bytes.HasPrefix(data[lengthBytes:], frame) {
			t.Fatalf("%x is read as %x", data, frame)
		}
		if g, err := parseGreeting(frame); err == nil && !bytes.Equal(g.encode(), frame) {
			t.Fatalf("%x is read as %+v", frame, g)
		}
		if call, err := parseCallFrame(frame); err == nil && !bytes.Equal(call.body, frame[callHeaderBytes:]) {
			t.Fatalf("%x is read as %+v", frame, call)
		}
	})
}

func TestAStrangerMaySendOnlyAShortHandshake(t *testing.T) {
	client, _ := pair(t, nil)
	conn, err := net.Dial("tcp", client.opts.Addresses[2])
	check(t, err)
	defer conn.Close()
	long := rightKey().tls.Clone()
	long.NextProtos = append(slices.Repeat([]string{strings.Repeat("x", 255)}, maxHandshake/255), applicationProtocol)
	if tls.Client(conn, long).HandshakeContext(t.Context()) == nil {
		t.Error("the node read all of it")
	}
}
