package vfs

import (
	"errors"
	"io"
	"io/fs"
	"syscall"
)

const (
	pageSize   = 4096
	sectorSize = 512
	// keptVersions bounds how many unsynced versions of a page a crash chooses from.
	keptVersions = 4
)

// A page never changes once a file holds it, so copies share it. Nil is zeros.
type page [pageSize]byte

var zeroPage page

func (p *page) bytes() []byte {
	if p == nil {
		return zeroPage[:]
	}
	return p[:]
}

// content is a file as the cache, or the disk, has it.
type content struct {
	pages    []*page
	size     int64
	reserved int64
}

func (c *content) page(i int) *page {
	if i < len(c.pages) {
		return c.pages[i]
	}
	return nil
}

func (c *content) setPage(i int, p *page) {
	if i >= len(c.pages) {
		c.pages = append(c.pages, make([]*page, i+1-len(c.pages))...)
	}
	c.pages[i] = p
}

// cut sets the size and zeroes what lies beyond it.
func (c *content) cut(size int64) {
	c.size = size
	c.pages = c.pages[:min(len(c.pages), int(roundUp(size)/pageSize))]
	last, used := int(size/pageSize), size%pageSize
	if old := c.page(last); old != nil {
		p := new(page)
		copy(p[:used], old[:])
		c.pages[last] = p
	}
}

func roundUp(bytes int64) int64 { return (bytes + pageSize - 1) / pageSize * pageSize }

// node is a file or a folder, guarded by the lock of its Mem.
type node struct {
	entries, syncedEntries map[string]*node // nil for a file

	live, synced content
	dirty        map[int][]*page // the versions written since the last sync, newest last

	handles int
	removed bool
	locked  bool
}

func newDir() *node {
	return &node{entries: map[string]*node{}, syncedEntries: map[string]*node{}}
}

func (n *node) isDir() bool { return n.entries != nil }

func (n *node) allocated() int64 {
	if n.isDir() {
		return pageSize
	}
	return roundUp(max(n.live.size, n.live.reserved))
}

func (n *node) markDirty(i int, p *page) {
	if n.dirty == nil {
		n.dirty = map[int][]*page{}
	}
	versions := n.dirty[i]
	if len(versions) == keptVersions {
		versions = versions[1:]
	}
	n.dirty[i] = append(versions[:len(versions):len(versions)], p) // copies share the old slice
}

type memFile struct {
	mem       *Mem
	node      *node
	name      string
	writable  bool
	holdsLock bool
	closed    bool
}

func (f *memFile) do(op Op, call func() error) error {
	return f.mem.do(op, f.name, func() error {
		if f.closed {
			return fs.ErrClosed
		}
		if op.Mutates() && op != OpSync && !f.writable {
			return syscall.EBADF
		}
		return call()
	})
}

func (f *memFile) ReadAt(b []byte, off int64) (n int, err error) {
	err = f.do(OpRead, func() error {
		if off < 0 {
			return syscall.EINVAL
		}
		live := &f.node.live
		want := b[:max(0, min(int64(len(b)), live.size-off))]
		for n < len(want) {
			at := off + int64(n)
			n += copy(want[n:], live.page(int(at / pageSize)).bytes()[at%pageSize:])
		}
		f.mem.counters.BytesRead += int64(n)
		return nil
	})
	if err == nil && n < len(b) {
		err = io.EOF
	}
	return n, err
}

// WriteAt writes what fits before it gives ENOSPC, as a real disk does.
func (f *memFile) WriteAt(b []byte, off int64) (n int, err error) {
	err = f.do(OpWrite, func() error {
		if off < 0 {
			return syscall.EINVAL
		}
		for n < len(b) {
			at := off + int64(n)
			part := b[n:min(len(b), n+int(pageSize-at%pageSize))]
			if err := f.writePage(part, at); err != nil {
				return err
			}
			n += len(part)
		}
		return nil
	})
	return n, err
}

func (f *memFile) writePage(part []byte, at int64) error {
	n, end := f.node, at+int64(len(part))
	if err := f.mem.allocate(max(0, roundUp(end)-n.allocated())); err != nil {
		return err
	}
	i := int(at / pageSize)
	p := n.live.page(i)
	if old := p.bytes(); string(old[at%pageSize:][:len(part)]) != string(part) {
		p = new(page)
		copy(p[:], old)
		copy(p[at%pageSize:], part)
	}
	n.live.setPage(i, p)
	n.live.size = max(n.live.size, end)
	n.markDirty(i, p)
	f.mem.counters.BytesWritten += int64(len(part))
	return nil
}

func (f *memFile) Truncate(size int64) error {
	return f.do(OpTruncate, func() error {
		if size < 0 {
			return syscall.EINVAL
		}
		n := f.node
		if err := f.mem.allocate(roundUp(size) - n.allocated()); err != nil {
			return err
		}
		oldSize, oldPages := n.live.size, len(n.live.pages)
		n.live.cut(size)
		n.live.reserved = 0
		for i := int(size / pageSize); size < oldSize && i < oldPages; i++ {
			n.markDirty(i, n.live.page(i))
		}
		return nil
	})
}

// BeginSync does nothing, since a power cut keeps a random share of unsynced pages anyway.
func (*memFile) BeginSync() {}

func (f *memFile) Reserve(size int64) error {
	return f.do(OpReserve, func() error {
		if err := f.mem.allocate(max(0, roundUp(size)-f.node.allocated())); err != nil {
			return err
		}
		f.node.live.reserved = max(f.node.live.reserved, size)
		return nil
	})
}

func (f *memFile) Size() (size int64, err error) {
	err = f.do(OpSize, func() error {
		size = f.node.live.size
		return nil
	})
	return size, err
}

func (f *memFile) Sync() error {
	err := f.mem.announce(OpSync, f.name)
	f.mem.mu.Lock()
	defer f.mem.mu.Unlock()
	switch {
	case f.closed:
		err = fs.ErrClosed
	case errors.Is(err, ErrSkipSync):
		return nil
	case err == nil:
		f.node.sync()
		return nil
	default:
		f.mem.failedSyncs++
		f.node.failSync(f.mem.failedSyncs%2 == 0)
	}
	return &fs.PathError{Op: string(OpSync), Path: f.name, Err: err}
}

func (n *node) sync() {
	for i := range n.dirty {
		n.synced.setPage(i, n.live.page(i))
	}
	n.synced.cut(n.live.size)
	n.synced.reserved = n.live.reserved
	n.dirty = nil
}

// failSync marks the dirty pages clean without writing them, as Linux does.
// They stay readable until the cache evicts them, which every other failure
// of a Mem does at once.
func (n *node) failSync(evict bool) {
	if evict {
		for i := range n.dirty {
			n.live.setPage(i, n.synced.page(i))
		}
		n.live.cut(n.live.size)
	}
	n.dirty = nil
}

func (f *memFile) Close() error {
	f.mem.mu.Lock()
	defer f.mem.mu.Unlock()
	if f.closed {
		return &fs.PathError{Op: "close", Path: f.name, Err: fs.ErrClosed}
	}
	f.closed = true
	if f.holdsLock {
		f.node.locked = false
	}
	f.node.handles--
	f.mem.counters.OpenFiles--
	f.mem.release(f.node)
	return nil
}
