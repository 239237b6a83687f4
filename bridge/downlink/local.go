package downlink

import (
	"context"
	"time"

	"github.com/cespare/xxhash/v2"

	"ferry/broker"
	"ferry/broker/progress"
	"ferry/internal/clock"
	"ferry/storage"
	"ferry/storage/batch"
)

// startEndKey names a local partition for one downlink.
type startEndKey struct{ downlink, partition string }

// endAtStart returns where a partition ended when this process first saw it. A reload or a failover puts no image back, so neither moves it.
func (d *downlink) endAtStart(p *broker.Partition) int64 {
	end, _ := d.set.startEnds.LoadOrStore(startEndKey{d.Name, p.StateName()}, p.LogEnd())
	return end.(int64)
}

// readLocal is the feed of one local partition. origin is a moment at which that did not exist, or never.
func (r *runner) readLocal(ctx context.Context, origin time.Duration) {
	p, grown := r.role.partition, make(chan struct{}, 1)
	defer p.Notify(grown)()
	r.scanner = func(ctx context.Context, _ int32, from int64, visit func(*batch.Record)) (int64, error) {
		err := p.EachRecord(ctx, max(from, p.LogStart()), p.HighWatermark(), func(record *batch.Record) error {
			visit(record)
			from = record.Offset + 1
			return nil
		})
		return from, err
	}
	id, checked := p.Topic().ID(), r.now().Mono
	e := extent{partition: p.Index(), log: xxhash.Sum64(id[:]), start: p.LogStart(), end: p.LogEnd(), unused: origin != never, endAtStart: r.endAtStart(p)}
	e.first = e.end
	if r.Retain {
		e.first = e.start
	}
	// What comes from liveFrom on was not there at the moment after.
	var from, liveFrom int64
	after := checked
	r.update(func(t *table) {
		known := t.parts[e.partition]
		e.unused = e.unused && (known == nil || known.Log != e.log)
		from, liveFrom, r.reading = t.begin([]extent{e})[0], e.end, true
		if e.unused {
			after, liveFrom = origin, e.start
		}
	})
	for ctx.Err() == nil {
		checked = r.now().Mono
		end := p.HighWatermark()
		err := r.readLocalRange(ctx, &from, end, func(a *arrival) {
			a.untraceable = true
			if a.Offset >= liveFrom {
				a.after = after
			}
		})
		r.note(&r.feedProblem, "topic "+r.topic+" cannot be read", err)
		if err != nil {
			clock.Sleep(ctx, retryPause)
			continue
		}
		after = checked
		if p.HighWatermark() > end {
			continue
		}
		r.update(func(t *table) { t.parts[e.partition].behind = end < e.end })
		select {
		case <-grown:
			after = r.now().Mono
		case <-ctx.Done():
		}
	}
}

// neededFrom returns the first offset of a local partition that a restart could read, or zero while the ledger lags behind.
func (t *table) neededFrom(partition int32) int64 {
	p := t.parts[partition]
	if !t.local || p == nil || !p.opened || p.changed || len(t.changed) > 0 {
		return 0
	}
	if len(t.open) > 0 {
		return t.open[0].Offset
	}
	return p.read
}

// release lets retention have the commands before an offset. Where every node reads the partition, its leader speaks for all.
func (r *runner) release(ctx context.Context, before int64) error {
	lease := r.session.Lease(r.role.partition)
	if lease == nil {
		return nil
	}
	_, err := lease.Writer().Advance(ctx, nil, []progress.Move{{Partition: r.role.partition, Position: before}})
	return err
}

func (r *runner) readLocalRange(ctx context.Context, from *int64, end int64, describe func(*arrival)) error {
	p := r.role.partition
	for *from < end {
		chunk, start := chunk{rules: &r.rules, partition: p.Index(), next: end}, p.LogStart()
		err := p.EachRecord(ctx, max(*from, start), end, func(record *batch.Record) error {
			if !chunk.add(record) {
				return storage.ErrStop
			}
			return nil
		})
		if err != nil {
			return err
		}
		r.update(func(t *table) {
			t.counts.Missed += max(start-*from, 0)
			t.parts[p.Index()].behind = true
		})
		if err := r.giveChunk(ctx, &chunk, func(a *arrival) error { describe(a); return nil }); err != nil {
			return err
		}
		*from = chunk.next
	}
	return nil
}
