package vfs

import (
	"errors"

	"golang.org/x/sys/unix"
)

func (f osFile) Sync() error { return f.call("fdatasync", unix.Fdatasync) }

func (f osFile) Reserve(size int64) error {
	if size <= 0 {
		return nil
	}
	err := f.call("fallocate", func(fd int) error {
		return unix.Fallocate(fd, unix.FALLOC_FL_KEEP_SIZE, 0, size)
	})
	if errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	return err
}
