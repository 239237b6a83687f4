package mirror

import (
	"context"
	"errors"
	"math/bits"
	"slices"
	"time"

	"ferry/bridge/mirror/internal/wire"
	"ferry/broker"
	"ferry/storage/batch"
)

// flight carries a range of local records upstream, in as many steps as it takes. While it lasts,
// no other flight sends to its upstream partitions. One goroutine at a time owns it.
type flight struct {
	intent
	m      *mirror
	feed   *feed
	target *target
	key    string // of its intent
	class  int32
	layout layout // zero if an earlier run began the flight

	planned  bool   // its spans are cut and its parts are known
	recorded bool   // its intent has been staged
	more     bool   // it left records behind, so a backlog is draining
	rawHint  int    // the memory that its last assembly used
	staged   []byte // its intent, as last staged
}

// order is what the scheduler allows one step, and what it knew when the step began.
type order struct {
	route      *route
	allowance  int // wire bytes that suit the link
	ceiling    int // wire bytes that the daily budget has left
	rawLimit   int // bytes before compression, for the step
	batchLimit int // and for one batch
	ratio      float64
	readSize   int
	codec      batch.Codec
	stamp      stamp
}

// step is one round of a flight: check what is in doubt, assemble, record, send, and judge the replies.
type step struct {
	*flight
	order

	void      bool  // the flight is off; what it had not passed will be sent afresh
	delivered bool  // upstream took something
	lost      bool  // the link failed under a batch
	rejection error // why upstream rejected a dead letter again
	sample    struct{ records, raw, wire int }
}

// finished reports whether the flight needs no further step.
func (s *step) finished() bool { return s.void || (s.planned && len(s.parts) == 0) }

func (s *step) run(ctx context.Context) error {
	same := s.destination == s.route.destination(s.feed)
	if same && s.route.lags(s.partitions) {
		return errLagging
	}
	if !same || s.partitions > s.route.partitions() {
		s.void = true // another topic has the name now, and knows nothing of the old one's producers
		return nil
	}
	if err := s.feed.sender.ensureProducer(ctx, s.m, s.route); err != nil {
		return err
	}
	if err := s.readBack(ctx); err != nil {
		return err
	}
	loads, release, err := s.assemble(ctx)
	if err != nil {
		return err
	}
	defer release()
	if loads, err = s.sift(ctx, loads); err != nil || s.void || len(loads) == 0 {
		return err
	}
	conns, err := s.connect(ctx, loads)
	if err != nil {
		return err
	}
	if ready, err := s.record(ctx, loads); !ready {
		return err
	}
	if s.feed.lease != nil { // the wait for a quorum may have outlasted the connections
		if conns, err = s.connect(ctx, loads); err != nil {
			return err
		}
	}
	return s.send(ctx, loads, conns, release)
}

func (s *step) labeller() labeller {
	return labeller{
		origin: []byte(s.m.broker.SiteName()), self: []byte(s.m.broker.ClusterID()), upstream: []byte(s.route.cluster),
		source: s.feed.topic.Name(), target: s.target.name, letters: s.feed.letters,
	}
}

// sift deals with the loads that need no sending, and returns the others.
func (s *step) sift(ctx context.Context, loads []*load) (toSend []*load, err error) {
	for _, l := range loads {
		p, a := l.part, l.part.attempt
		switch {
		case a != nil && (l.seen != a.count || l.checksum != a.checksum):
			s.cannotRebuild(l)
		case l.taken == 0:
			s.pass(p, flightEnd)
		case p.poison != nil:
			if err := s.setAside(ctx, l); err != nil {
				return nil, err
			}
		case a != nil && a.found > 0:
			s.m.counters.confirmed.Add(int64(l.taken))
			s.accept(l, -1)
		case a != nil && s.shrink(l):
		default:
			toSend = append(toSend, l)
		}
	}
	return toSend, nil
}

// cannotRebuild handles an attempt whose records the log no longer has as they were.
func (s *step) cannotRebuild(l *load) {
	a := l.part.attempt
	switch {
	case l.seen >= a.count: // these are other records, so nothing that the intent says can be trusted
		s.abandon(l.part, "the log holds other records than a batch in doubt did")
		s.void = true
	case a.found == a.count:
		s.pass(l.part, a.end)
	default:
		s.abandon(l.part, "some records of a batch in doubt are gone from the log")
	}
}

// shrink halves an attempt that the link or the daily budget cannot carry, and says whether it did.
func (s *step) shrink(l *load) bool {
	a, limit := l.part.attempt, s.ceiling
	if a.losses >= lossesBeforeShrinking {
		limit = min(limit, 2*s.allowance)
	}
	switch {
	case l.wire <= limit || l.taken == 1:
		return false
	case !a.growing:
		a.halve(bits.Len(uint(l.wire / max(limit, 1))))
	case a.losses >= lossesBeforeAbandoning:
		s.abandon(l.part, "the link cannot carry a batch in doubt again")
	default:
		return false
	}
	return true
}

// connect returns the leader's connection for each load, and makes sure that marks are fresh.
func (s *step) connect(ctx context.Context, loads []*load) ([]*wire.Conn, error) {
	conns := make([]*wire.Conn, len(loads))
	unmarked := map[*wire.Conn][]int32{}
	for i, l := range loads {
		conn, err := s.m.leader(ctx, s.route, l.part.partition)
		if err != nil {
			return nil, err
		}
		conns[i] = conn
		if l.part.attempt == nil && s.feed.sender.needsMark(l.part.partition) {
			unmarked[conn] = append(unmarked[conn], l.part.partition)
		}
	}
	for conn, partitions := range unmarked {
		ends, err := listOffsets(ctx, conn, s.target.name, partitions, latestOffset)
		if _, cut := errors.AsType[*wire.LinkError](err); cut || ctx.Err() != nil {
			return nil, err
		}
		for partition, end := range ends { // without one, an older mark only makes a read-back longer
			s.feed.sender.setMark(s.route, partition, end)
		}
	}
	return conns, nil
}

