package peers

import (
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
	"testing"
)

// Ports come from below the range that the kernel gives to outgoing connections, so that none of
// those takes the port of a server while it restarts.
const firstPort, portCount = 20_000, 12_000

// claims holds a UDP socket for each port handed out, which keeps other test binaries off its TCP twin.
var claims struct {
	sync.Mutex
	sockets []net.PacketConn
}

// FreePort returns a loopback TCP port that stays this test binary's, even while nothing listens on it.
func FreePort(t testing.TB) int {
	t.Helper()
	for range 1000 {
		if port := firstPort + rand.IntN(portCount); claim(loopback(port)) {
			return port
		}
	}
	t.Fatal("found no free port")
	return 0
}

// FreeAddr returns 127.0.0.1 with a FreePort.
func FreeAddr(t testing.TB) string {
	t.Helper()
	return loopback(FreePort(t))
}

func loopback(port int) string { return fmt.Sprintf("127.0.0.1:%d", port) }

func claim(addr string) bool {
	socket, err := net.ListenPacket("udp", addr)
	if err != nil {
		return false
	}
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		_ = socket.Close()
		return false
	}
	_ = listener.Close()
	claims.Lock()
	defer claims.Unlock()
	claims.sockets = append(claims.sockets, socket)
	return true
}
