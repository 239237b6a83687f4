package mirror

import (
	"cmp"
	"encoding/binary"
	"errors"
	"math"
)

// intent is what a flight must remember across a crash: which local records it carries, which of
// them upstream still lacks, and under what identity those may already have been sent.
type intent struct {
	destination uint64 // see route.destination
	partitions  int32  // upstream's count when the records were placed
	spans       []span
	parts       []*part // records that belong to no part here have been delivered
}

// span is a range of one local partition; to is exclusive.
type span struct {
	partition int32
	from, to  int64
}

// cursor is a place in a flight's records, which run through its spans in order.
type cursor struct {
	span   int
	offset int64
}

var (
	flightStart = cursor{}
	flightEnd   = cursor{span: math.MaxInt32}
)

func (c cursor) before(other cursor) bool {
	return cmp.Or(cmp.Compare(c.span, other.span), cmp.Compare(c.offset, other.offset)) < 0
}

// part is a flight's records for one upstream partition.
type part struct {
	partition int32
	from      cursor   // those before it are delivered or set aside
	attempt   *attempt // nil: none of the rest has been sent

	limit  int32 // while a bad record is being hunted, the most records in a batch
	poison error // why upstream will never take the first record
	kept   bool  // that record is among the dead letters
}

// attempt binds a part's next records to sequence numbers, for good: Kafka compares sequences and
// never content, so other records under the same numbers would be dropped as repeats.
//
// To shrink, an attempt sends only its first records, from the same first sequence. Upstream takes
// one size and answers any other with a sequence error, so shrinking cannot leave two copies.
type attempt struct {
	identity
	end      cursor
	count    int32
	checksum uint32 // of the GUIDs
	halvings uint8  // how often the batch that is sent has been halved
	larger   uint32 // a bit for each smaller number of halvings at which upstream may have the batch
	growing  bool   // upstream has another size than one that was sent, so the larger ones are being tried
	stamp    stamp
	mark     int64 // a stored copy is at or after this upstream offset

	doubt
}

type identity struct {
	producer int64 // noProducer without idempotence
	epoch    int16
	sequence int32
}

const noProducer = -1

// piece is how many of the attempt's records are sent.
func (a *attempt) piece() int32 { return max(1, a.count>>a.halvings) }

// The stored form is the version, the destination, and varints:
//
//	partitions, count of spans, {partition, from, length}, count of parts, {partition, flags, ...}
//
// The flags of a part say which of its fields follow; the usual part is about 30 bytes.
const intentVersion = 1

const (
	hasFrom     = 1 << iota // cursor
	hasAttempt              // sequence, count, mark, and 4 bytes of checksum
	hasEnd                  // cursor
	hasProducer             // id and time; otherwise those of the previous attempt
	hasRetries              // epoch, halvings, larger sizes, timestamp level; otherwise zero
	isGrowing
)

var errBadIntent = errors.New("the stored intent is unreadable")

func (in *intent) encode() []byte {
	out := binary.BigEndian.AppendUint64([]byte{intentVersion}, in.destination)
	out = appendInts(out, int64(in.partitions), int64(len(in.spans)))
	for _, s := range in.spans {
		out = appendInts(out, int64(s.partition), s.from, s.to-s.from)
	}
	out = appendInts(out, int64(len(in.parts)))
	var previous attempt
	for _, p := range in.parts {
		flags := p.flags(&previous)
		out = appendInts(out, int64(p.partition), flags)
		if flags&hasFrom != 0 {
			out = appendInts(out, int64(p.from.span), p.from.offset)
		}
		if p.attempt != nil {
			out, previous = p.attempt.encode(out, flags), *p.attempt
		}
	}
	return out
}

func (p *part) flags(previous *attempt) (flags int64) {
	set := func(flag int64, when bool) {
		if when {
			flags |= flag
		}
	}
	set(hasFrom, p.from != flightStart)
	if a := p.attempt; a != nil {
		flags |= hasAttempt
		set(hasEnd, a.end != flightEnd)
		set(hasProducer, a.producer != previous.producer || a.stamp.now != previous.stamp.now)
		set(hasRetries, a.epoch != 0 || a.halvings != 0 || a.stamp.level != 0)
		set(isGrowing, a.growing)
	}
	return flags
}

