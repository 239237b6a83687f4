//go:build interop

package overload

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"ferry/broker/auth"
	"ferry/test/gateway"
	"ferry/test/peers"
	"ferry/test/testcerts"
)

const user, password = "plant", "correct-horse-battery"

// Clients come from addresses of the loopback network. The good ones share theirs with some of the strangers.
var (
	goodHost = net.IPv4(127, 0, 0, 1)
	badHost  = net.IPv4(127, 0, 0, 2)
)

func anyHost(i int) net.IP { return net.IPv4(127, 0, 0, byte(1+i%4)) }

// door is one listener of the gateway.
type door struct {
	protocol, scheme string
	// limit is how many connections the default configuration takes, if all come through this door.
	limit int

	addr string
	tls  *tls.Config
}

func (d *door) String() string { return d.protocol + "-" + d.scheme }

// site is a gateway with the default limits.
type site struct {
	*gateway.Gateway
	doors []*door
	users bool
	group *cgroup // nil without a cap
}

func startSite(t *testing.T, users bool, config string, doors []*door) *site {
	authority := testcerts.New(t)
	listen := map[string][]string{}
	for _, d := range doors {
		d.addr = peers.FreeAddr(t)
		listen[d.protocol] = append(listen[d.protocol], d.scheme+"://"+d.addr)
		if d.scheme == "tls" || d.scheme == "wss" {
			d.tls = authority.Client("")
		}
	}
	config += "topics: [{name: good, partitions: 1}, {name: bulk, partitions: 1}, {name: bombs, partitions: 1}]\n"
	for protocol, urls := range listen {
		config += fmt.Sprintf("%s: {listen: [\"%s\"]}\n", protocol, strings.Join(urls, `", "`))
	}
	if users {
		files, hash := authority.Server(), auth.HashPassword(password)
		config += fmt.Sprintf("tls: {cert_file: %q, key_file: %q, client_ca_file: %q}\n", files.CertFile, files.KeyFile, files.ClientCAFile)
		config += fmt.Sprintf("auth: {users: [{name: %s, password_hash: %q}, {name: retired, password_hash: %[2]q}]}\n", user, hash)
	}
	s := &site{Gateway: newGateway(t, config), doors: doors, users: users}
	s.group = capGateway(t, s.Gateway)
	s.Start()
	return s
}

// newGateway runs FERRY_PROGRAM if that is set, since an emulated machine cannot build one.
func newGateway(t *testing.T, config string) *gateway.Gateway {
	g := gateway.New(t, config)
	program := os.Getenv("FERRY_PROGRAM")
	if program == "" {
		program = gateway.Build(t)
	}
	g.Program = []string{program}
	return g
}

// each calls fn with the doors of a protocol, or with all for "".
func (s *site) each(protocol string, fn func(*door)) {
	for _, d := range s.doors {
		if protocol == "" || d.protocol == protocol {
			fn(d)
		}
	}
}

// socket opens a TCP connection that ends with ctx.
func (d *door) socket(ctx context.Context, from net.IP) (net.Conn, error) {
	conn, err := (&net.Dialer{LocalAddr: &net.TCPAddr{IP: from}}).DialContext(ctx, "tcp", d.addr)
	if err != nil {
		return nil, err
	}
	_ = conn.(*net.TCPConn).SetLinger(0) // or the ports would run out
	context.AfterFunc(ctx, func() { conn.Close() })
	return conn, nil
}

// open is socket followed by the door's handshakes.
func (d *door) open(ctx context.Context, from net.IP) (net.Conn, error) {
	conn, err := d.socket(ctx, from)
	if err != nil {
		return nil, err
	}
	if d.tls != nil {
		secure := tls.Client(conn, d.tls)
		if conn, err = secure, secure.Handshake(); err != nil {
			conn.Close()
			return nil, err
		}
	}
	if strings.HasPrefix(d.scheme, "ws") {
		return upgrade(conn)
	}
	return conn, nil
}

// isConnected asks the kernel, since reading would block.
func isConnected(conn net.Conn) (connected bool) {
	switch conn := conn.(type) {
	case *webSocket:
		return isConnected(conn.Conn)
	case *tls.Conn:
		return isConnected(conn.NetConn())
	case *net.TCPConn:
		raw, _ := conn.SyscallConn()
		_ = raw.Control(func(fd uintptr) {
			info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
			connected = err == nil && info.State == unix.BPF_TCP_ESTABLISHED
		})
	}
	return connected
}

const upgradeRequest = "GET / HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n" +
	"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Protocol: mqtt\r\n\r\n"

// webSocket is a client that, unlike a library's, does nothing unasked. It takes any frame but a binary one for the end.
type webSocket struct {
	net.Conn
	in   *bufio.Reader
	left int // of the current frame
}

func upgrade(conn net.Conn) (net.Conn, error) {
	if _, err := io.WriteString(conn, upgradeRequest); err != nil {
		return nil, err
	}
	in := bufio.NewReaderSize(conn, 256)
	response, err := http.ReadResponse(in, nil)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusSwitchingProtocols {
		return nil, fmt.Errorf("the upgrade got %s", response.Status)
	}
	return &webSocket{Conn: conn, in: in}, nil
}

func (w *webSocket) Write(p []byte) (int, error) {
	head := binary.BigEndian.AppendUint64([]byte{0x82, 0xff}, uint64(len(p)))
	if _, err := w.Conn.Write(append(head, 0, 0, 0, 0)); err != nil { // a mask that changes nothing
		return 0, err
	}
	return w.Conn.Write(p)
}

func (w *webSocket) Read(p []byte) (int, error) {
	for w.left == 0 {
		var head [2]byte
		var length [8]byte
		if _, err := io.ReadFull(w.in, head[:]); err != nil {
			return 0, err
		}
		if head[0] != 0x82 {
			return 0, io.EOF
		}
		if w.left = int(head[1]); w.left >= 126 {
			if _, err := io.ReadFull(w.in, length[6*(127-w.left):]); err != nil {
				return 0, err
			}
			w.left = int(binary.BigEndian.Uint64(length[:]))
		}
	}
	n, err := w.in.Read(p[:min(len(p), w.left)])
	w.left -= n
	return n, err
}