// record gives new loads their identities and makes the intent durable. It reports whether to send.
func (s *step) record(ctx context.Context, loads []*load) (ready bool, err error) {
	var fresh []*part
	for _, l := range loads {
		if l.part.attempt != nil {
			continue
		}
		a := &attempt{end: flightEnd, count: l.seen, checksum: l.checksum, stamp: l.stamp}
		if l.closed {
			a.end = l.after
		}
		if !s.feed.sender.assign(s.route, l.part.partition, a) {
			dropAttempts(fresh)
			return false, nil // the producer was retired meanwhile
		}
		l.part.attempt = a
		fresh = append(fresh, l.part)
	}
	if s.feed.lease != nil {
		if err := s.recordShared(ctx); err != nil {
			dropAttempts(fresh)
			return false, err
		}
		return true, nil
	}
	if s.stage(); loads[0].part.attempt.producer == noProducer && len(fresh) == len(loads) {
		return true, nil // upstream would not recognise a resend anyway
	}
	err = s.m.ledger.commit(ctx, s.more)
	if ctx.Err() != nil || errors.Is(err, broker.ErrClosed) {
		dropAttempts(fresh)
		return false, err
	}
	s.m.noteDisk(err)
	if !s.feed.sender.maySend(err == nil) && len(fresh) > 0 {
		dropAttempts(fresh)
		return false, nil
	}
	return true, nil
}

// dropAttempts forgets attempts that were never sent.
func dropAttempts(parts []*part) {
	for _, p := range parts {
		p.attempt = nil
	}
}

func (s *step) send(ctx context.Context, loads []*load, conns []*wire.Conn, release func()) error {
	trip := s.m.window.depart()
	calls := make([]*wire.Call, len(loads))
	for i, l := range loads {
		a := l.part.attempt
		if a.producer != noProducer {
			l.payload.SetProducer(a.producer, a.epoch, a.sequence)
			l.payload.Seal()
		}
		a.noteSend(l.newest)
		calls[i] = conns[i].Produce(s.target.name, l.part.partition, l.payload)
		l.payload = nil
		s.sample.records += int(l.taken)
		s.sample.raw += l.raw
		s.sample.wire += l.wire
	}
	release()

	var failure error
	for i, l := range loads {
		response, err := calls[i].Wait(ctx)
		if err = s.judge(l, response, err); failure == nil {
			failure = err
		}
	}
	if failure == nil && s.delivered {
		s.m.window.arrive(trip, s.sample.wire, time.Now())
	}
	return failure
}

// accept notes that upstream has a load; offset is where, or -1.
func (s *step) accept(l *load, offset int64) {
	p, a := l.part, l.part.attempt
	s.feed.sender.confirm(s.route, p.partition, a.identity, l.taken, offset)
	s.m.counters.records.Add(int64(l.taken))
	s.delivered = true
	if p.limit > 0 {
		p.limit = min(p.limit*2, 1<<20)
	}
	if l.taken == a.count {
		s.pass(p, a.end)
	} else {
		s.pass(p, l.after)
	}
}

// pass moves a part beyond records that need no more care.
func (s *step) pass(p *part, to cursor) {
	p.from, p.attempt, p.poison, p.kept = to, nil, nil, false
	if to == flightEnd {
		s.parts = slices.DeleteFunc(s.parts, func(other *part) bool { return other == p })
	}
}

// abandon gives an attempt up. Its records go again under a new identity, and may arrive twice.
func (s *step) abandon(p *part, why string) {
	if a := p.attempt; a.unsure && !a.absent {
		s.m.notePossibleDuplicates(s.target.name, a.count, why)
	}
	p.attempt = nil
}

// reached returns the offset in a span below which every record is delivered or set aside.
func (f *flight) reached(index int) int64 {
	offset := f.spans[index].to
	for _, p := range f.parts {
		if p.from.span < index {
			return f.spans[index].from
		}
		if p.from.span == index {
			offset = min(offset, max(p.from.offset, f.spans[index].from))
		}
	}
	return offset
}

// stage puts the flight's state in the ledger, if it has changed.
func (f *flight) stage() {
	var value []byte
	if len(f.parts) > 0 {
		value = f.encode()
	}
	if f.recorded && value != nil && slices.Equal(value, f.staged) {
		return
	}
	var moves []broker.Move
	for i, s := range f.spans {
		if p := f.feed.topic.Partition(s.partition); !f.feed.letters {
			f.m.hold.Pin(p, s.to)
			position := f.reached(i)
			if f.feed.lease == nil { // a lease never moves back by itself
				position = max(position, f.m.hold.Position(p))
			}
			moves = append(moves, broker.Move{Partition: p, Position: position, PinnedTo: s.to})
		}
	}
	f.feed.ledger.stage(f.key, value, moves...)
	f.recorded, f.staged = true, value
}

// cancel gives the flight up without passing any more of its records.
func (f *flight) cancel() {
	for i := range f.spans {
		if !f.planned {
			f.spans[i].to = f.spans[i].from
		}
		f.spans[i].to = f.reached(i)
	}
	f.parts = nil
}
