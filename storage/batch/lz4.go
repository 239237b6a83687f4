package batch

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/pierrec/lz4/v4"
)

// The frame is parsed here because the library's reader allocates twice the
// declared block size, and Go clients declare 4 MiB however little they send.
const (
	lz4Magic = 0x184d2204

	lz4Version         = 0x40
	lz4Independent     = 0x20
	lz4BlockChecksum   = 0x10
	lz4ContentSize     = 0x08
	lz4ContentChecksum = 0x04
	lz4Optional        = lz4BlockChecksum | lz4ContentSize | lz4ContentChecksum

	lz4Stored = 1 << 31 // in a block's length: it is not compressed
)

var (
	littleEndian   = binary.LittleEndian
	errLZ4Checksum = errors.New("wrong checksum")
)

type lz4Frame struct {
	flags       byte
	maxBlock    int
	contentSize uint64
	content     xxh32
}

func (d *decoder) openLZ4() error {
	descriptor := d.src
	head, err := d.take(6)
	if err != nil {
		return err
	}
	flags, sizeCode := head[4], head[5]>>4
	switch {
	case littleEndian.Uint32(head) != lz4Magic:
		return errors.New("not a frame")
	case flags&lz4Independent == 0:
		return errors.New("linked blocks, which Java consumers cannot read")
	case flags&^lz4Optional != lz4Version|lz4Independent, head[5]&0x8f != 0, sizeCode < 4:
		return fmt.Errorf("unsupported frame descriptor %x", head[4:])
	}
	d.lz4 = lz4Frame{flags: flags, maxBlock: 1 << (8 + 2*sizeCode)}
	if flags&lz4ContentSize != 0 {
		size, err := d.take(8)
		if err != nil {
			return err
		}
		d.lz4.contentSize = littleEndian.Uint64(size)
	}
	descriptor = descriptor[4 : len(descriptor)-len(d.src)]
	if len(d.src) < 5 {
		return errors.New("no end mark")
	}
	if d.src[0] != byte(sumXXH32(descriptor)>>8) {
		return errLZ4Checksum
	}
	d.src = d.src[1:]
	return nil
}

func (d *decoder) nextLZ4() ([]byte, error) {
	word, err := d.takeWord()
	if err != nil {
		return nil, err
	}
	if word == 0 {
		return nil, d.endLZ4()
	}
	block, err := d.take(word &^ lz4Stored)
	if err != nil {
		return nil, err
	}
	if len(block) > d.lz4.maxBlock {
		return nil, errors.New("a block exceeds the declared size")
	}
	if d.lz4.flags&lz4BlockChecksum != 0 {
		if sum, err := d.takeWord(); err != nil || sum != sumXXH32(block) {
			return nil, errLZ4Checksum
		}
	}
	if len(d.src) == 0 {
		return nil, errors.New("no end mark")
	}
	if word&lz4Stored == 0 {
		if block, err = d.inflateLZ4(block); err != nil {
			return nil, err
		}
	}
	if d.lz4.flags&lz4ContentChecksum != 0 {
		d.lz4.content.write(block)
	}
	return block, nil
}

// inflateLZ4 tries ever larger buffers, since a block does not state its size.
func (d *decoder) inflateLZ4(block []byte) ([]byte, error) {
	for size := chunkSize; ; size = min(4*len(d.block), d.lz4.maxBlock) {
		if err := d.afford(size); err != nil {
			return nil, err
		}
		buf := d.buffer(size)
		buf = buf[:min(len(buf), d.lz4.maxBlock)]
		n, err := lz4.UncompressBlock(block, buf)
		if err == nil {
			return buf[:n], nil
		}
		if len(buf) == d.lz4.maxBlock {
			return nil, err
		}
	}
}

func (d *decoder) endLZ4() error {
	if d.lz4.flags&lz4ContentChecksum != 0 {
		if sum, err := d.takeWord(); err != nil || sum != d.lz4.content.sum() {
			return errLZ4Checksum
		}
	}
	if d.lz4.contentSize != 0 && d.lz4.contentSize != uint64(d.total) {
		return errors.New("wrong content size")
	}
	if len(d.src) > 0 {
		return errors.New("bytes after the frame")
	}
	return nil
}

func (d *decoder) takeWord() (uint32, error) {
	word, err := d.take(4)
	if err != nil {
		return 0, err
	}
	return littleEndian.Uint32(word), nil
}
