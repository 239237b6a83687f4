package replica

import (
	"cmp"
	"encoding/binary"
	"errors"

	"ferry/broker"
	"ferry/broker/cluster/control"
)

// fetch says where a follower's logs stand, and asks for what follows. It
// replaces the follower's earlier ones, and gets one answer.
type fetch struct {
	number number
	wants  []want
}

// number names a fetch, and orders all those of a node, whichever stream or process brings them.
type number struct{ run, serial uint64 }

func (n number) after(other number) bool {
	return cmp.Or(cmp.Compare(n.run, other.run), cmp.Compare(n.serial, other.serial)) > 0
}

type want struct {
	id    control.PartitionID
	epoch int32
	broker.Position
}

// answer has news for some of a fetch's partitions. One to no fetch only hurries.
type answer struct {
	to number
	// hurry says that somebody is blocked until the follower has synced.
	hurry bool
	items []item
	// troubled, which is not sent, says that some log could not be read.
	troubled bool
}

// idle says that the answer is a mere heartbeat, after which buffers are given up.
func (a *answer) idle() bool { return a.to != number{} && len(a.items) == 0 }

// item has a cut, or else an extract.
type item struct {
	want int // which of the fetch's
	cut  *broker.Cut
	broker.Extract
}

var errMalformed = errors.New("malformed replication message: do all nodes run the same release?")

// Both messages are signed varints, and lengths followed by that many bytes.
func appendNumbers(dst []byte, numbers ...int64) []byte {
	for _, n := range numbers {
		dst = binary.AppendVarint(dst, n)
	}
	return dst
}

func bit(set bool) int64 {
	if set {
		return 1
	}
	return 0
}

func (f *fetch) encode(dst []byte) []byte {
	dst = appendNumbers(dst, int64(f.number.run), int64(f.number.serial))
	for _, w := range f.wants {
		dst = appendNumbers(append(dst, w.id.Topic[:]...),
			int64(w.id.Index), int64(w.epoch), w.Start, w.HighWatermark, w.End, int64(w.LastEpoch), w.DamagedAt)
	}
	return dst
}

func decodeFetch(frame []byte) (*fetch, error) {
	r := reader{rest: frame}
	f := &fetch{number: number{uint64(r.number()), uint64(r.number())}}
	for len(r.rest) > 0 {
		var w want
		copy(w.id.Topic[:], r.take(int64(len(w.id.Topic))))
		w.id.Index, w.epoch = int32(r.number()), int32(r.number())
		w.Start, w.HighWatermark, w.End = r.offset(), r.offset(), r.offset()
		w.LastEpoch, w.DamagedAt = int32(r.number()), r.number()
		f.wants = append(f.wants, w)
	}
	return f, r.err
}

// encode returns the parts of a frame: all else first, so that the batches need no copy.
func (a *answer) encode() [][]byte {
	parts := [][]byte{nil}
	head := appendNumbers(nil, int64(a.to.run), int64(a.to.serial), bit(a.hurry), int64(len(a.items)))
	for _, it := range a.items {
		if head = appendNumbers(head, int64(it.want), bit(it.cut != nil)); it.cut != nil {
			head = appendNumbers(head, int64(it.cut.Epoch), it.cut.End)
			continue
		}
		head = appendNumbers(head, it.Start, it.HighWatermark, it.End, int64(len(it.Batches)), int64(len(it.History)))
		head = appendNumbers(append(head, it.History...), int64(len(it.Producers)))
		head, parts = append(head, it.Producers...), append(parts, it.Batches)
	}
	parts[0] = head
	return parts
}

// decodeAnswer leaves From to whoever has the fetch. The answer points into frame.
func decodeAnswer(frame []byte) (*answer, error) {
	r := reader{rest: frame}
	a := &answer{to: number{uint64(r.number()), uint64(r.number())}, hurry: r.number() != 0}
	var sizes []int64
	for left := r.number(); left > 0 && r.err == nil; left-- {
		it, size := item{want: int(r.offset())}, int64(0)
		if r.number() != 0 {
			it.cut = &broker.Cut{Epoch: int32(r.number()), End: r.offset()}
		} else {
			it.Start, it.HighWatermark, it.End, size = r.offset(), r.offset(), r.offset(), r.offset()
			it.History = r.take(r.offset())
			it.Producers = r.take(r.offset())
		}
		a.items, sizes = append(a.items, it), append(sizes, size)
	}
	for i, size := range sizes {
		a.items[i].Batches = r.take(size)
	}
	if len(r.rest) > 0 {
		r.fail()
	}
	return a, r.err
}

type reader struct {
	rest []byte
	err  error
}

func (r *reader) fail() { r.rest, r.err = nil, errMalformed }

func (r *reader) number() int64 {
	n, size := binary.Varint(r.rest)
	if size <= 0 {
		r.fail()
		return 0
	}
	r.rest = r.rest[size:]
	return n
}

// offset reads a number that is never negative.
func (r *reader) offset() int64 {
	n := r.number()
	if n < 0 {
		r.fail()
		return 0
	}
	return n
}

func (r *reader) take(n int64) []byte {
	if n > int64(len(r.rest)) {
		r.fail()
		return nil
	}
	taken := r.rest[:n:n]
	r.rest = r.rest[n:]
	return taken
}
