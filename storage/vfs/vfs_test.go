package vfs

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"path/filepath"
	"syscall"
	"testing"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t testing.TB, disk FS, name string, data []byte, at int64) File {
	t.Helper()
	f, err := disk.OpenWrite(name)
	must(t, err)
	_, err = f.WriteAt(data, at)
	must(t, err)
	return f
}

func read(disk FS, name string) string {
	data, err := ReadFile(disk, name, 1<<20)
	if err != nil {
		return "missing"
	}
	return string(data)
}

func seeded(seed int) *rand.Rand { return rand.New(rand.NewPCG(uint64(seed), 0)) }

// outcomes returns the distinct results of many power cuts.
func outcomes(m *Mem, look func(*Mem) string) map[string]bool {
	seen := map[string]bool{}
	for seed := range 300 {
		seen[look(m.Crash(seeded(seed)))] = true
	}
	return seen
}

func wantOutcomes(t *testing.T, got map[string]bool, want ...string) {
	t.Helper()
	for _, w := range want {
		if !got[w] || len(got) != len(want) {
			t.Fatalf("outcomes %v, want %q", got, want)
		}
	}
}

func TestMemBehavesLikeTheRealFileSystem(t *testing.T) {
	for seed := range 10 {
		real, mem := script(OS, t.TempDir(), seed), script(NewMem(), "/", seed)
		for i := range real {
			if real[i] != mem[i] {
				t.Fatalf("seed %d, step %d:\nOS  %.200q\nMem %.200q", seed, i, real[i], mem[i])
			}
		}
	}
}

// script makes random calls and returns what each showed.
func script(disk FS, root string, seed int) (log []string) {
	rng := seeded(seed)
	names := []string{"a", "b", "d", "d/a", "d/e", "d/e/a"}
	pick := func() string { return filepath.Join(root, names[rng.IntN(len(names))]) }
	f, _ := disk.OpenWrite(filepath.Join(root, "a"))
	defer func() { _ = f.Close() }()
	for range 300 {
		var err error
		name, call := pick(), rng.IntN(9)
		switch call {
		case 0, 1:
			var next File
			if next, err = disk.OpenWrite(name); err == nil {
				err, f = f.Close(), next
			}
		case 2, 3:
			_, err = f.WriteAt(bytes.Repeat([]byte{byte(rng.Uint32())}, rng.IntN(6000)), rng.Int64N(9000))
		case 4:
			err = f.Truncate(rng.Int64N(9000))
		case 5:
			err = disk.MkdirAll(name)
		case 6:
			err = disk.Rename(name, pick())
		case 7:
			err = disk.Remove(name)
		case 8:
			err = disk.RemoveAll(name)
		}
		held := make([]byte, 16000)
		n, eof := f.ReadAt(held, 0)
		entries, _ := disk.List(filepath.Join(root, "d"))
		log = append(log, fmt.Sprint(call, err == nil, errors.Is(err, fs.ErrNotExist), len(entries), eof, read(disk, name), string(held[:n])))
	}
	return log
}

func TestLocksAndReservations(t *testing.T) {
	for root, disk := range map[string]FS{t.TempDir(): OS, "": NewMem()} {
		name := root + "/file"
		lock, err := disk.Lock(name)
		must(t, err)
		if _, err := disk.Lock(name); !errors.Is(err, ErrLocked) {
			t.Errorf("a second lock: %v", err)
		}
		must(t, lock.Close())
		lock, err = disk.Lock(name)
		must(t, err)
		must(t, lock.Close())

		f := write(t, disk, name, []byte("abc"), 0)
		must(t, f.Reserve(1<<20))
		if _, err := f.ReadAt(make([]byte, 4), 0); !errors.Is(err, io.EOF) {
			t.Errorf("Reserve changed the size: %v", err)
		}
		must(t, f.Truncate(3))
		must(t, errors.Join(f.Sync(), f.Close()))
		if entries, _ := disk.List(root + "/"); entries[0].Size != 3 || entries[0].Allocated >= 1<<20 {
			t.Errorf("after Truncate: %+v", entries)
		}
		if _, err := ReadFile(disk, name, 2); !errors.Is(err, ErrTooLarge) {
			t.Errorf("ReadFile beyond its limit: %v", err)
		}
		if err := f.Sync(); !errors.Is(err, fs.ErrClosed) {
			t.Errorf("Sync after Close: %v", err)
		}
	}
}

