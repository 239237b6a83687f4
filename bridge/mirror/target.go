package mirror

import (
	"sync"
	"time"

	"ferry/storage/batch"
)

const (
	// defaultMaxBatch is under Kafka's default max.message.bytes.
	defaultMaxBatch = 900_000
	// lessonLife is how long a rejection shapes later batches, since an operator may lift its cause.
	lessonLife = 10 * time.Minute
)

// target is one upstream topic.
type target struct {
	name   string
	sender *sender // of the feeds that have none of their own

	// The mirror's mutex guards these.
	feeds     []*feed
	route     *route
	routeTime time.Time // zero: find the route again before the next step
	routing   bool
	retry     backoff
	problem   error
	refused   bool
	reported  bool // the problem has been logged

	mu            sync.Mutex
	lessons       lessons
	learnt        time.Time
	unreadable    bool
	noIdempotence error // why the last producer had no id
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
	t := &target{name: name}
	t.sender = newSender(t)
	return t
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

func (t *target) noteIdempotence(whyNot error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.noIdempotence = whyNot
}

func (t *target) noteUnreadable(unreadable bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.unreadable = unreadable
}
