package sockets

import (
	"bytes"
	"math"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

// largestSegment matters on loopback, where a sender whose 64 KiB segment does not fit the window waits for a timer.
const largestSegment = 4 << 10

// set leaves an option that the kernel lacks at its default. The sweep still bounds the socket.
func set(fd, level, option, value int) { _ = unix.SetsockoptInt(fd, level, option, value) }

// prepareListener sets what connections inherit, since a client may fill its first window before it is accepted.
func prepareListener(fd int) {
	setSendBuffer(fd, smallestBuffer)
	set(fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, smallestBuffer)
	set(fd, unix.IPPROTO_TCP, unix.TCP_MAXSEG, largestSegment)
	// A receive buffer that is locked or clamped during the handshake rules out window
	// scaling for good. Before Linux 5.14 it cannot be unlocked, and shrinks only afterwards.
	if _, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BUF_LOCK); err == nil {
		setReceiveBuffer(fd, smallestBuffer)
		set(fd, unix.SOL_SOCKET, unix.SO_BUF_LOCK, unix.SOCK_SNDBUF_LOCK)
		set(fd, unix.IPPROTO_TCP, unix.TCP_WINDOW_CLAMP, 0)
	}
}

// prepareConn ends the kernel's own tuning.
func prepareConn(fd int) { setReceiveBuffer(fd, smallestBuffer) }

// The kernel doubles these sizes, after holding them to net.core.rmem_max and wmem_max.

func setSendBuffer(fd, size int) { set(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, size/2) }

func setReceiveBuffer(fd, size int) {
	set(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, size/2)
	set(fd, unix.IPPROTO_TCP, unix.TCP_WINDOW_CLAMP, size) // which would stay at the first window
}

func measure(fd int) held {
	var info [unix.SK_MEMINFO_VARS]uint32
	size := uint32(unsafe.Sizeof(info))
	// An error leaves zeros.
	_, _, _ = unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_MEMINFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	return held{received: int(info[unix.SK_MEMINFO_RMEM_ALLOC]), unsent: int(info[unix.SK_MEMINFO_WMEM_QUEUED])}
}

// machineHolds returns the memory in the queues of all TCP sockets, or a great deal if the kernel does not tell.
func machineHolds() int64 {
	fd, err := unix.Open("/proc/net/sockstat", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return math.MaxInt64
	}
	defer closeDescriptor(fd)
	var text [256]byte
	n, _ := unix.Read(fd, text[:])
	pages, ok := tcpPages(text[:max(n, 0)])
	if !ok {
		return math.MaxInt64
	}
	return int64(pages) * int64(pageSize)
}

// tcpPages reads the line "TCP: inuse 4 orphan 0 tw 0 alloc 5 mem 17".
func tcpPages(sockstat []byte) (pages int, ok bool) {
	_, line, _ := bytes.Cut(sockstat, []byte("\nTCP:"))
	line, _, whole := bytes.Cut(line, []byte("\n"))
	_, number, _ := bytes.Cut(line, []byte(" mem "))
	pages, err := strconv.Atoi(string(number))
	return pages, whole && err == nil
}

// disconnect resets a connection and empties its queues, but leaves the descriptor to its user.
func disconnect(fd int) {
	nowhere := unix.RawSockaddr{Family: unix.AF_UNSPEC}
	if _, _, errno := unix.Syscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&nowhere)), unsafe.Sizeof(nowhere)); errno != 0 {
		_ = unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
		_ = unix.Shutdown(fd, unix.SHUT_RDWR)
	}
}

// outlive ends a socket as a close would, and returns a second descriptor of it.
// There is none for a socket whose user asked for a reset.
func outlive(fd int) (second int, ok bool) {
	if linger, err := unix.GetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER); err != nil || linger.Onoff != 0 {
		return 0, false
	}
	second, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err == nil {
		_ = unix.Shutdown(fd, unix.SHUT_RDWR)
	}
	return second, err == nil
}

func closeDescriptor(fd int) { _ = unix.Close(fd) }
