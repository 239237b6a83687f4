package mirror

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"time"

	"ferry/broker"
	"ferry/internal/clock"
	"ferry/storage/batch"
)

const (
	// maxRejectedLetters bounds, for each partition, the letters that a resend remembers to try again.
	maxRejectedLetters = 4096
	resendTries        = 5
	savePatience       = 10 * time.Second
	progressVersion    = 1
)

// Resent is the result of resending a mirror's dead letters.
type Resent struct {
	Delivered int    `json:"delivered"`
	Rejected  int    `json:"rejected"`         // these stay, for another resend
	Reason    string `json:"reason,omitempty"` // of the last rejection
}

// resender sends dead letters straight upstream, so that local consumers and other mirrors do not
// get them twice. Each is a flight of its own, under producers that the scheduler does not use.
type resender struct {
	m       *mirror
	topic   *broker.Topic
	ledger  *ledger // of the partition at hand
	targets map[string]*target
	result  Resent
}

// progress says which letters of a partition are still to go: the rejected, and all from next on.
type progress struct {
	next     int64
	rejected []int64
}

// letter is where a dead letter is, and the topic that it came from.
type letter struct {
	offset int64
	topic  string
}

func (m *mirror) resend(ctx context.Context) (Resent, error) {
	if !m.resending.TryLock() {
		return Resent{}, errors.New("a resend is already under way")
	}
	defer m.resending.Unlock()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(m.ctx, cancel)()

	r := resender{m: m, topic: m.broker.Topic(broker.TopicDeadLetters), targets: map[string]*target{}}
	if r.topic == nil {
		return r.result, nil
	}
	var err error
	for _, p := range r.topic.Partitions() {
		if r.ledger, err = m.ledgerFor(p); err != nil {
			break
		}
		err = r.partition(ctx, p)
		saving, cancel := context.WithTimeout(context.WithoutCancel(ctx), savePatience)
		err = errors.Join(err, r.ledger.commit(saving, true))
		if cancel(); err != nil {
			break
		}
	}
	return r.result, err
}

func (r *resender) partition(ctx context.Context, p *broker.Partition) error {
	key := r.m.prefix + resendKeys + strconv.Itoa(int(p.Index()))
	stored, err := r.ledger.state().Get(key)
	if err != nil {
		return err
	}
	done, end := r.decodeProgress(stored), p.HighWatermark()
	done.rejected = slices.DeleteFunc(done.rejected, func(offset int64) bool { return offset < p.LogStart() })
	for offset := slices.Min(append(slices.Clone(done.rejected), done.next)); offset < end; {
		var letters []letter
		if letters, offset, err = r.read(ctx, p, offset); err != nil {
			return err
		}
		for _, l := range letters {
			if err := r.try(ctx, p, l, key, &done); err != nil {
				return err
			}
		}
	}
	return nil
}

// try sends a letter unless it has been delivered, and stages the progress.
func (r *resender) try(ctx context.Context, p *broker.Partition, l letter, key string, done *progress) error {
	at, again := slices.BinarySearch(done.rejected, l.offset)
	if l.offset < done.next && !again {
		return nil
	}
	if !again && len(done.rejected) == maxRejectedLetters {
		return fmt.Errorf("upstream still rejects %d letters; cure that, or delete them", len(done.rejected))
	}
	intentKey := key + "/" + strconv.FormatInt(l.offset, 10)
	rejection, err := r.send(ctx, p, l, intentKey)
	switch {
	case err != nil:
		return err
	case rejection != nil:
		r.result.Rejected++
		r.result.Reason = rejection.Error()
		if !again {
			done.rejected = append(done.rejected, l.offset)
		}
	default:
		r.result.Delivered++
		if again {
			done.rejected = slices.Delete(done.rejected, at, at+1)
		}
	}
	done.next = max(done.next, l.offset+1)
	r.ledger.stage(key, r.encodeProgress(done))
	r.ledger.stage(intentKey, nil)
	return nil
}

