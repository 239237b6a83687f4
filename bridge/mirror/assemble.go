package mirror

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"math"
	"sync"

	"ferry/broker"
	"ferry/storage/batch"
)

// maxParts bounds the upstream partitions of one flight, and with them its intent.
const maxParts = 512

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)

	errEnough    = errors.New("the assembly is full")
	errNoRoom    = errors.New("the assembly needs more memory")
	errEntangled = errors.New("a record is not in the partition that its key hashes to")
)

// load is a part's next batch.
type load struct {
	part    *part
	builder batch.Builder
	payload batch.Batch // compressed, and not yet sealed with its producer

	take     int32  // the most records for the batch
	taken    int32  // how many it has
	after    cursor // just past the last of them
	seen     int32  // records of the attempt that the log still has
	checksum uint32 // of their GUIDs
	closed   bool
	stamp    stamp
	raw      int // bytes before compression
	wire     int // and after
	newest   int64
}

// assembly reads a flight's records from the log and builds a batch for each of its parts.
// Every send goes through it, first or repeated, so that nothing waits in memory for a retry.
type assembly struct {
	*step
	labeller
	planning bool // the flight is new: its spans end, and its parts begin, as the records dictate

	need    room
	read    []byte
	spare   []byte // what no load has taken of the buffer for records
	slice   int    // how much of it each load starts with
	guid    []byte
	byIndex map[int32]*load
	loads   []*load
	open    int // loads that want more records
	used    int // bytes in all loads
	quota   int // while planning, the value of used at which this span ends
	looped  int
}

// assemble returns the step's loads, whose memory is reserved until release.
func (s *step) assemble(ctx context.Context) (loads []*load, release func(), err error) {
	var unreserve func()
	remove, stopped := s.m.trafficOf(s.feed).outbox.admit(ctx, func() (held int) {
		loads, unreserve, err = s.build(ctx)
		for _, l := range loads {
			held += cap(l.payload)
		}
		return held
	})
	if err = cmp.Or(stopped, err); err != nil {
		return nil, nil, err
	}
	return loads, sync.OnceFunc(func() { unreserve(); remove() }), nil
}

// build assembles in the workshop, and starts again with more room when it meets a large record.
func (s *step) build(ctx context.Context) (loads []*load, release func(), err error) {
	need := room{read: max(minRead, s.readSize), records: max(s.rawLimit, s.rawHint) * 9 / 8}
	for {
		a := &assembly{step: s, labeller: s.labeller(), planning: !s.planned, need: need, byIndex: map[int32]*load{}}
		var failure error
		release, err = s.m.workshop.use(ctx, need, func(read, records []byte) (held int) {
			a.read, a.spare = read, records
			if failure = a.run(); failure == nil {
				held, failure = a.compress()
			}
			return held
		})
		if err != nil {
			return nil, nil, err
		}
		if failure == nil {
			s.readSize, s.rawHint = a.need.read, a.used
			return a.loads, release, nil
		}
		if release(); !errors.Is(failure, errNoRoom) {
			return nil, nil, failure
		}
		need = a.need
	}
}

func (a *assembly) run() error {
	if a.planning {
		return a.plan()
	}
	a.slice = len(a.spare) / len(a.parts)
	start := flightEnd
	for _, p := range a.parts {
		if a.begin(p); p.from.before(start) {
			start = p.from
		}
	}
	for i := start.span; i < len(a.spans) && a.open > 0; i++ {
		from := a.spans[i].from
		if i == start.span {
			from = max(from, start.offset)
		}
		if _, err := a.walk(i, from); err != nil {
			return err
		}
	}
	return nil
}

// plan shares the flight out among its spans, the shortest first, and cuts each where it stopped.
func (a *assembly) plan() error {
	a.slice = len(a.spare) / int(min(a.partitions/a.layout.classes, maxParts))
	ends := make([]int64, len(a.spans))
	for i, s := range a.spans {
		ends[i] = s.from
		if a.used >= a.rawLimit && i < len(a.spans)-1 {
			continue
		}
		a.quota = a.used + max(1, (a.rawLimit-a.used)/(len(a.spans)-i))
		var err error
		if ends[i], err = a.walk(i, s.from); err != nil {
			return err
		}
	}
	for i, end := range ends {
		a.more = a.more || end < a.spans[i].to
		a.spans[i].to = end
	}
	for _, l := range a.loads {
		a.parts = append(a.parts, l.part)
	}
	a.planned = true
	a.m.counters.looped.Add(int64(a.looped))
	return nil
}

