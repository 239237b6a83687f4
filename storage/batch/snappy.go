package batch

import (
	"bytes"
	"errors"
	"fmt"
	"io"

	"github.com/klauspost/compress/snappy"
)

// Snappy comes as one raw block or, from Java, in xerial's framing: a magic
// number, two versions, and blocks that each follow their length.
const (
	xerialMagic     = "\x82SNAPPY\x00"
	xerialHeader    = xerialMagic + "\x00\x00\x00\x01\x00\x00\x00\x01"
	xerialBlockSize = 32 << 10
	// maxSnappyRatio follows from the format: three bytes copy at most 64.
	maxSnappyRatio = 22
)

func (d *decoder) openSnappy(maxRecord int) error {
	d.maxSnappyBlock = max(maxWindow, min(maxRecord, maxDecompressed)+chunkSize)
	d.xerial = bytes.HasPrefix(d.src, []byte(xerialMagic))
	if !d.xerial {
		return nil
	}
	_, err := d.take(uint32(len(xerialHeader)))
	return err
}

// take consumes n bytes of input.
func (d *decoder) take(n uint32) ([]byte, error) {
	if uint64(n) > uint64(len(d.src)) {
		return nil, io.ErrUnexpectedEOF
	}
	taken := d.src[:n]
	d.src = d.src[n:]
	return taken, nil
}

func (d *decoder) nextSnappy() ([]byte, error) {
	length := uint32(len(d.src))
	if d.xerial {
		prefix, err := d.take(4)
		if err != nil {
			return nil, err
		}
		length = bigEndian.Uint32(prefix)
	}
	block, err := d.take(length)
	if err != nil {
		return nil, err
	}
	size, err := snappy.DecodedLen(block)
	switch {
	case err != nil:
		return nil, err
	case size/maxSnappyRatio > len(block):
		return nil, errors.New("a block announces more than it can hold")
	case size > d.maxSnappyBlock:
		return nil, fmt.Errorf("%w: a snappy block of %d bytes, the limit is %d", ErrTooLarge, size, d.maxSnappyBlock)
	}
	if err := d.afford(size); err != nil {
		return nil, err
	}
	// The lenient decoder takes extensions that consumers could not read.
	return snappy.DecodeStrict(d.buffer(size), block)
}

// xerialWriter writes the framing that every client reads.
type xerialWriter struct {
	out            io.Writer
	plain, encoded []byte
}

func (w *xerialWriter) reset(out io.Writer) error {
	if w.plain == nil {
		w.plain = make([]byte, 0, xerialBlockSize)
		w.encoded = make([]byte, 4+snappy.MaxEncodedLen(xerialBlockSize))
	}
	w.out, w.plain = out, w.plain[:0]
	_, err := io.WriteString(out, xerialHeader)
	return err
}

func (w *xerialWriter) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		n := min(len(rest), xerialBlockSize-len(w.plain))
		w.plain, rest = append(w.plain, rest[:n]...), rest[n:]
		if len(w.plain) == xerialBlockSize {
			if err := w.flush(); err != nil {
				return 0, err
			}
		}
	}
	return len(p), nil
}

func (w *xerialWriter) flush() error {
	if len(w.plain) == 0 {
		return nil
	}
	block := snappy.Encode(w.encoded[4:], w.plain)
	w.plain = w.plain[:0]
	bigEndian.PutUint32(w.encoded, uint32(len(block)))
	_, err := w.out.Write(w.encoded[:4+len(block)])
	return err
}

func (w *xerialWriter) Close() error { return w.flush() }
