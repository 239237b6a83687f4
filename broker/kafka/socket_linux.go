package kafka

import (
	"net"

	"golang.org/x/sys/unix"
)

const maxUnsent = 32 << 10

// limitUnsent keeps a client that never reads from pinning megabytes in the
// kernel. Unlike a fixed send buffer, it does not slow a long, fast link.
func limitUnsent(nc net.Conn) {
	tcp, ok := nc.(*net.TCPConn)
	if !ok {
		return
	}
	if raw, err := tcp.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, maxUnsent) })
	}
}