func (a *attempt) encode(out []byte, flags int64) []byte {
	out = appendInts(out, int64(a.sequence), int64(a.count), a.mark)
	out = binary.BigEndian.AppendUint32(out, a.checksum)
	if flags&hasEnd != 0 {
		out = appendInts(out, int64(a.end.span), a.end.offset)
	}
	if flags&hasProducer != 0 {
		out = appendInts(out, a.producer, a.stamp.now)
	}
	if flags&hasRetries != 0 {
		out = appendInts(out, int64(a.epoch), int64(a.halvings), int64(a.larger), int64(a.stamp.level))
	}
	return out
}

func appendInts(out []byte, values ...int64) []byte {
	for _, v := range values {
		out = binary.AppendVarint(out, v)
	}
	return out
}

func decodeIntent(data []byte) (intent, error) {
	d := decoder{data: data}
	if d.fixed(1)[0] != intentVersion {
		return intent{}, errBadIntent
	}
	in := intent{destination: binary.BigEndian.Uint64(d.fixed(8)), partitions: int32(d.within(1, math.MaxInt32))}
	for n := d.within(1, math.MaxInt32); n > 0 && !d.bad; n-- {
		s := span{partition: int32(d.within(0, math.MaxInt32)), from: d.within(0, math.MaxInt64)}
		s.to = s.from + d.within(0, math.MaxInt64-s.from)
		in.spans = append(in.spans, s)
	}
	var previous attempt
	for n := d.within(1, maxParts); n > 0 && !d.bad; n-- {
		p := &part{partition: int32(d.within(0, int64(in.partitions)-1))}
		flags := d.within(0, isGrowing<<1-1)
		if flags&hasFrom != 0 {
			p.from = d.cursor(len(in.spans))
		}
		if flags&hasAttempt != 0 {
			p.attempt = d.attempt(flags, &previous, len(in.spans))
			previous = *p.attempt
		}
		in.parts = append(in.parts, p)
	}
	if d.bad || len(d.data) > 0 {
		return intent{}, errBadIntent
	}
	return in, nil
}

// decoder reads stored fields and remembers whether any was missing or out of range.
type decoder struct {
	data []byte
	bad  bool
}

func (d *decoder) fixed(n int) []byte {
	if len(d.data) < n {
		d.bad = true
		return make([]byte, n)
	}
	field := d.data[:n]
	d.data = d.data[n:]
	return field
}

func (d *decoder) within(least, most int64) int64 {
	v, n := binary.Varint(d.data)
	if n <= 0 || v < least || v > most {
		d.bad = true
		return least
	}
	d.data = d.data[n:]
	return v
}

func (d *decoder) cursor(spans int) cursor {
	return cursor{span: int(d.within(0, int64(spans)-1)), offset: d.within(0, math.MaxInt64)}
}

func (d *decoder) attempt(flags int64, previous *attempt, spans int) *attempt {
	a := &attempt{end: flightEnd, growing: flags&isGrowing != 0}
	a.sequence = int32(d.within(-1, math.MaxInt32))
	a.count = int32(d.within(1, math.MaxInt32))
	a.mark = d.within(0, math.MaxInt64)
	a.checksum = binary.BigEndian.Uint32(d.fixed(4))
	if flags&hasEnd != 0 {
		a.end = d.cursor(spans)
	}
	a.producer, a.stamp.now = previous.producer, previous.stamp.now
	if flags&hasProducer != 0 {
		a.producer, a.stamp.now = d.within(noProducer, math.MaxInt64), d.within(math.MinInt64, math.MaxInt64)
	}
	if flags&hasRetries != 0 {
		a.epoch = int16(d.within(-1, math.MaxInt16))
		a.halvings = uint8(d.within(0, 31))
		a.larger = uint32(d.within(0, 1<<a.halvings-1))
		a.stamp.level = stampLevel(d.within(0, int64(stampNone)))
	}
	return a
}
