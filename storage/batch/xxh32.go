package batch

import "math/bits"

const (
	xxhPrime1 uint32 = 2654435761
	xxhPrime2 uint32 = 2246822519
	xxhPrime3 uint32 = 3266489917
	xxhPrime4 uint32 = 668265263
	xxhPrime5 uint32 = 374761393
	xxhStripe        = 16
)

// xxh32 is the checksum of LZ4 frames (XXH32, seed 0), which the lz4 library
// does not export. The zero value is ready for use.
type xxh32 struct {
	lanes   [4]uint32
	tail    [xxhStripe]byte
	tailLen int
	stripes int
}

func sumXXH32(p []byte) uint32 {
	var h xxh32
	h.write(p)
	return h.sum()
}

func (h *xxh32) write(p []byte) {
	if h.tailLen > 0 {
		n := copy(h.tail[h.tailLen:], p)
		if h.tailLen += n; h.tailLen < xxhStripe {
			return
		}
		h.mix(h.tail[:])
		p = p[n:]
	}
	for ; len(p) >= xxhStripe; p = p[xxhStripe:] {
		h.mix(p)
	}
	h.tailLen = copy(h.tail[:], p)
}

func (h *xxh32) mix(stripe []byte) {
	if h.stripes == 0 {
		prime1 := xxhPrime1 // a variable, so that the sums may wrap
		h.lanes = [4]uint32{prime1 + xxhPrime2, xxhPrime2, 0, -prime1}
	}
	h.stripes++
	for i := range h.lanes {
		h.lanes[i] = bits.RotateLeft32(h.lanes[i]+littleEndian.Uint32(stripe[4*i:])*xxhPrime2, 13) * xxhPrime1
	}
}

func (h *xxh32) sum() uint32 {
	sum := xxhPrime5
	if h.stripes > 0 {
		sum = bits.RotateLeft32(h.lanes[0], 1) + bits.RotateLeft32(h.lanes[1], 7) +
			bits.RotateLeft32(h.lanes[2], 12) + bits.RotateLeft32(h.lanes[3], 18)
	}
	sum += uint32(h.stripes*xxhStripe + h.tailLen)
	tail := h.tail[:h.tailLen]
	for ; len(tail) >= 4; tail = tail[4:] {
		sum = bits.RotateLeft32(sum+littleEndian.Uint32(tail)*xxhPrime3, 17) * xxhPrime4
	}
	for _, c := range tail {
		sum = bits.RotateLeft32(sum+uint32(c)*xxhPrime5, 11) * xxhPrime1
	}
	sum = (sum ^ sum>>15) * xxhPrime2
	sum = (sum ^ sum>>13) * xxhPrime3
	return sum ^ sum>>16
}
