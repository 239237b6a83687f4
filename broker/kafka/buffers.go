package kafka

import (
	"math/bits"
	"sync"
)

// Buffers hold a power of two plus some slack, since limits on batches tend to
// lie just above one.
const (
	bufferSlack    = 1 << 10
	minBufferClass = 13
)

var bufferPools [32]sync.Pool

func bufferClass(size int) int {
	return max(minBufferClass, bits.Len(uint(max(size-bufferSlack, 1)-1)))
}

// bufferSize is the length of the buffer that getBuffer returns for size.
func bufferSize(size int) int { return 1<<bufferClass(size) + bufferSlack }

func getBuffer(size int) *[]byte {
	if b, ok := bufferPools[bufferClass(size)].Get().(*[]byte); ok {
		return b
	}
	b := make([]byte, bufferSize(size))
	return &b
}

func putBuffer(b *[]byte) { bufferPools[bufferClass(len(*b))].Put(b) }
