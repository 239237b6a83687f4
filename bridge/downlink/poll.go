package downlink

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"ferry/bridge/upstream"
	"ferry/internal/clock"
	"ferry/storage/batch"
)

const (
	// A link whose round trip is at least slowLink gets trailing fetches, for trailTime after a reply of up to trailBytes.
	slowLink, trailTime, trailBytes = 100 * time.Millisecond, time.Hour, 16 << 10

	toTheEnd = math.MaxInt64
)

// poller reads the partitions of one leader.
//
// A command that just misses a reply would wait a whole round trip for the next fetch to reach upstream. So each
// long poll has a trailing fetch queued behind it, which upstream answers half a round trip later with all that has come by then.
// That brings most commands twice, and so is not for a topic that the fleet shares.
type poller struct {
	*upstreamFeed
	cursors []*cursor

	roundTrip  time.Duration // the shortest that a fetch has taken
	trailUntil time.Time
	trailing   *upstream.Fetch
	trailedAt  time.Duration // monotonic
}

// catchUp reads without waiting, until a prompt reply has reached the end of each partition.
func (p *poller) catchUp(ctx context.Context) error {
	for {
		began := time.Now()
		moved, atEnd, err := p.poll(ctx, 0)
		if err != nil {
			return err
		}
		if atEnd && (!moved || time.Since(began) < promptly) {
			p.setBehind(p.cursors, false)
			return nil
		}
		if !moved { // upstream is throttling
			clock.Sleep(ctx, retryPause)
		}
	}
}

func (p *poller) setBehind(cursors []*cursor, behind bool) {
	p.update(func(t *table) {
		for _, c := range cursors {
			t.parts[c.partition].behind = behind
		}
	})
}

// follow long-polls. The poller that describes also looks out for changes of the topic.
func (p *poller) follow(ctx context.Context, wait time.Duration, describes bool) error {
	for described := time.Now(); ; {
		began := time.Now()
		moved, _, err := p.poll(ctx, wait)
		if err == nil && moved && p.Retain { // the reply may have been held up, and later values may have come
			err = p.catchUp(ctx)
		}
		if err != nil {
			return err
		}
		if !moved && time.Since(began) < min(wait, retryPause) {
			clock.Sleep(ctx, retryPause)
		}
		if describes && time.Since(described) >= describeEvery {
			now, err := p.loan.Cluster.Refresh(ctx, p.described, p.cursors[0].partition)
			if err != nil || !slices.Equal(now.Leaders, p.described.Leaders) {
				return cmp.Or(err, errStartOver)
			}
			described = time.Now()
		}
	}
}

// poll makes one fetch, and gives the table what it brings.
func (p *poller) poll(ctx context.Context, wait time.Duration) (moved, atEnd bool, err error) {
	conn, err := p.loan.Cluster.Leader(ctx, p.described, p.cursors[0].partition)
	if err != nil {
		return false, false, err
	}
	from := map[int32]int64{}
	for _, c := range p.cursors {
		from[c.partition] = c.offset
	}
	began, sent := time.Now(), p.now().Mono
	fetch := conn.Fetch(upstream.FetchSpec{Topic: p.topic, From: from, Wait: wait, MaxBytes: fetchBytes, MaxBatch: p.maxPayload + batchSlack})
	earlier, earlierAt := p.trailing, p.trailedAt
	p.trailing, p.trailedAt = nil, sent
	if wait > 0 && p.roundTrip >= slowLink && began.Before(p.trailUntil) {
		p.trailing = conn.Fetch(upstream.FetchSpec{Topic: p.topic, From: from, Wait: p.roundTrip / 2, MinBytes: trailBytes, MaxBytes: trailBytes})
	}
	if err := p.takeTrailing(ctx, earlier, earlierAt); err != nil {
		fetch.Abandon()
		return false, false, err
	}
	fetched, err := fetch.Wait(ctx)
	if err != nil {
		return false, false, err
	}
	p.roundTrip = min(cmp.Or(p.roundTrip, promptly), time.Since(began))
	size := 0
	for _, got := range fetched {
		size += len(got.Batches)
	}
	switch {
	case size == 0 && p.now().Mono-sent >= wait:
		sent += wait
	case size > trailBytes:
		p.trailUntil = time.Time{}
	case size > 0 && !p.Retain && !p.Shared():
		p.trailUntil = time.Now().Add(trailTime)
	}
	atEnd, err = p.take(ctx, fetched, sent, p.readBatch)
	return slices.ContainsFunc(p.cursors, func(c *cursor) bool { return c.offset > from[c.partition] }), atEnd, err
}

// takeTrailing leaves a batch that was too large for a trailing fetch to the next poll.
func (p *poller) takeTrailing(ctx context.Context, fetch *upstream.Fetch, sent time.Duration) error {
	if fetch == nil {
		return nil
	}
	fetched, err := fetch.Wait(ctx)
	if err != nil {
		return err
	}
	_, err = p.take(ctx, fetched, sent, func(ctx context.Context, c *cursor, b batch.Batch, whole, committed bool) error {
		if !whole {
			return nil
		}
		return p.readBatch(ctx, c, b, whole, committed)
	})
	return err
}

// take reads a reply, which shows the log as it was at some moment after sent.
func (p *poller) take(ctx context.Context, fetched map[int32]upstream.Fetched, sent time.Duration,
	read func(ctx context.Context, c *cursor, b batch.Batch, whole, committed bool) error,
) (atEnd bool, err error) {
	atEnd = true
	for _, c := range p.cursors {
		got, answered := fetched[c.partition]
		if len(got.Batches) > 0 && p.Retain {
			p.setBehind([]*cursor{c}, true)
		}
		p.memory.Force(len(got.Batches))
		err := got.Each(func(b batch.Batch, whole, committed bool) error { return read(ctx, c, b, whole, committed) })
		p.memory.Release(len(got.Batches))
		if err != nil {
			return false, err
		}
		atEnd = atEnd && answered && c.offset >= got.StableEnd
		if answered && c.offset >= got.End {
			c.liveFrom, c.after = c.offset, max(c.after, sent)
		}
	}
	return atEnd, nil
}

// scan shows visit the committed records of a range that can be read, and returns how far it came.
func (f *upstreamFeed) scan(ctx context.Context, topic *upstream.Topic, partition int32, from, to int64, visit func(*batch.Record)) (int64, error) {
	largest := f.maxPayload + batchSlack
	for before := int64(-1); before < from && from < to; {
		conn, err := f.loan.Cluster.Leader(ctx, topic, partition)
		if err != nil {
			return from, err
		}
		fetched, err := conn.Fetch(upstream.FetchSpec{Topic: topic.Name, From: map[int32]int64{partition: from}, MaxBytes: fetchBytes, MaxBatch: largest}).Wait(ctx)
		if err != nil {
			return from, err
		}
		got, answered := fetched[partition]
		if !answered {
			return from, kerr.ThrottlingQuotaExceeded
		}
		before, to = from, min(to, got.StableEnd)
		err = got.Each(func(b batch.Batch, whole, committed bool) error {
			if whole && errors.Is(b.Verify(), batch.ErrCorrupt) {
				return batch.ErrCorrupt
			}
			if whole && committed {
				_ = b.Each(largest, func(r *batch.Record) error { // what cannot be read is refused in its turn, or is not Ferry's
					if r.Offset >= before {
						visit(r)
					}
					return nil
				})
			}
			from = max(from, b.NextOffset())
			return nil
		})
		if err != nil {
			return from, err
		}
	}
	return from, nil
}