func TestEntriesAreDurableOnlyOnceTheirParentIsSynced(t *testing.T) {
	m := NewMem()
	must(t, m.MkdirAll("d"))
	must(t, write(t, m, "d/a", []byte("A"), 0).Sync())
	must(t, write(t, m, "d/b", []byte("B"), 0).Sync())
	look := func(m *Mem) string { return read(m, "d/a") + " " + read(m, "d/b") }
	wantOutcomes(t, outcomes(m, look), "A B", "A missing", "missing B", "missing missing")
	must(t, m.SyncDir("d"))
	wantOutcomes(t, outcomes(m.Kill(), look), "A B", "missing missing")
	must(t, m.SyncDir("/"))
	wantOutcomes(t, outcomes(m, look), "A B")
	must(t, m.Rename("d/a", "d/b"))
	wantOutcomes(t, outcomes(m, look), "A B", "missing A")
	must(t, m.Remove("d/b"))
	wantOutcomes(t, outcomes(m, look), "A B", "missing A", "missing missing")
}

func TestUnsyncedSectorsTearAndASeedReplays(t *testing.T) {
	m := NewMem()
	must(t, WriteAtomic(m, "f", bytes.Repeat([]byte("o"), 3*sectorSize)))
	write(t, m, "f", bytes.Repeat([]byte("n"), 2*sectorSize), 0)
	wantOutcomes(t, outcomes(m, func(m *Mem) string {
		s := read(m, "f")
		return s[:1] + s[sectorSize:][:1] + s[2*sectorSize:][:1]
	}), "ooo", "noo", "ono", "nno")
	for i := range 20 {
		write(t, m, fmt.Sprint("g", i), bytes.Repeat([]byte("x"), 20000), 0)
	}
	for seed := range 20 {
		a, b := m.Crash(seeded(seed)), m.Kill().Crash(seeded(seed))
		for i := range 20 {
			if name := fmt.Sprint("g", i); read(a, name) != read(b, name) {
				t.Fatalf("seed %d gave two versions of %s", seed, name)
			}
		}
	}
}

func TestWriteAtomicSurvivesACutAtEveryCall(t *testing.T) {
	m := NewMem()
	must(t, WriteAtomic(m, "f", []byte("the old")))
	look, seen := func(m *Mem) string { return read(m, "f") }, map[string]bool{}
	m.SetHook(func(Op, string) error {
		for outcome := range outcomes(m, look) {
			seen[outcome] = true
		}
		return nil
	})
	must(t, WriteAtomic(m, "f", []byte("new")))
	wantOutcomes(t, seen, "the old", "new")
	wantOutcomes(t, outcomes(m, look), "new")
}

func TestAFailedSyncIsNotCuredByAnother(t *testing.T) {
	m := NewMem()
	must(t, WriteAtomic(m, "f", []byte("old")))
	for _, cached := range []string{"new", "old"} {
		f := write(t, m, "f", []byte("new"), 0)
		m.SetHook(func(Op, string) error { return syscall.EIO })
		if err := f.Sync(); !errors.Is(err, syscall.EIO) {
			t.Fatal(err)
		}
		m.SetHook(nil)
		must(t, f.Sync())
		if got := read(m, "f"); got != cached {
			t.Errorf("the cache holds %q, want %q", got, cached)
		}
		wantOutcomes(t, outcomes(m, func(m *Mem) string { return read(m, "f") }), "old")
	}
	must(t, write(t, m, "f", []byte("new"), 0).Sync())
	wantOutcomes(t, outcomes(m, func(m *Mem) string { return read(m, "f") }), "new")
}

func TestCapacityCountsReservationsAndOpenFiles(t *testing.T) {
	m := NewMem()
	m.SetCapacity(3 * pageSize)
	reserved := write(t, m, "a", nil, 0)
	must(t, reserved.Reserve(2*pageSize))
	other := write(t, m, "b", nil, 0)
	if n, err := other.WriteAt(make([]byte, 2*pageSize), 0); n != pageSize || !IsNoSpace(err) {
		t.Fatalf("wrote %d bytes: %v", n, err)
	}
	write(t, m, "b", []byte("in place"), 0)
	_, err := reserved.WriteAt(make([]byte, 2*pageSize), 0)
	must(t, err)
	must(t, m.Remove("a"))
	whileOpen, _ := m.Free("/")
	must(t, reserved.Close())
	if closed, _ := m.Free("/"); whileOpen != 0 || closed != 2*pageSize {
		t.Errorf("free: %d while open, %d after", whileOpen, closed)
	}
}

func BenchmarkCrash(b *testing.B) {
	m, rng := NewMem(), seeded(1)
	for i := range 4 {
		must(b, WriteAtomic(m, fmt.Sprint(i), bytes.Repeat([]byte{1}, 4<<20)))
		write(b, m, fmt.Sprint(i), make([]byte, 64<<10), 0)
	}
	for b.Loop() {
		m.Crash(rng)
	}
}
