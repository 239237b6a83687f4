package state

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/dgraph-io/badger/v4"
	"github.com/dgraph-io/badger/v4/pb"
	"github.com/dgraph-io/badger/v4/table"
	"github.com/dgraph-io/ristretto/v2/z"
	"google.golang.org/protobuf/proto"

	"ferry/storage/vfs"
)

const (
	// maxBadgerFile is far beyond any file that our options make Badger write.
	maxBadgerFile      = 16 << 20
	walHeaderSize      = 20
	manifestHeaderSize = 8
)

// prepare removes or reports whatever would make badger.Open fail needlessly
// or end the process: it opens tables in goroutines of its own, exits on some
// errors and allocates lengths that it has not checked. Trimming is safe
// because audit then finds out whether anything was lost.
func prepare(opts badger.Options) error {
	entries, err := vfs.OS.List(opts.Dir)
	if err != nil {
		return err
	}
	for _, e := range entries {
		name, kind := filepath.Join(opts.Dir, e.Name), filepath.Ext(e.Name)
		switch {
		case kind == ".vlog", e.Name == "DISCARD", e.Name == badger.KeyRegistryFileName:
			err = os.Remove(name) // they hold nothing: no value is long enough, and none is encrypted
		case kind == ".mem" && e.Size <= walHeaderSize:
			err = os.Remove(name)
		case kind == ".mem":
			err = trim(name, validWAL)
		case e.Name == badger.ManifestFilename:
			err = trim(name, validManifest)
		}
		if err != nil {
			return err
		}
	}
	return checkTables(opts)
}

func trim(name string, valid func([]byte) int) error {
	data, err := vfs.ReadFile(vfs.OS, name, maxBadgerFile)
	if err != nil {
		return err
	}
	if end := valid(data); end < len(data) {
		return os.Truncate(name, int64(end))
	}
	return nil
}

// validWAL returns where the sound entries of a memtable's log end. An entry
// is two flag bytes, varints for the key length, value length and expiry, the
// key, the value and a CRC.
func validWAL(data []byte) int {
	end := walHeaderSize
	for {
		at := end + 2
		var fields [3]uint64
		for i := range fields {
			value, n := binary.Uvarint(data[min(at, len(data)):])
			if n <= 0 || value > maxBadgerFile {
				return end
			}
			fields[i], at = value, at+n
		}
		next := at + int(fields[0]+fields[1]) + crc32.Size
		if next > len(data) {
			return end
		}
		if _, ok := stripChecksum(data[end:next]); !ok {
			return end
		}
		end = next
	}
}

// validManifest returns where the sound frames (length, CRC, changes) end.
func validManifest(data []byte) int {
	end := manifestHeaderSize
	for end+8 <= len(data) {
		size, body := binary.BigEndian.Uint32(data[end:]), data[end+8:]
		if int64(size) > int64(len(body)) || crc32.Checksum(body[:size], castagnoli) != binary.BigEndian.Uint32(data[end+4:]) {
			break
		}
		end += 8 + int(size)
	}
	return end
}

// checkTables verifies the tables in use. Others are leftovers of a crash.
func checkTables(opts badger.Options) error {
	f, err := os.Open(filepath.Join(opts.Dir, badger.ManifestFilename))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	manifest, _, err := badger.ReplayManifestFile(f, opts.ExternalMagicVersion, opts)
	if err != nil {
		return fmt.Errorf("%s: %w", f.Name(), err)
	}
	for id := range manifest.Tables {
		name := table.NewFilename(id, opts.Dir)
		if err := checkTable(name); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return nil
}

func checkTable(name string) error {
	file, err := z.OpenMmapFile(name, os.O_RDONLY, 0)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close(-1) }()
	if !soundIndex(file.Data) {
		return errors.New("its index is damaged")
	}
	t, err := table.OpenTable(file, table.Options{})
	if err != nil {
		return err
	}
	return t.VerifyChecksum()
}

// soundIndex checks the end of a table: the index and its checksum, each
// followed by its length.
func soundIndex(data []byte) bool {
	last := func() []byte {
		end := len(data) - 4
		if end < 0 || int64(binary.BigEndian.Uint32(data[end:])) > int64(end) {
			return nil
		}
		start := end - int(binary.BigEndian.Uint32(data[end:]))
		field := data[start:end]
		data = data[:start]
		return field
	}
	var sum pb.Checksum
	encoded := last()
	index := last()
	return len(index) > 0 && proto.Unmarshal(encoded, &sum) == nil &&
		sum.Algo == pb.Checksum_CRC32C && sum.Sum == uint64(crc32.Checksum(index, castagnoli))
}
