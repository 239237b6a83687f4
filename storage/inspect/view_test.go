package inspect

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"testing"

	"ferry/storage/vfs"
)

func TestAViewBehavesLikeACopyAndNeverWrites(t *testing.T) {
	for seed := range uint64(50) {
		base := vfs.NewMem()
		if err := base.MkdirAll("/d"); err != nil {
			t.Fatal(err)
		}
		for _, name := range []string{"/a", "/d/a"} {
			if err := vfs.WriteAtomic(base, name, bytes.Repeat([]byte(name), 3000)); err != nil {
				t.Fatal(err)
			}
		}
		want := script(base.Kill(), seed)
		base.SetHook(func(op vfs.Op, path string) error {
			if op.Mutates() {
				t.Errorf("%s %s reached the disk", op, path)
			}
			return nil
		})
		for i, got := range script(newView(base), seed) {
			if got != want[i] {
				t.Fatalf("seed %d, step %d:\n got %.200q\nwant %.200q", seed, i, got, want[i])
			}
		}
	}
}

// script makes random changes and returns what the files look like after each.
func script(disk vfs.FS, seed uint64) (seen []string) {
	rng, names := rand.New(rand.NewPCG(seed, 0)), []string{"/a", "/b", "/d/a", "/d/b"}
	for range 30 {
		name := names[rng.IntN(len(names))]
		switch choice := rng.IntN(12); choice {
		case 0:
			_ = disk.RemoveAll("/d")
			_ = disk.MkdirAll("/d")
		case 1:
			_ = disk.Remove(name)
		case 2, 3:
			_ = disk.Rename(name, names[rng.IntN(len(names))])
		default:
			f, _ := disk.OpenWrite(name)
			if choice < 7 {
				_ = f.Truncate(rng.Int64N(14000))
			} else {
				_, _ = f.WriteAt(bytes.Repeat([]byte{byte(rng.IntN(3))}, 1+rng.IntN(9000)), rng.Int64N(14000))
			}
			_ = f.Close()
		}
		entries, err := disk.List("/d")
		state := fmt.Sprint(len(entries), err)
		for _, name := range names {
			data, err := vfs.ReadFile(disk, name, 1<<20)
			state += fmt.Sprint(err == nil, len(data), string(data))
		}
		seen = append(seen, state)
	}
	return seen
}
