//go:build !linux

package vfs

// Reserve does nothing here. Sync is that of os.File, which on macOS flushes
// the drive's cache too.
func (osFile) Reserve(int64) error { return nil }

func (osFile) BeginSync() {}
