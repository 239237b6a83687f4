//go:build bench

package versus

import (
	"bytes"
	"errors"
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"ferry/storage/vfs"
)

// BenchmarkDisk measures the physical limit: one writer that writes a block of readings and syncs it, over and over.
func BenchmarkDisk(b *testing.B) {
	table("The disk alone", "Block", "Appended and synced, a second", "Overwritten and synced, a second", "200-byte records a second, at best")
	text := bytes.Join(fixedSizeReadings(b), nil)
	for _, size := range []int{4 << 10, 256 << 10, 1 << 20} {
		var appended, overwritten series
		for range *rounds {
			within(b, func(t testing.TB) {
				file, err := vfs.OS.OpenWrite(filepath.Join(t.TempDir(), "log"))
				must(t, err)
				defer file.Close()
				blocks := min(1000, 128<<20/size)
				appended = append(appended, syncsASecond(t, file, text[:size], blocks))
				overwritten = append(overwritten, syncsASecond(t, file, text[:size], blocks))
			})
		}
		row(fmt.Sprint(size>>10, " KiB"), appended, overwritten, max(appended.median(), overwritten.median())*float64(size)/recordSize)
	}
}

func syncsASecond(t testing.TB, file vfs.File, block []byte, blocks int) float64 {
	began := time.Now()
	for i := range blocks {
		_, err := file.WriteAt(block, int64(i*len(block)))
		must(t, errors.Join(err, file.Sync()))
	}
	return float64(blocks) / time.Since(began).Seconds()
}
