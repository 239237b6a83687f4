//go:build !linux || race

package mqtt

import "syscall"

// The race detector learns from these that a read follows a write.

func rawRead(fd uintptr, into []byte) (int, error) { return syscall.Read(int(fd), into) }

func rawWrite(fd uintptr, data []byte) (int, error) { return syscall.Write(int(fd), data) }
