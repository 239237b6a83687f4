//go:build bench

package versus

import (
	"errors"
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"ferry/storage/vfs"
)

// BenchmarkDisk measures the physical limit: one writer that appends a block and syncs it, over and over.
func BenchmarkDisk(b *testing.B) {
	table("The disk alone", "Block", "Syncs a second", "MB a second", "200-byte records a second")
	for _, size := range []int{4 << 10, 256 << 10, 1 << 20} {
		var rate series
		for range *rounds {
			within(b, func(t testing.TB) { rate = append(rate, appendAndSync(t, make([]byte, size))) })
		}
		bytes := rate.median() * float64(size)
		row(fmt.Sprint(size>>10, " KiB"), rate, bytes/1e6, bytes/recordSize)
	}
}

func appendAndSync(t testing.TB, block []byte) (perSecond float64) {
	file, err := vfs.OS.OpenWrite(filepath.Join(t.TempDir(), "log"))
	must(t, err)
	defer file.Close()
	began, syncs := time.Now(), 0
	for ; time.Since(began) < time.Second; syncs++ {
		_, err := file.WriteAt(block, int64(syncs)*int64(len(block)))
		must(t, errors.Join(err, file.Sync()))
	}
	return float64(syncs) / time.Since(began).Seconds()
}
