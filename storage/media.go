package storage

import (
	"errors"
	"io"
	"syscall"
	"time"

	"ferry/storage/vfs"
)

const sectorSize = 512

func isMediaError(err error) bool {
	return errors.Is(err, syscall.EIO) || errors.Is(err, syscall.EBADMSG)
}

// readPadded reads what lies beyond the file's end as zeros.
func readPadded(f io.ReaderAt, buf []byte, pos int64) error {
	n, err := f.ReadAt(buf, pos)
	clear(buf[n:])
	return ignoreEOF(err)
}

// readPages is readPadded a page at a time, with zeros for those that the
// medium cannot return. It says whether there were any.
func readPages(f io.ReaderAt, buf []byte, pos int64) (bad bool, err error) {
	for done := 0; done < len(buf); {
		page := buf[done:min(len(buf), int(roundUp(pos+int64(done)+1)-pos))]
		if err := readPadded(f, page, pos+int64(done)); isMediaError(err) {
			clear(page)
			bad = true
		} else if err != nil {
			return bad, err
		}
		done += len(page)
	}
	return bad, nil
}

// patientFile lets recovery get past a bad sector, which would otherwise fail
// every start. It is for one reader at a time.
type patientFile struct {
	vfs.File
	gaveUp bool // some page was taken for zeros
}

// ReadAt first waits a few seconds for the fault to pass: giving up loses records.
func (f *patientFile) ReadAt(buf []byte, pos int64) (int, error) {
	n, err := f.File.ReadAt(buf, pos)
	for pause := firstRetry; isMediaError(err) && !f.gaveUp && pause < lastRetry; pause *= 2 {
		time.Sleep(pause)
		n, err = f.File.ReadAt(buf, pos)
	}
	if !isMediaError(err) {
		return n, err
	}
	bad, err := readPages(f.File, buf, pos)
	f.gaveUp = f.gaveUp || bad
	return len(buf), err
}
