package mirror

import (
	"context"
	"math"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"ferry/bridge/mirror/internal/wire"
	"ferry/storage/batch"
)

const (
	// defaultMaxBatch is under Kafka's default max.message.bytes.
	defaultMaxBatch = 900_000
	// lessonLife is how long a rejection shapes later batches, since an operator may lift its cause.
	lessonLife = 10 * time.Minute
	// markLife is how long an upstream offset serves as the start of a read-back.
	markLife = 30 * time.Second
	// maxSequence is where a new epoch begins, well before sequences would wrap.
	maxSequence = 1 << 30
)

// target is one upstream topic. It has a producer id of its own, which is therefore never used
// beyond the cluster and the topic that it was obtained for.
type target struct {
	name string

	// The mirror's mutex guards these.
	feeds     []*feed
	route     *route
	routeTime time.Time // zero: find the route again before the next step
	routing   bool
	retry     backoff
	problem   error
	refused   bool
	reported  bool // the problem has been logged

	obtaining chan struct{} // held while a producer id is asked for

	mu            sync.Mutex
	producer      *producer
	lessons       lessons
	learnt        time.Time
	unreadable    bool
	noIdempotence error // why the last producer had no id
	rewound       bool  // upstream's offsets went back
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

// lessons are what upstream's rejections have taught.
type lessons struct {
	maxBatch      int
	stampLevel    stampLevel
	codec         batch.Codec // unsetCodec: as configured
	noIdempotence error
}

const unsetCodec batch.Codec = -1

func newTarget(name string) *target {
	return &target{name: name, obtaining: make(chan struct{}, 1)}
}

func (t *target) recall() lessons {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.currentLessons()
}

func (t *target) currentLessons() lessons {
	if t.learnt.IsZero() || time.Since(t.learnt) > lessonLife {
		return lessons{maxBatch: defaultMaxBatch, codec: unsetCodec}
	}
	return t.lessons
}

func (t *target) learn(change func(*lessons)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.lessons, t.learnt = t.currentLessons(), time.Now()
	change(&t.lessons)
}

// ensureProducer obtains a producer id for the route, or finds that upstream gives none.
func (t *target) ensureProducer(ctx context.Context, m *mirror, r *route) error {
	select {
	case t.obtaining <- struct{}{}:
		defer func() { <-t.obtaining }()
	case <-ctx.Done():
		return ctx.Err()
	}
	t.mu.Lock()
	current := t.producerFor(r)
	t.mu.Unlock()
	if current != nil {
		return nil
	}
	p := &producer{id: noProducer, route: r.id, streams: map[int32]*stream{}}
	why := t.recall().noIdempotence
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
	p.fallback = m.ledger.failed.Load()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.producer, t.noIdempotence = p, why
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
func (t *target) producerFor(r *route) *producer {
	if t.producer == nil || t.producer.route != r.id {
		return nil
	}
	return t.producer
}

func (p *producer) stream(partition int32) *stream {
	if p.streams[partition] == nil {
		p.streams[partition] = new(stream)
	}
	return p.streams[partition]
}

// assign gives an attempt the next identity in a partition. It reports false if there is no producer.
func (t *target) assign(r *route, partition int32, a *attempt) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	p := t.producerFor(r)
	if p == nil {
		return false
	}
	if p.id == noProducer {
		a.identity = identity{producer: noProducer}
		return true
	}
	s := p.stream(partition)
	if s.open || s.sequence > maxSequence { // a new epoch also shuts out stragglers of the old one
		if s.epoch == math.MaxInt16-1 {
			t.producer = nil
			return false
		}
		s.epoch, s.sequence = s.epoch+1, 0
	}
	s.open = true
	a.identity, a.mark = identity{p.id, s.epoch, s.sequence}, s.mark
	return true
}

// confirm notes that upstream stored count records under an identity, at offset if that is not -1.
func (t *target) confirm(r *route, partition int32, id identity, count int32, offset int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	p := t.producerFor(r)
	if p == nil || p.id == noProducer {
		return
	}
	s := p.stream(partition)
	if id != (identity{p.id, s.epoch, s.sequence}) {
		return
	}
	s.sequence, s.open = s.sequence+count, false
	if offset >= 0 {
		t.rewound = t.rewound || offset < s.mark
		s.mark, s.marked = offset+int64(count), time.Now()
	}
}

func (t *target) needsMark(partition int32) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.producer == nil || t.producer.id == noProducer {
		return false
	}
	marked := t.producer.stream(partition).marked
	return marked.IsZero() || time.Since(marked) > markLife
}

func (t *target) setMark(r *route, partition int32, end int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if p := t.producerFor(r); p != nil {
		s := p.stream(partition)
		t.rewound = t.rewound || end < s.mark
		s.mark, s.marked = end, time.Now()
	}
}

// takeRewound reports, once, that upstream's log has gone back, as that of a re-created topic does.
func (t *target) takeRewound() (rewound bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	rewound, t.rewound = t.rewound, false
	return rewound
}

// retire stops new records from going under a producer id.
func (t *target) retire(id int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.producer != nil && t.producer.id == id {
		t.producer = nil
	}
}

// maySend reports whether new records may go, given whether their intent is durable. Without one
// they need a producer that no stored intent names, so that upstream still knows those intents'
// batches as their producers' last.
func (t *target) maySend(durable bool) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch p := t.producer; {
	case p == nil:
		return durable
	case durable:
		p.fallback = false
	case !p.fallback:
		t.producer = nil
		return false
	}
	return true
}

func (t *target) noteUnreadable(unreadable bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.unreadable = unreadable
}
