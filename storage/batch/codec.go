package batch

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"
)

// Codec is a compression format, numbered as in a batch's attributes.
type Codec int8

// The codecs that Kafka defines.
const (
	None Codec = iota
	Gzip
	Snappy
	LZ4
	Zstd
)

var codecNames = []string{"none", "gzip", "snappy", "lz4", "zstd"}

// String returns Kafka's name for the codec.
func (c Codec) String() string {
	if c < None || c > Zstd {
		return fmt.Sprintf("codec %d", int8(c))
	}
	return codecNames[c]
}

// ParseCodec is the inverse of String.
func ParseCodec(name string) (Codec, error) {
	if i := slices.Index(codecNames, name); i >= 0 {
		return Codec(i), nil
	}
	return None, fmt.Errorf("%w %q: use one of %s", ErrCodec, name, strings.Join(codecNames, ", "))
}

// coderIdleTime is how long an unused coder keeps its tables and buffers.
const coderIdleTime = 10 * time.Second

// Whoever needs both takes the decoder first.
var (
	decoders = newShared[decoder]()
	encoders = newShared[encoder]()
)

// shared lends one value to one caller at a time, and forgets it when idle.
type shared[T any] struct {
	mu    sync.Mutex
	value *T
	idle  *time.Timer
}

func newShared[T any]() *shared[T] {
	s := new(shared[T])
	// Made here rather than on first use, which might tie it to a test's fake time.
	s.idle = time.AfterFunc(coderIdleTime, s.forget)
	s.idle.Stop()
	return s
}

func (s *shared[T]) acquire() *T {
	s.mu.Lock()
	if s.value == nil {
		s.value = new(T)
	}
	return s.value
}

func (s *shared[T]) release() {
	s.idle.Reset(coderIdleTime)
	s.mu.Unlock()
}

func (s *shared[T]) forget() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.value = nil
}
