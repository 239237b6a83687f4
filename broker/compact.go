package broker

import (
	"context"
	"crypto/sha256"
	"errors"

	"ferry/storage"
	"ferry/storage/batch"
)

// memoryPerCompactedKey is the share of the memory limit that lets a round of
// compaction track one more key. More keys than that take more rounds.
const memoryPerCompactedKey = 2 << 10

// newestOffsets maps the hash of each key to the offset of its newest record.
type newestOffsets map[[16]byte]int64

// round is what one round of compaction knows of its partition.
type round struct {
	newest newestOffsets
	upTo   int64 // newest covers the records before this
	// The log's last record stays, and its batch goes on to the log's end. A
	// client moves only by what it reads, and would otherwise never get there.
	lastRecord, end int64
}

func hashKey(key []byte) [16]byte {
	sum := sha256.Sum256(key)
	return [16]byte(sum[:])
}

// compact keeps only each key's newest record, in the settled segments that no
// mirror is owed. A tombstone stays for delete.retention.ms after the round
// that removed what it deletes.
func (b *Broker) compact(ctx context.Context, p *Partition, urgent bool) error {
	for {
		segments := b.compactable(p)
		if !b.compactionDue(p, segments, urgent) || b.cramped(p) {
			return nil
		}
		urgent = true // a round that could not hold every key is followed by the next
		plan, err := b.planRound(ctx, p, segments)
		if err != nil {
			return err
		}
		for len(segments) > 0 && segments[0].Base < plan.upTo {
			run := b.nextToCompact(p, segments, plan.upTo)
			if err := b.compactRun(ctx, p, run, plan); err != nil {
				return err
			}
			segments = segments[len(run):]
		}
		p.compactedTo = plan.upTo
		if b.upkeep.waiting.Load() > 0 {
			return errGaveWay
		}
	}
}

func (b *Broker) compactable(p *Partition) []storage.Segment {
	segments, owed := settledPrefix(p.log.Segments()), b.keptFrom(p)
	lag := p.topic.Settings().MinCompactionLag
	for i, seg := range segments {
		if seg.End > owed || b.Uptime()-seg.Touched < lag {
			return segments[:i]
		}
	}
	return segments
}

func (b *Broker) tombstonesDue(p *Partition, seg storage.Segment) bool {
	return seg.Compacted != 0 && b.Uptime()-seg.Compacted >= p.topic.Settings().TombstoneRetention
}

func (b *Broker) compactionDue(p *Partition, segments []storage.Segment, urgent bool) bool {
	settings := p.topic.Settings()
	var dirty, total int64
	for _, seg := range segments {
		total += seg.Bytes
		if seg.Compacted == 0 && seg.Bytes > 0 {
			dirty += seg.Bytes
			urgent = urgent || seg.Base < p.compactedTo || b.Uptime()-seg.Begun >= settings.MaxCompactionLag
		} else if seg.Tombstones && b.tombstonesDue(p, seg) {
			return true
		}
	}
	return dirty > 0 && (urgent || float64(dirty) >= settings.MinDirtyRatio*float64(total))
}

func (b *Broker) planRound(ctx context.Context, p *Partition, segments []storage.Segment) (plan round, err error) {
	plan.lastRecord, plan.end = -1, p.HighWatermark()
	if plan.newest, plan.upTo, err = b.newestByKey(ctx, p, segments); err != nil {
		return plan, err
	}
	err = p.eachBatch(ctx, plan.end-1, plan.end, func(stored batch.Batch) error {
		return stored.Each(maxStoredRecord, func(r *batch.Record) error {
			plan.lastRecord = r.Offset
			return nil
		})
	})
	return plan, err
}

