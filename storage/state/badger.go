package state

import (
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dgraph-io/badger/v4"

	"ferry/storage/vfs"
)

// maxSettle bounds the wait for Badger's flush and compactions.
const maxSettle = 5 * time.Second

var errClosed = fmt.Errorf("state: %w", fs.ErrClosed)

type badgerDB struct {
	dir       string
	log       *slog.Logger
	free      func(dir string) (int64, error)
	db        *badger.DB
	allocated atomic.Int64

	writing sync.Mutex // held by Apply and Close; taken before mu
	failed  bool       // a transaction failed, so Badger's log may have a hole
	closed  bool

	// Badger unmaps its files under a read that outlives it. A sync.RWMutex
	// would deadlock a Get inside a Scan.
	mu      sync.Mutex // held, with writing, to change db
	readers int
}

// exclusively runs fn with no reader active. The caller holds s.writing.
func (s *badgerDB) exclusively(fn func() error) error {
	for s.mu.Lock(); s.readers > 0; s.mu.Lock() {
		s.mu.Unlock()
		time.Sleep(time.Millisecond)
	}
	defer s.mu.Unlock()
	return fn()
}

func (s *badgerDB) addReader(n int) *badger.DB {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.readers += n
	return s.db
}

func (s *badgerDB) view(fn func(*badger.Txn) error) error {
	db := s.addReader(1)
	defer s.addReader(-1)
	if db == nil {
		return errClosed
	}
	return db.View(fn)
}

func (s *badgerDB) Get(key string) (value []byte, err error) {
	err = s.view(func(txn *badger.Txn) error {
		entry, err := getRaw(txn, []byte(entryPrefix+key))
		if entry != nil {
			value, err = valueOf(txn, entry)
		}
		return err
	})
	return value, err
}

func (s *badgerDB) Scan(prefix string, fn func(string, []byte) error) error {
	return s.view(func(txn *badger.Txn) error {
		return scanRaw(txn, entryPrefix+prefix, func(key, entry []byte) error {
			value, err := valueOf(txn, entry)
			if err != nil {
				return err
			}
			return fn(string(key[len(entryPrefix):]), value)
		})
	})
}

func (s *badgerDB) Apply(ops []Op) error {
	size, err := checkOps(ops)
	if err != nil || len(ops) == 0 {
		return err
	}
	s.writing.Lock()
	defer s.writing.Unlock()
	if s.closed {
		return errClosed
	}
	if err := s.guard(size); err != nil {
		return err
	}
	if s.failed {
		if err := s.reopen(); err != nil {
			return err
		}
	}
	defer s.measure()
	return s.write(func(w *writer) error {
		for _, op := range ops {
			if err := w.apply(op); err != nil {
				return err
			}
		}
		return nil
	})
}

// reopen makes Badger write what it has in memory to a new table, since
// syncing its log again after a failure would prove nothing.
func (s *badgerDB) reopen() error {
	// Badger's Close never returns while the disk is failing, so try the disk first.
	if err := s.writeWitness(s.readWitness()); err != nil {
		return err
	}
	return s.exclusively(func() error {
		if s.db != nil {
			_ = s.db.Close() // the audit in open decides
			s.db = nil
		}
		err := s.open()
		s.failed = err != nil
		return err
	})
}

func (s *badgerDB) Allocated() int64 { return s.allocated.Load() }

func (s *badgerDB) Close() error {
	s.writing.Lock()
	defer s.writing.Unlock()
	if s.closed {
		return nil
	}
	s.closed = true
	err := s.exclusively(func() error {
		db := s.db
		s.db = nil
		// Closing writes a table. On a full or failing disk Badger is left as
		// a kill would leave it, idle and with everything synced.
		if db == nil || s.failed || s.guard(0) != nil {
			return nil
		}
		return db.Close()
	})
	s.measure()
	return err
}

// guard keeps Badger off a nearly full disk: it writes through sparse memory
// maps, where a lack of space is SIGBUS.
func (s *badgerDB) guard(size int64) error {
	free, err := s.free(s.dir)
	if err == nil && free < Headroom+size {
		return ErrNoSpace
	}
	return err
}

// settle waits for the work that a transaction starts in the background, so
// that it runs while the guard's answer is fresh and never piles up.
func (s *badgerDB) settle() {
	for start := time.Now(); s.busy() && time.Since(start) < maxSettle; {
		time.Sleep(5 * time.Millisecond)
	}
}

func (s *badgerDB) busy() bool {
	entries, _ := os.ReadDir(s.dir) // only the wait depends on it
	logs := 0
	for _, e := range entries {
		if filepath.Ext(e.Name()) == ".mem" {
			logs++
		}
	}
	return logs > 1 || slices.ContainsFunc(s.db.Levels(), func(l badger.LevelInfo) bool { return l.Score >= 1 })
}

// measure counts the folder, and makes private the files that Badger created
// with the umask.
func (s *badgerDB) measure() {
	var total int64
	for _, dir := range []string{s.dir, s.dir + asideSuffix} {
		entries, err := vfs.OS.List(dir)
		if err != nil {
			continue
		}
		total += 4096 // the folder itself
		for _, e := range entries {
			total += e.Allocated
			name := filepath.Join(dir, e.Name)
			if info, err := os.Lstat(name); err == nil && info.Mode().IsRegular() && info.Mode()&0o077 != 0 {
				_ = os.Chmod(name, 0o600) // the folder is private already
			}
		}
	}
	s.allocated.Store(total)
}

// badgerLog passes on Badger's complaints, at most one a minute.
type badgerLog struct {
	log  *slog.Logger
	mu   sync.Mutex
	last time.Time
}

func (l *badgerLog) Errorf(format string, args ...any) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.last.IsZero() || time.Since(l.last) >= time.Minute {
		l.last = time.Now()
		l.log.Warn("badger reported a problem", "detail", strings.TrimSpace(fmt.Sprintf(format, args...)))
	}
}

func (l *badgerLog) Warningf(format string, args ...any) { l.Errorf(format, args...) }
func (*badgerLog) Infof(string, ...any)                  {}
func (*badgerLog) Debugf(string, ...any)                 {}
