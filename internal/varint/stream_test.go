package varint

import (
	"errors"
	"io"
	"strings"
	"testing"
)

func TestReadStopsAtItsBound(t *testing.T) {
	for _, c := range []struct {
		stream string
		want   uint64
		err    error
		left   int
	}{
		{"\x00rest", 0, nil, 4},
		{"\xac\x02", 300, nil, 0},
		{"\xff\xff\xff\x7f", 1<<28 - 1, nil, 0},
		{"\x80\x80\x80\x80\x00", 0, ErrTooLong, 1},
		{"\x80", 0, io.EOF, 0},
	} {
		stream := strings.NewReader(c.stream)
		if n, err := Read(stream, 4); n != c.want || !errors.Is(err, c.err) || stream.Len() != c.left {
			t.Errorf("%q: read %d and left %d bytes: %v", c.stream, n, stream.Len(), err)
		}
	}
}
