package inspect

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"ferry/storage/vfs"
)

const pageSize = 4096

// view shows a file system with changes that stay in memory, so that a store
// can recover a folder without touching it. Recovery writes little more than
// the journal holds, which bounds the memory. It is for one goroutine.
type view struct {
	base    vfs.FS
	changed map[string]*change // by clean path
}

// change is what a path has become.
type change struct {
	removed, dir bool
	fresh        bool // a folder that hides whatever the base has there

	source     string // the file of the base that shows through
	sourceSize int64  // and how much of it
	size       int64
	pages      map[int64][]byte // nil is zeros
}

func newView(base vfs.FS) *view { return &view{base: base, changed: map[string]*change{}} }

func missing(name string) error { return &fs.PathError{Op: "open", Path: name, Err: fs.ErrNotExist} }

// hidden says whether the base's version of a path is gone.
func (v *view) hidden(name string) bool {
	for ; name != filepath.Dir(name); name = filepath.Dir(name) {
		if c := v.changed[name]; c != nil && (c.removed || c.fresh) {
			return true
		}
	}
	return false
}

// file returns the change that stands for an existing file, without recording it.
func (v *view) file(name string) (*change, error) {
	if c := v.changed[name]; c != nil && !c.removed {
		return c, nil
	}
	if v.hidden(name) {
		return nil, missing(name)
	}
	f, err := v.base.Open(name)
	if err != nil {
		return nil, err
	}
	size, err := f.Size()
	return &change{source: name, sourceSize: size, size: size, pages: map[int64][]byte{}}, errors.Join(err, f.Close())
}

func (v *view) Open(name string) (vfs.File, error) {
	c, err := v.file(filepath.Clean(name))
	if err != nil {
		return nil, err
	}
	return viewFile{v.base, c}, nil
}

func (v *view) OpenWrite(name string) (vfs.File, error) {
	name = filepath.Clean(name)
	c, err := v.file(name)
	if errors.Is(err, fs.ErrNotExist) {
		c, err = &change{pages: map[int64][]byte{}}, nil
	}
	if err != nil {
		return nil, err
	}
	v.changed[name] = c
	return viewFile{v.base, c}, nil
}

func (v *view) Remove(name string) error { return v.RemoveAll(name) }

func (v *view) RemoveAll(name string) error {
	name = filepath.Clean(name)
	maps.DeleteFunc(v.changed, func(path string, _ *change) bool { return strings.HasPrefix(path, name+"/") })
	v.changed[name] = &change{removed: true}
	return nil
}

// Rename takes files only.
func (v *view) Rename(from, to string) error {
	c, err := v.file(filepath.Clean(from))
	if err != nil {
		return err
	}
	v.changed[filepath.Clean(from)] = &change{removed: true}
	v.changed[filepath.Clean(to)] = c
	return nil
}

func (v *view) MkdirAll(name string) error {
	name = filepath.Clean(name)
	_, err := v.List(name)
	if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	v.changed[name] = &change{dir: true, fresh: true}
	return v.MkdirAll(filepath.Dir(name))
}

func (v *view) List(dir string) (entries []vfs.Entry, err error) {
	dir = filepath.Clean(dir)
	if c := v.changed[dir]; c == nil || !c.dir {
		if v.hidden(dir) {
			return nil, missing(dir)
		}
		if entries, err = v.base.List(dir); err != nil {
			return nil, err
		}
	}
	entries = slices.DeleteFunc(entries, func(e vfs.Entry) bool { return v.changed[filepath.Join(dir, e.Name)] != nil })
	for path, c := range v.changed {
		if !c.removed && filepath.Dir(path) == dir {
			entries = append(entries, vfs.Entry{Name: filepath.Base(path), Dir: c.dir, Size: c.size, Allocated: c.size})
		}
	}
	slices.SortFunc(entries, func(a, b vfs.Entry) int { return cmp.Compare(a.Name, b.Name) })
	return entries, nil
}

// Lock takes the real lock, unless that would create its file.
func (v *view) Lock(name string) (io.Closer, error) {
	if _, err := v.file(filepath.Clean(name)); errors.Is(err, fs.ErrNotExist) {
		return io.NopCloser(nil), nil
	}
	return v.base.Lock(name)
}

func (*view) SyncDir(string) error       { return nil }
func (*view) Free(string) (int64, error) { return 1 << 50, nil }

// viewFile opens its source for each read, so that a folder of any number of
// partitions needs no descriptors.
type viewFile struct {
	base vfs.FS
	*change
}

func (f viewFile) ReadAt(b []byte, off int64) (int, error) {
	want := b[:max(0, min(int64(len(b)), f.size-off))]
	clear(want)
	// A page that was written is not read from the source, where it may be a bad sector.
	for done := 0; done < len(want); {
		at := off + int64(done)
		part := want[done:]
		page, written := f.pages[at/pageSize]
		if written {
			part = part[:min(len(part), int(pageSize-at%pageSize))]
		} else {
			part = part[:f.unwritten(at, len(part))]
			if err := f.readSource(part[:max(0, min(int64(len(part)), f.sourceSize-at))], at); err != nil {
				return done, err
			}
		}
		if page != nil {
			copy(part, page[at%pageSize:])
		}
		done += len(part)
	}
	if len(want) < len(b) {
		return len(want), io.EOF
	}
	return len(want), nil
}

// unwritten returns how many of the n bytes at off come before a written page.
func (f viewFile) unwritten(off int64, n int) int {
	for i := off/pageSize + 1; i*pageSize < off+int64(n); i++ {
		if _, written := f.pages[i]; written {
			return int(i*pageSize - off)
		}
	}
	return n
}

func (f viewFile) readSource(b []byte, off int64) error {
	if len(b) == 0 {
		return nil
	}
	source, err := f.base.Open(f.source)
	if err != nil {
		return err
	}
	_, err = source.ReadAt(b, off)
	return errors.Join(err, source.Close())
}

func (f viewFile) WriteAt(b []byte, off int64) (int, error) {
	f.size = max(f.size, off+int64(len(b)))
	for done := 0; done < len(b); {
		at := off + int64(done)
		page := make([]byte, pageSize)
		if partial := at%pageSize > 0 || len(b)-done < pageSize; partial {
			if _, err := f.ReadAt(page, at-at%pageSize); err != nil && !errors.Is(err, io.EOF) {
				return done, err
			}
		}
		done += copy(page[at%pageSize:], b[done:])
		if !slices.ContainsFunc(page, func(c byte) bool { return c != 0 }) {
			page = nil
		}
		f.pages[at/pageSize] = page
	}
	return len(b), nil
}

func (f viewFile) Truncate(size int64) error {
	maps.DeleteFunc(f.pages, func(i int64, _ []byte) bool { return i*pageSize >= size })
	if last := f.pages[size/pageSize]; last != nil {
		clear(last[size%pageSize:])
	}
	f.size, f.sourceSize = size, min(size, f.sourceSize)
	return nil
}

func (f viewFile) Size() (int64, error) { return f.size, nil }
func (viewFile) Sync() error            { return nil }
func (viewFile) BeginSync()             {}
func (viewFile) Reserve(int64) error    { return nil }
func (viewFile) Close() error           { return nil }
