package storage

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"time"
)

// The journal is two pre-zeroed files used in turn. Each holds one generation:
// a header page, then commits that each start on a new page, so that a torn
// write never touches an earlier commit. Header and commits begin alike:
//
//	0   CRC-32C of all that follows, to the end of the frames
//	4   length of the frames (none in the header)
//	8   generation
//	16  salt, random for each generation
//	24  uptime in nanoseconds
//	32  frames
//
// The salt tells this generation's commits from stale ones in the recycled
// file, and from payloads that look like commits.
const (
	stampSize = 32

	// damageLookahead is how far replay looks beyond an unreadable commit for
	// a later one, which proves damage rather than a torn end.
	damageLookahead = 4 << 20
)

type stamp struct {
	length     uint32
	generation uint64
	salt       uint64
	uptime     time.Duration
}

func readStamp(b []byte) stamp {
	return stamp{
		length:     binary.BigEndian.Uint32(b[4:]),
		generation: binary.BigEndian.Uint64(b[8:]),
		salt:       binary.BigEndian.Uint64(b[16:]),
		uptime:     time.Duration(binary.BigEndian.Uint64(b[24:])),
	}
}

func stampHolds(commit []byte) bool {
	return readStamp(commit).generation > 0 && binary.BigEndian.Uint32(commit) == crc32.Checksum(commit[4:], castagnoli)
}

// journalFile is one half of the journal. The committer owns the active half
// and the checkpoint the other; they trade under Store.mu.
type journalFile struct {
	name       string
	file       *patientFile
	size       int64
	generation uint64 // zero while the file has no valid header
	salt       uint64
	end        int64 // where the next commit goes
	lastCommit int64 // where the last one that replay found starts
}

type journal struct {
	active, spare *journalFile
	halfBytes     int64 // the size that a half is given when it is free
}

func (j *journal) close() error {
	var errs []error
	for _, half := range []*journalFile{j.active, j.spare} {
		if half != nil {
			errs = append(errs, half.file.Close())
		}
	}
	return errors.Join(errs...)
}

// excess is what the halves still take beyond their size.
func (j *journal) excess() int64 {
	return max(0, j.active.size-j.halfBytes) + max(0, j.spare.size-j.halfBytes)
}

func (f *journalFile) empty() bool { return f.end == pageSize }
func (f *journalFile) room() int64 { return f.size - f.end }

// stampCommit fills in the first stampSize bytes of commit and pads it to whole pages.
func stampCommit(commit []byte, st stamp) []byte {
	binary.BigEndian.PutUint32(commit[4:], uint32(len(commit)-stampSize))
	binary.BigEndian.PutUint64(commit[8:], st.generation)
	binary.BigEndian.PutUint64(commit[16:], st.salt)
	binary.BigEndian.PutUint64(commit[24:], uint64(st.uptime))
	binary.BigEndian.PutUint32(commit, crc32.Checksum(commit[4:], castagnoli))
	return append(commit, make([]byte, roundUp(int64(len(commit)))-int64(len(commit)))...)
}

// write makes pages durable at pos. After a failed sync Linux may have dropped
// them, so every attempt writes them again.
func (f *journalFile) write(pages []byte, pos int64) error {
	if _, err := f.file.WriteAt(pages, pos); err != nil {
		return err
	}
	return f.file.Sync()
}

// reset empties the file for a new generation, and gives it the wanted size if it can.
func (f *journalFile) reset(generation uint64, size int64, uptime time.Duration) error {
	var random [8]byte
	_, _ = rand.Read(random[:]) // never fails
	st := stamp{generation: generation, salt: binary.BigEndian.Uint64(random[:]), uptime: uptime}
	if err := f.write(stampCommit(make([]byte, stampSize), st), 0); err != nil {
		return err
	}
	f.generation, f.salt, f.end = generation, st.salt, pageSize
	if err := f.resize(size); err != nil && f.size < min(size, minJournalBytes) {
		return err
	}
	return nil
}

// resize grows the file with real zeros: a sync into blocks that were merely
// reserved would also have to write the file system's own journal.
func (f *journalFile) resize(size int64) error {
	if f.size > size {
		if err := f.file.Truncate(size); err != nil {
			return err
		}
		f.size = size
	}
	if f.size == size {
		return nil
	}
	// Page by page, so that the kernel caches the file in single pages and a
	// small commit later dirties no more than it writes.
	var zeros [pageSize]byte
	for pos := max(f.size, pageSize); pos < size; pos += pageSize {
		if _, err := f.file.WriteAt(zeros[:], pos); err != nil {
			return errors.Join(err, f.file.Truncate(max(f.size, pageSize)))
		}
	}
	if err := f.file.Sync(); err != nil {
		return err
	}
	f.size = size
	return nil
}

// journalReader reads commits through one reused buffer.
type journalReader struct {
	f   *journalFile
	buf []byte
}

// commitAt returns the whole, checked commit at pos, or nil. A non-zero salt must match.
func (r *journalReader) commitAt(pos int64, salt uint64) ([]byte, error) {
	var head [stampSize]byte
	if _, err := r.f.file.ReadAt(head[:], pos); err != nil {
		return nil, ignoreEOF(err)
	}
	st := readStamp(head[:])
	size := stampSize + int64(st.length)
	if (salt != 0 && st.salt != salt) || pos+size > r.f.size {
		return nil, nil
	}
	if int64(cap(r.buf)) < size {
		r.buf = make([]byte, size)
	}
	commit := r.buf[:size]
	if _, err := r.f.file.ReadAt(commit, pos); err != nil {
		return nil, ignoreEOF(err)
	}
	if !stampHolds(commit) {
		return nil, nil
	}
	return commit, nil
}

// replay hands fn each valid commit before limit, in order. It returns where
// the last one ends and how many unreadable stretches lie before that.
func (f *journalFile) replay(limit int64, fn func(st stamp, frames []byte) error) (end int64, damaged int, err error) {
	r := journalReader{f: f}
	end = pageSize
	for pos := end; pos < limit && pos <= end+damageLookahead; {
		commit, err := r.commitAt(pos, f.salt)
		if err != nil {
			return 0, 0, err
		}
		if commit == nil {
			pos += pageSize
			continue
		}
		if pos > end {
			damaged++
		}
		if err := fn(readStamp(commit), commit[stampSize:]); err != nil {
			return 0, 0, err
		}
		f.lastCommit = pos
		pos += roundUp(int64(len(commit)))
		end = pos
	}
	return end, damaged, nil
}

func ignoreEOF(err error) error {
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}