// newestByKey reads the uncompacted records until the table is full, and returns where it stopped.
func (b *Broker) newestByKey(ctx context.Context, p *Partition, segments []storage.Segment) (newestOffsets, int64, error) {
	upTo := segments[len(segments)-1].End
	from := upTo
	for _, seg := range segments {
		if seg.Compacted == 0 {
			from = max(seg.Base, min(p.compactedTo, seg.End))
			break
		}
	}
	newest, limit := make(newestOffsets), int(b.opts.MemoryLimit/memoryPerCompactedKey)
	err := p.eachBatch(ctx, from, upTo, func(stored batch.Batch) error {
		return stored.Each(maxStoredRecord, func(r *batch.Record) error {
			if r.Offset < from || r.Key == nil {
				return nil
			}
			key := hashKey(r.Key)
			if _, known := newest[key]; !known && len(newest) == limit {
				upTo = r.Offset
				return errStop
			}
			newest[key] = r.Offset
			return nil
		})
	})
	return newest, upTo, err
}

// nextToCompact returns the first segments that are to become one. Those whose
// tombstones are waiting stay apart, so that joining never restarts the wait.
func (b *Broker) nextToCompact(p *Partition, segments []storage.Segment, upTo int64) []storage.Segment {
	limit := min(p.topic.Settings().SegmentBytes, b.store.SegmentBytes())
	waiting := func(seg storage.Segment) bool { return seg.Tombstones && !b.tombstonesDue(p, seg) }
	size, n := segments[0].Bytes, 1
	for ; n < min(len(segments), storage.MaxRun); n++ {
		next := segments[n]
		size += next.Bytes
		if size > limit || next.End > upTo || waiting(segments[n-1]) || waiting(next) || !storage.CanJoin(segments[0].Base, next.End) {
			break
		}
	}
	return segments[:n]
}

func (b *Broker) compactRun(ctx context.Context, p *Partition, run []storage.Segment, plan round) error {
	last := run[len(run)-1]
	if len(run) == 1 && last.Compacted != 0 {
		if stale, err := b.holdsStale(ctx, p, last, plan); err != nil || !stale {
			return err
		}
	}
	err := b.rewrite(ctx, p, run, func(out *storage.Rewriter) (mark storage.Mark, err error) {
		rc := recoder{out: out}
		for _, seg := range run {
			due := b.tombstonesDue(p, seg)
			err := p.eachBatch(ctx, seg.Base, seg.End, func(stored batch.Batch) error {
				return rc.add(stored, stored.Codec(), func(r *batch.Record) bool {
					kept := plan.keeps(r, due)
					mark.Tombstones = mark.Tombstones || (kept && !due && r.Key != nil && r.Value == nil)
					return kept
				})
			})
			if err != nil {
				return mark, err
			}
		}
		switch {
		case len(run) == 1 && last.Compacted != 0:
			mark.Compacted = last.Compacted
		case last.End <= plan.upTo:
			mark.Compacted = max(b.Uptime(), 1)
		default:
			mark.Tombstones = false // the next round comes back to this segment
		}
		if last.End == plan.end && rc.open {
			rc.builder.Extend(plan.end)
		}
		return mark, rc.flush()
	})
	if err == nil {
		b.counts.compacted.Add(int64(len(run)))
	}
	return err
}

// keeps spares records without a key, which were stored before the topic was compacted.
func (plan round) keeps(r *batch.Record, tombstonesDue bool) bool {
	return r.Key == nil || r.Offset == plan.lastRecord || (plan.newest[hashKey(r.Key)] <= r.Offset && (r.Value != nil || !tombstonesDue))
}

// holdsStale spares the card a rewrite that would change nothing.
func (b *Broker) holdsStale(ctx context.Context, p *Partition, seg storage.Segment, plan round) (bool, error) {
	due := b.tombstonesDue(p, seg)
	if seg.Tombstones && due {
		return true, nil
	}
	errStale := errors.New("stale")
	err := p.eachBatch(ctx, seg.Base, seg.End, func(stored batch.Batch) error {
		return stored.Each(maxStoredRecord, func(r *batch.Record) error {
			if !plan.keeps(r, due) {
				return errStale
			}
			return nil
		})
	})
	if errors.Is(err, errStale) {
		return true, nil
	}
	return false, err
}