// walk offers the records of a span, and returns the offset of the first that was not wanted.
func (a *assembly) walk(index int, offset int64) (int64, error) {
	s := a.spans[index]
	p := a.feed.topic.Partition(s.partition)
	visit := func(r *batch.Record) error {
		if r.Offset < offset {
			return nil
		}
		offset = min(r.Offset, s.to)
		if offset == s.to {
			return errEnough
		}
		err := a.offer(p, cursor{index, r.Offset}, r)
		if err == nil {
			offset++
		}
		return err
	}
	for offset < s.to {
		n, next, err := p.Read(a.read, offset)
		if short, ok := errors.AsType[*broker.ShortBufferError](err); ok {
			a.need.read = max(short.Need, a.need.read*2)
			return 0, errNoRoom
		}
		if start := p.LogStart(); errors.Is(err, broker.ErrOffsetOutOfRange) && start > offset {
			offset = start // deleted by command, which the broker reports
			continue
		}
		if err == nil {
			err = eachRecord(a.read[:n], visit)
		}
		switch {
		case errors.Is(err, errEnough):
			return offset, nil
		case err != nil:
			return 0, err
		case n == 0 && next <= offset:
			return 0, fmt.Errorf("the log of %s-%d ends at %d, before %d", p.Topic().Name(), s.partition, offset, s.to)
		}
		offset = max(offset, next)
	}
	return s.to, nil
}

func eachRecord(batches []byte, visit func(*batch.Record) error) error {
	for len(batches) > 0 {
		b, rest, err := batch.Next(batches)
		if err == nil {
			// The broker bounded each record when it took it, perhaps under a higher limit than today's.
			err = b.Each(math.MaxInt32, visit)
		}
		if err != nil {
			return err
		}
		batches = rest
	}
	return nil
}

// offer gives a record to the load that wants it, if one does.
func (a *assembly) offer(p *broker.Partition, at cursor, r *batch.Record) error {
	if a.loops(r) {
		if a.looped++; a.planning && a.looped > maxLoopedPerFlight {
			a.looped--
			return errEnough
		}
		return nil
	}
	index := a.place(r, p.Index(), a.partitions)
	l := a.byIndex[index]
	switch {
	case a.planning && index%a.layout.classes != a.class:
		return errEntangled
	case a.planning && (a.used >= a.quota || (l == nil && len(a.loads) == maxParts) || (l != nil && a.full(l, r))):
		return errEnough
	case a.planning && l == nil:
		l = a.begin(&part{partition: index})
	case a.planning:
	case l == nil || l.closed || at.before(l.part.from):
		return nil
	case l.part.attempt != nil && !at.before(l.part.attempt.end), l.part.attempt == nil && a.full(l, r):
		l.closed = true
		if a.open--; a.open == 0 {
			return errEnough
		}
		return nil
	}
	return a.include(l, p, at, r)
}

// maxLoopedPerFlight keeps a long run of skipped records from holding up other flights.
const maxLoopedPerFlight = 20_000

func (a *assembly) begin(p *part) *load {
	l := &load{part: p, take: math.MaxInt32, stamp: a.stamp, newest: noTimestamp}
	switch {
	case p.poison != nil:
		l.take = 1
	case p.attempt != nil && p.attempt.found > 0:
		l.take, l.stamp = p.attempt.found, p.attempt.stamp
	case p.attempt != nil:
		l.take, l.stamp = p.attempt.piece(), p.attempt.stamp
	case p.limit > 0:
		l.take = p.limit
	}
	size := min(a.slice, len(a.spare))
	l.builder.Start(a.spare[:0:size], 0)
	a.spare = a.spare[size:]
	a.byIndex[p.partition] = l
	a.loads = append(a.loads, l)
	a.open++
	return l
}

// full reports whether a new batch should end before r. It always takes one record.
func (a *assembly) full(l *load, r *batch.Record) bool {
	limit := a.batchLimit
	if !a.planning {
		limit = min(limit, a.rawLimit/len(a.loads))
	}
	return l.taken == l.take || (l.taken > 0 && l.builder.Len()+r.MaxSize() > limit)
}

func (a *assembly) include(l *load, p *broker.Partition, at cursor, r *batch.Record) error {
	a.guid = p.AppendGUID(a.guid[:0], r)
	l.seen++
	l.checksum = crc32.Update(l.checksum, castagnoli, a.guid)
	if l.taken == l.take {
		return nil
	}
	out := a.label(r, a.guid, l.stamp)
	if size := a.used + out.MaxSize(); size > a.need.records {
		a.need.records = max(size+minRead, a.need.records*5/4)
		return errNoRoom
	}
	before := l.builder.Len()
	out.Offset = int64(l.taken)
	l.builder.Add(out)
	a.used += l.builder.Len() - before
	l.taken++
	l.after = cursor{at.span, at.offset + 1}
	l.newest = max(l.newest, out.Timestamp)
	return nil
}

// compress moves the batches out of the workshop's buffer, and returns the memory that they hold.
func (a *assembly) compress() (held int, err error) {
	for _, l := range a.loads {
		raw := batch.Batch(l.builder.Finish())
		l.builder = batch.Builder{}
		if l.taken == 0 || (l.part.attempt != nil && l.part.attempt.found > 0) {
			continue
		}
		codec := a.codec
		if l.part.poison != nil {
			codec = batch.None
		}
		estimate := int(float64(len(raw))*min(a.ratio*1.1, 1)) + batch.HeaderSize
		if l.payload, err = batch.Compress(make([]byte, 0, estimate), raw, codec); err != nil {
			return 0, err
		}
		if len(l.payload) > len(raw) { // as with one small record
			l.payload = append(l.payload[:0], raw...)
		}
		l.raw, l.wire = len(raw), len(l.payload)
		held += cap(l.payload)
	}
	return held, nil
}
