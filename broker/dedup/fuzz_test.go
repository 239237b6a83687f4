package dedup

import (
	"bytes"
	"errors"
	"testing"

	"ferry/storage/vfs"
)

// FuzzArchive checks that any file gives only keys that are in it, and does not hide those appended later.
func FuzzArchive(f *testing.F) {
	const dir, name = "guids", "guids/0000000000.guids"
	disk := vfs.NewMem()
	a, _ := OpenArchive(disk, dir, NewWindow(100))
	err := errors.Join(a.Append([]Key{{1}, {2}}), a.Append([]Key{{3}}))
	seed, readErr := vfs.ReadFile(disk, name, pageSize)
	if err = errors.Join(err, readErr); err != nil {
		f.Fatal(err)
	}
	f.Add(seed)
	f.Fuzz(func(t *testing.T, data []byte) {
		disk, w, later := vfs.NewMem(), NewWindow(100), Key{9}
		if err := errors.Join(disk.MkdirAll(dir), vfs.WriteAtomic(disk, name, data)); err != nil {
			t.Fatal(err)
		}
		a, err := OpenArchive(disk, dir, w)
		if err != nil {
			t.Fatal(err)
		}
		for _, key := range w.Since(0) {
			if !bytes.Contains(data, key[:]) {
				t.Fatalf("%x is not in the file", key)
			}
		}
		if err := a.Append([]Key{later}); err != nil {
			t.Fatal(err)
		}
		w = NewWindow(100)
		if _, err := OpenArchive(disk, dir, w); err != nil || !w.Has(later) {
			t.Fatalf("a later key is lost: %v", err)
		}
	})
}
