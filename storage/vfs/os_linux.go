package vfs

import (
	"errors"

	"golang.org/x/sys/unix"
)

func (f osFile) Sync() error { return f.call("fdatasync", unix.Fdatasync) }

func (f osFile) BeginSync() {
	_ = f.call("sync_file_range", func(fd int) error { return unix.SyncFileRange(fd, 0, 0, unix.SYNC_FILE_RANGE_WRITE) })
}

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
