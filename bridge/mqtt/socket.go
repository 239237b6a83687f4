package mqtt

import "syscall"

// readNow reads from a non-blocking socket.
func readNow(fd uintptr, into []byte) (int, error) {
	for {
		if n, err := syscall.Read(int(fd), into); err != syscall.EINTR { //nolint:errorlint // a bare Errno
			return n, err
		}
	}
}

// writeNow returns how many bytes a non-blocking socket took. The blocking write of the rest reports any error.
func writeNow(fd uintptr, data []byte) int {
	n, _ := syscall.Write(int(fd), data)
	return max(n, 0)
}
