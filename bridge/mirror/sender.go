package mirror

import (
	"context"
	"math"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"ferry/bridge/mirror/internal/wire"
)

const (
	// markLife is how long an upstream offset serves as the start of a read-back.
	markLife = 30 * time.Second
	// maxSequence is where a new epoch begins, well before sequences would wrap.
	maxSequence = 1 << 30
)

// sender holds a producer id for one target, which is therefore never used beyond the cluster and
// the topic that it was obtained for.
//
// A single node has one for each target. A cluster has one for each local partition: those fail over
// apart, and a batch in doubt must still be its producer's last when another node repeats it.
type sender struct {
	target *target
	feeds  []*feed // the mirror's mutex guards it

	obtaining chan struct{} // held while a producer id is asked for

	mu       sync.Mutex
	producer *producer
	rewound  bool // upstream's offsets went back
}

// producer is an id that this run obtained. Ids from stored intents are only ever used to repeat
// those intents, since a copy of the card may be using them too.
type producer struct {
	id       int64
	route    uint64
	fallback bool // obtained while intents could not be stored, and in none that is known to be
	streams  map[int32]*stream
}

// stream is a producer's state in one upstream partition.
type stream struct {
	epoch    int16
	sequence int32
	open     bool // the sequence was given to an attempt that has not been confirmed
	mark     int64
	marked   time.Time
}

func newSender(t *target) *sender {
	return &sender{target: t, obtaining: make(chan struct{}, 1)}
}

// ensureProducer obtains a producer id for the route, or finds that upstream gives none.
func (s *sender) ensureProducer(ctx context.Context, m *mirror, r *route) error {
	select {
	case s.obtaining <- struct{}{}:
		defer func() { <-s.obtaining }()
	case <-ctx.Done():
		return ctx.Err()
	}
	s.mu.Lock()
	current := s.producerFor(r)
	s.mu.Unlock()
	if current != nil {
		return nil
	}
	p := &producer{id: noProducer, route: r.id, streams: map[int32]*stream{}}
	why := s.target.recall().noIdempotence
	if why == nil {
		var err error
		p.id, err = m.initProducer(ctx, r)
		if isAny(err, wire.ErrUnsupported, kerr.ClusterAuthorizationFailed, kerr.UnsupportedVersion,
			kerr.UnsupportedForMessageFormat, kerr.InvalidRequest) {
			why = err
		} else if err != nil {
			return err
		}
	}
	if why != nil {
		m.notices.warn("upstream takes no idempotent writes, so delivery is at least once", why)
	}
	s.target.noteIdempotence(why)
	p.fallback = m.ledger.failed.Load()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.producer = p
	return nil
}

func (m *mirror) initProducer(ctx context.Context, r *route) (int64, error) {
	conn, err := m.pool.Any(ctx)
	if err == nil {
		err = m.verify(ctx, conn, r)
	}
	if err != nil {
		return noProducer, err
	}
	request := kmsg.NewPtrInitProducerIDRequest()
	request.TransactionTimeoutMillis = math.MaxInt32
	response, err := wire.Do[*kmsg.InitProducerIDResponse](ctx, conn, request)
	switch {
	case err != nil:
		return noProducer, err
	case response.ErrorCode != 0:
		return noProducer, upstreamError(response.ErrorCode, nil)
	case response.ProducerID < 0 || response.ProducerEpoch != 0:
		return noProducer, wire.ErrUnsupported
	}
	return response.ProducerID, nil
}

// producerFor returns the producer if it belongs to the route. The caller holds mu.
func (s *sender) producerFor(r *route) *producer {
	if s.producer == nil || s.producer.route != r.id {
		return nil
	}
	return s.producer
}

func (p *producer) stream(partition int32) *stream {
	if p.streams[partition] == nil {
		p.streams[partition] = new(stream)
	}
	return p.streams[partition]
}

// assign gives an attempt the next identity in a partition. It reports false if there is no producer.
func (s *sender) assign(r *route, partition int32, a *attempt) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.producerFor(r)
	if p == nil {
		return false
	}
	if p.id == noProducer {
		a.identity = identity{producer: noProducer}
		return true
	}
	st := p.stream(partition)
	if st.open || st.sequence > maxSequence { // a new epoch also shuts out stragglers of the old one
		if st.epoch == math.MaxInt16-1 {
			s.producer = nil
			return false
		}
		st.epoch, st.sequence = st.epoch+1, 0
	}
	st.open = true
	a.identity, a.mark = identity{p.id, st.epoch, st.sequence}, st.mark
	return true
}

// confirm notes that upstream stored count records under an identity, at offset if that is not -1.
func (s *sender) confirm(r *route, partition int32, id identity, count int32, offset int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.producerFor(r)
	if p == nil || p.id == noProducer {
		return
	}
	st := p.stream(partition)
	if id != (identity{p.id, st.epoch, st.sequence}) {
		return
	}
	st.sequence, st.open = st.sequence+count, false
	if offset >= 0 {
		s.rewound = s.rewound || offset < st.mark
		st.mark, st.marked = offset+int64(count), time.Now()
	}
}

func (s *sender) needsMark(partition int32) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.producer == nil || s.producer.id == noProducer {
		return false
	}
	marked := s.producer.stream(partition).marked
	return marked.IsZero() || time.Since(marked) > markLife
}

func (s *sender) setMark(r *route, partition int32, end int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p := s.producerFor(r); p != nil {
		st := p.stream(partition)
		s.rewound = s.rewound || end < st.mark
		st.mark, st.marked = end, time.Now()
	}
}

// takeRewound reports, once, that upstream's log has gone back, as that of a re-created topic does.
func (s *sender) takeRewound() (rewound bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	rewound, s.rewound = s.rewound, false
	return rewound
}

// retire stops new records from going under a producer id.
func (s *sender) retire(id int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.producer != nil && s.producer.id == id {
		s.producer = nil
	}
}

// maySend reports whether new records may go, given whether their intent is durable. Without one
// they need a producer that no stored intent names, so that upstream still knows those intents'
// batches as their producers' last.
func (s *sender) maySend(durable bool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch p := s.producer; {
	case p == nil:
		return durable
	case durable:
		p.fallback = false
	case !p.fallback:
		s.producer = nil
		return false
	}
	return true
}
