package state

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"ferry/storage/vfs"
)

func TestDamageIsHarmlessOrReported(t *testing.T) {
	rng, want, source := rand.New(rand.NewPCG(3, 3)), model{}, stateDir(t)
	db := mustOpen(t, source)
	want.apply(t, db, randomOps(rng, 300, 1000, 100))
	must(t, db.Close()) // leaves a table
	db = mustOpen(t, source)
	for range 3 {
		want.apply(t, db, randomOps(rng, 100, 1000, 100))
	}
	flip := func(at func(used int) int) func([]byte) []byte {
		return func(b []byte) []byte {
			if used := len(bytes.TrimRight(b, "\x00")); used > 0 {
				b[max(0, at(used))] ^= 0x80
			}
			return b
		}
	}
	damages := map[string]func([]byte) []byte{
		"deleted":     func([]byte) []byte { return nil },
		"emptied":     func(b []byte) []byte { return b[:0] },
		"zeroed":      func(b []byte) []byte { return make([]byte, len(b)) },
		"erased":      func(b []byte) []byte { return bytes.Repeat([]byte{0xff}, len(b)) },
		"halved":      func(b []byte) []byte { return b[:len(bytes.TrimRight(b, "\x00"))/2] },
		"flip first":  flip(func(int) int { return 0 }),
		"flip middle": flip(func(used int) int { return used / 2 }),
		"flip end":    flip(func(used int) int { return used - 3 }),
	}
	for file, data := range contents(t, source) {
		holdsData := slices.Contains([]string{".sst", ".mem"}, filepath.Ext(file)) || file == "MANIFEST"
		for name, damage := range damages {
			t.Run(file+" "+name, func(t *testing.T) {
				dir := killedCopy(t, source)
				must(t, os.Remove(filepath.Join(dir, file)))
				if damaged := damage([]byte(data)); damaged != nil {
					must(t, os.WriteFile(filepath.Join(dir, file), damaged, 0o600))
				}
				db, lost, err := Open(Options{Dir: dir, Logger: quiet})
				must(t, err)
				defer func() { must(t, db.Close()) }()
				if _, err := os.Stat(dir + asideSuffix); lost != holdsData || lost != (err == nil) {
					t.Fatalf("lost is %v, want %v; the folder set aside: %v", lost, holdsData, err)
				}
				if !lost {
					want.check(t, db)
					return
				}
				fresh := model{}
				fresh.apply(t, db, []Op{{"after", []byte("x")}})
				fresh.check(t, db)
			})
		}
	}
}

func TestLeftoversOfACrashLoseNothing(t *testing.T) {
	t.Parallel()
	dir, want := stateDir(t), model{}
	want.apply(t, mustOpen(t, dir), []Op{{"k", []byte("v")}})
	dir = killedCopy(t, dir)
	tornManifest := contents(t, dir)["MANIFEST"] + "\x00\x00\x00\x04torntail"
	for name, data := range map[string]string{"00009.mem": "", "000009.vlog": "", "000009.sst": "half", "MANIFEST": tornManifest} {
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(data), 0o600))
	}
	want.check(t, mustOpen(t, dir))
}

func TestOneBoundedFolderIsKeptAside(t *testing.T) {
	t.Parallel()
	dir := stateDir(t)
	for round := range 2 {
		must(t, os.MkdirAll(dir, 0o700))
		for _, name := range []string{"MANIFEST", fmt.Sprint("a", round), fmt.Sprint("b", round)} {
			must(t, os.WriteFile(filepath.Join(dir, name), bytes.Repeat([]byte{1}, 700<<10), 0o600))
		}
		db, lost, err := Open(Options{Dir: dir, Logger: quiet})
		must(t, err)
		must(t, db.Close())
		if size := db.Allocated(); !lost || size < 700<<10 || size > maxAside {
			t.Fatalf("lost %v, %d bytes allocated", lost, size)
		}
	}
}

// The folder is sampled without pause while Badger flushes and compacts.
func TestGrowthStaysWithinHeadroomAndOverwritesAreCollected(t *testing.T) {
	t.Parallel()
	for name, load := range map[string]struct{ ops, keys, size, rounds int }{
		"small values": {2000, 20000, 100, 20},
		"long values":  {2, 4, 256 << 10, 20},
		"large state":  {100, 10000, 4000, 12},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if os.Getenv("FERRY_LONG") != "" {
				load.rounds *= 20
			}
			dir, rng := stateDir(t), rand.New(rand.NewPCG(4, 4))
			db := mustOpen(t, dir)
			peak := watchPeak(t, dir)
			var growth, largest int64
			for range load.rounds {
				ops := randomOps(rng, load.ops, load.keys, load.size)
				size, _ := checkOps(ops)
				before := db.Allocated()
				peak.Store(0)
				must(t, db.Apply(ops))
				growth, largest = max(growth, peak.Load()-before-size), max(largest, db.Allocated())
			}
			t.Logf("grew by at most %d KiB beyond an Apply; at rest at most %d KiB", growth>>10, largest>>10)
			if live := int64(load.keys * (load.size + 30)); growth > Headroom || largest > 2*live+Headroom {
				t.Errorf("growth %d, size %d for %d live bytes", growth, largest, live)
			}
		})
	}
}

func watchPeak(t *testing.T, dir string) *atomic.Int64 {
	var peak atomic.Int64
	go func() {
		for ; t.Context().Err() == nil; time.Sleep(500 * time.Microsecond) {
			entries, _ := vfs.OS.List(dir)
			var size int64
			for _, e := range entries {
				size += e.Allocated
			}
			if old := peak.Load(); size > old {
				peak.CompareAndSwap(old, size)
			}
		}
	}()
	return &peak
}
