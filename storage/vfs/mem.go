package vfs

import (
	"errors"
	"io"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"
	"sync"
	"syscall"
)

// Op names a call that a Hook sees.
type Op string

// The calls of FS and File. RemoveAll shows as one OpRemove for each entry,
// and MkdirAll as one OpMkdir. A rename shows under its new name.
const (
	OpOpen      Op = "open"
	OpOpenWrite Op = "openwrite"
	OpRemove    Op = "remove"
	OpRename    Op = "rename"
	OpMkdir     Op = "mkdir"
	OpList      Op = "list"
	OpSyncDir   Op = "syncdir"
	OpLock      Op = "lock"
	OpFree      Op = "free"
	OpRead      Op = "read"
	OpWrite     Op = "write"
	OpSync      Op = "sync"
	OpTruncate  Op = "truncate"
	OpReserve   Op = "reserve"
	OpSize      Op = "size"
)

// Mutates reports whether the call can change what is on disk.
func (op Op) Mutates() bool {
	switch op {
	case OpOpen, OpList, OpLock, OpFree, OpRead, OpSize:
		return false
	}
	return true
}

// Hook runs before every call but Close, with no lock held: it may block, or
// use the Mem. An error that it returns fails the call.
type Hook func(op Op, path string) error

// ErrSkipSync, returned by a Hook for OpSync or OpSyncDir, makes the call
// report success and do nothing.
var ErrSkipSync = errors.New("sync skipped")

// Counters tell what a Mem has been asked to do.
type Counters struct {
	Calls        map[Op]int64
	BytesRead    int64
	BytesWritten int64
	OpenFiles    int
	Used         int64 // allocated bytes, removed files that are still open included
	PeakUsed     int64
}

// Mem is a file system in memory that knows what has been synced. Relative
// paths start at its root. Files are never sparse. It is safe for concurrent use.
type Mem struct {
	mu          sync.Mutex
	root        *node
	pending     []link // unsynced changes to folders, oldest first
	hook        Hook
	capacity    int64
	failedSyncs int
	counters    Counters
}

// NewMem returns an empty file system of 1 TiB.
func NewMem() *Mem {
	return &Mem{root: newDir(), capacity: 1 << 40, counters: Counters{Calls: map[Op]int64{}}}
}

// SetHook replaces the hook; nil removes it.
func (m *Mem) SetHook(hook Hook) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.hook = hook
}

// SetCapacity sets the size of the disk. Whatever would allocate beyond it
// gives ENOSPC. It may be less than what is in use.
func (m *Mem) SetCapacity(bytes int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.capacity = bytes
}

// Counters returns the counts so far.
func (m *Mem) Counters() Counters {
	m.mu.Lock()
	defer m.mu.Unlock()
	c := m.counters
	c.Calls = maps.Clone(c.Calls)
	return c
}

// announce counts a call and shows it to the hook.
func (m *Mem) announce(op Op, name string) error {
	m.mu.Lock()
	m.counters.Calls[op]++
	hook := m.hook
	m.mu.Unlock()
	if hook == nil {
		return nil
	}
	return hook(op, name)
}

// do runs one call under the lock, unless the hook fails it.
func (m *Mem) do(op Op, name string, call func() error) error {
	err := m.announce(op, name)
	if err == nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		err = call()
	}
	if err == nil || errors.Is(err, ErrSkipSync) {
		return nil
	}
	return &fs.PathError{Op: string(op), Path: name, Err: err}
}

func (m *Mem) allocate(bytes int64) error {
	if bytes > 0 && m.counters.Used+bytes > m.capacity {
		return syscall.ENOSPC
	}
	m.counters.Used += bytes
	m.counters.PeakUsed = max(m.counters.PeakUsed, m.counters.Used)
	return nil
}

// release frees a node's space once it has neither a name nor a handle.
func (m *Mem) release(n *node) {
	if n.removed && n.handles == 0 {
		m.counters.Used -= n.allocated()
	}
}

func components(name string) []string {
	clean := path.Clean("/" + name)
	if clean == "/" {
		return nil
	}
	return strings.Split(clean[1:], "/")
}

func (m *Mem) walk(names []string) (*node, error) {
	dir := m.root
	for _, name := range names {
		if dir = dir.entries[name]; dir == nil {
			return nil, syscall.ENOENT
		}
		if !dir.isDir() {
			return nil, syscall.ENOTDIR
		}
	}
	return dir, nil
}

// locate finds a path's place in its parent, and what is there, if anything.
func (m *Mem) locate(name string) (slot, *node, error) {
	names := components(name)
	if len(names) == 0 {
		return slot{}, nil, syscall.EISDIR
	}
	dir, err := m.walk(names[:len(names)-1])
	if err != nil {
		return slot{}, nil, err
	}
	at := slot{dir, names[len(names)-1]}
	return at, dir.entries[at.name], nil
}

