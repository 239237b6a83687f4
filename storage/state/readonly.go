package state

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"strings"
	"syscall"

	"ferry/storage/vfs"
)

// OpenReadOnly loads a state folder into memory by way of a temporary copy,
// since Badger must write to recover from a crash. A missing folder is an
// empty one, and a damaged one is ErrDamaged.
func OpenReadOnly(dir string) (DB, error) {
	values, err := loadCopy(dir, "")
	if mentions(err, syscall.ENOSPC, syscall.EDQUOT, syscall.EROFS) {
		if inMemory, retry := loadCopy(dir, "/dev/shm"); retry == nil {
			values, err = inMemory, nil
		}
	}
	if err != nil {
		return nil, fmt.Errorf("read state in %s: %w", dir, err)
	}
	return readOnlyOf(values), nil
}

func readOnlyOf(values map[string][]byte) DB {
	db := readOnly{new(seamDB)}
	db.values.Store(&values)
	return db
}

type readOnly struct{ *seamDB }

func (readOnly) Apply([]Op) error { return errors.New("the state was opened read-only") }

func loadCopy(dir, tempRoot string) (values map[string][]byte, err error) {
	if _, err := os.Stat(dir); errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	temp, err := os.MkdirTemp(tempRoot, "ferry-state-")
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(temp)) }()
	s := &badgerDB{dir: temp, log: slog.New(slog.DiscardHandler), free: vfs.OS.Free}
	if err = os.CopyFS(temp, os.DirFS(dir)); err == nil {
		err = s.open()
	}
	if isDamage(err) {
		return nil, fmt.Errorf("%w: %s", ErrDamaged, strings.ReplaceAll(err.Error(), temp, dir))
	}
	if err != nil {
		return nil, err
	}
	values = map[string][]byte{}
	err = s.Scan("", func(key string, value []byte) error {
		values[key] = bytes.Clone(value)
		return nil
	})
	return values, errors.Join(err, s.Close())
}