// read returns this mirror's letters from one read of the log, and where to go on.
func (r *resender) read(ctx context.Context, p *broker.Partition, offset int64) (letters []letter, next int64, err error) {
	offset = max(offset, p.LogStart())
	for need := (room{read: minRead}); ; {
		release, failure := r.m.workshop.use(ctx, need, func(buf, _ []byte) int {
			var n int
			if n, next, err = p.Read(buf, offset); err != nil {
				return 0
			}
			err = eachRecord(buf[:n], func(record *batch.Record) error {
				if name, _ := record.Header(letterMirror); record.Offset >= offset && string(name) == r.m.config.Name {
					topic, _ := record.Header(letterTopic)
					letters = append(letters, letter{record.Offset, string(topic)})
				}
				return nil
			})
			return 0
		})
		if failure != nil {
			return nil, 0, failure
		}
		release()
		short, ok := errors.AsType[*broker.ShortBufferError](err)
		if !ok {
			return letters, max(next, offset+1), err
		}
		need.read = short.Need
	}
}

// send flies one letter until upstream takes it or rejects it.
func (r *resender) send(ctx context.Context, p *broker.Partition, l letter, key string) (rejection, err error) {
	m, name := r.m, r.m.upstreamName(l.topic)
	if r.targets[name] == nil {
		r.targets[name] = newTarget(name)
	}
	f := m.newFeed(r.topic, r.targets[name])
	f.letters, f.ledger, f.lease = true, r.ledger, r.ledger.lease
	var current *flight
	if stored, _ := r.ledger.state().Get(key); stored != nil {
		current, _ = m.resume(f, key, stored)
	}
	for retry := (backoff{}); ; {
		if left, _ := m.budgetLeft(f); left == 0 {
			return nil, errBudgetSpent
		}
		if err = r.route(ctx, f.target, l.topic); err == nil {
			if current == nil {
				current = r.newFlight(f, span{p.Index(), l.offset, l.offset + 1}, key)
			}
			s := &step{flight: current, order: m.newOrder(f, minAllowance, m.workshop.maxRecords(), 1)}
			if err = s.run(ctx); s.void {
				current = nil
			} else if s.finished() || s.rejection != nil {
				return s.rejection, nil
			}
		}
		if err == nil {
			continue
		}
		f.target.route = nil
		if retry.fail(time.Now(), m.config.MaxBackoff); retry.failures == resendTries || !clock.Sleep(ctx, time.Until(retry.until)) {
			return nil, err
		}
	}
}

func (r *resender) route(ctx context.Context, t *target, topic string) (err error) {
	if t.route == nil {
		like := r.m.broker.Topic(topic)
		if like == nil {
			like = r.topic
		}
		t.route, err = r.m.findRoute(ctx, t.name, like)
	}
	return err
}

func (r *resender) newFlight(f *feed, s span, key string) *flight {
	route := f.target.route
	return &flight{
		intent: intent{destination: route.destination(f), partitions: route.partitions(), spans: []span{s}},
		m:      r.m, feed: f, target: f.target, key: key, layout: layout{classes: 1},
	}
}

func (r *resender) encodeProgress(p *progress) []byte {
	id := r.topic.ID()
	return appendInts(appendInts(append([]byte{progressVersion}, id[:]...), p.next), p.rejected...)
}

// decodeProgress starts from the beginning if the progress is unreadable, or of an earlier topic.
func (r *resender) decodeProgress(value []byte) progress {
	d, id := decoder{data: value}, r.topic.ID()
	if d.fixed(1)[0] != progressVersion || string(d.fixed(len(id))) != string(id[:]) {
		return progress{}
	}
	p := progress{next: d.within(0, math.MaxInt64)}
	for len(d.data) > 0 && !d.bad {
		p.rejected = append(p.rejected, d.within(0, p.next))
	}
	if d.bad {
		return progress{}
	}
	return p
}