func (m *Mem) change(l link) {
	l.apply(func(dir *node) map[string]*node { return dir.entries })
	m.pending = append(m.pending, l)
}

func (m *Mem) findFile(name string, create bool) (*node, error) {
	at, n, err := m.locate(name)
	switch {
	case err != nil:
		return nil, err
	case n == nil && !create:
		return nil, syscall.ENOENT
	case n == nil:
		n = &node{}
		m.change(link{to: at, node: n})
	case n.isDir():
		return nil, syscall.EISDIR
	}
	return n, nil
}

// Open implements FS.
func (m *Mem) Open(name string) (File, error) { return m.open(OpOpen, name) }

// OpenWrite implements FS.
func (m *Mem) OpenWrite(name string) (File, error) { return m.open(OpOpenWrite, name) }

func (m *Mem) open(op Op, name string) (f File, err error) {
	err = m.do(op, name, func() error {
		n, err := m.findFile(name, op == OpOpenWrite)
		if err != nil {
			return err
		}
		n.handles++
		m.counters.OpenFiles++
		f = &memFile{mem: m, node: n, name: name, writable: op == OpOpenWrite}
		return nil
	})
	return f, err
}

// Remove implements FS.
func (m *Mem) Remove(name string) error {
	return m.do(OpRemove, name, func() error {
		at, n, err := m.locate(name)
		switch {
		case err != nil:
			return err
		case n == nil:
			return syscall.ENOENT
		case len(n.entries) > 0:
			return syscall.ENOTEMPTY
		}
		m.change(link{from: at})
		n.removed = true
		m.release(n)
		return nil
	})
}

// RemoveAll implements FS. Like the real one, it is not atomic.
func (m *Mem) RemoveAll(name string) error {
	var children []string
	m.mu.Lock()
	if dir, err := m.walk(components(name)); err == nil {
		children = slices.Sorted(maps.Keys(dir.entries))
	}
	m.mu.Unlock()
	for _, child := range children {
		if err := m.RemoveAll(path.Join(name, child)); err != nil {
			return err
		}
	}
	if err := m.Remove(name); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Rename implements FS. Like os.Rename, it never replaces a folder.
func (m *Mem) Rename(from, to string) error {
	return m.do(OpRename, to, func() error {
		source, n, err := m.locate(from)
		if err != nil {
			return err
		}
		target, old, err := m.locate(to)
		switch {
		case err != nil:
			return err
		case n == nil:
			return syscall.ENOENT
		case old != nil && old.isDir():
			return syscall.EEXIST
		case old == n:
			return nil
		case old != nil && n.isDir():
			return syscall.ENOTDIR
		case strings.HasPrefix(path.Clean("/"+to), path.Clean("/"+from)+"/"):
			return syscall.EINVAL
		}
		m.change(link{from: source, to: target, node: n})
		if old != nil {
			old.removed = true
			m.release(old)
		}
		return nil
	})
}

// MkdirAll implements FS.
func (m *Mem) MkdirAll(name string) error {
	return m.do(OpMkdir, name, func() error {
		dir := m.root
		for _, part := range components(name) {
			if dir.entries[part] == nil {
				if err := m.allocate(pageSize); err != nil {
					return err
				}
				m.change(link{to: slot{dir, part}, node: newDir()})
			}
			if dir = dir.entries[part]; !dir.isDir() {
				return syscall.ENOTDIR
			}
		}
		return nil
	})
}

// List implements FS.
func (m *Mem) List(name string) (entries []Entry, err error) {
	err = m.do(OpList, name, func() error {
		dir, err := m.walk(components(name))
		if err != nil {
			return err
		}
		for _, child := range slices.Sorted(maps.Keys(dir.entries)) {
			n := dir.entries[child]
			entries = append(entries, Entry{Name: child, Dir: n.isDir(), Size: n.live.size, Allocated: n.allocated()})
		}
		return nil
	})
	return entries, err
}

// SyncDir implements FS.
func (m *Mem) SyncDir(name string) error {
	return m.do(OpSyncDir, name, func() error {
		dir, err := m.walk(components(name))
		if err == nil {
			m.syncLinks(dir)
		}
		return err
	})
}

// Lock implements FS. A lock does not carry over to a copy.
func (m *Mem) Lock(name string) (lock io.Closer, err error) {
	err = m.do(OpLock, name, func() error {
		n, err := m.findFile(name, true)
		if err != nil {
			return err
		}
		if n.locked {
			return ErrLocked
		}
		n.locked = true
		n.handles++
		m.counters.OpenFiles++
		lock = &memFile{mem: m, node: n, name: name, holdsLock: true}
		return nil
	})
	return lock, err
}

// Free implements FS.
func (m *Mem) Free(dir string) (free int64, err error) {
	err = m.do(OpFree, dir, func() error {
		free = max(0, m.capacity-m.counters.Used)
		_, err := m.walk(components(dir))
		return err
	})
	return free, err
}
