package broker

import (
	"context"
	"slices"

	"ferry/storage"
)

// hiddenBytes is how much deleted data an active segment holds before it is
// worth a roll and a checkpoint.
const hiddenBytes = 256 << 10

// RetentionBytes is the size beyond which a partition is trimmed, or -1.
func (b *Broker) RetentionBytes(p *Partition) int64 {
	limit := p.topic.Settings().RetentionBytes
	if p.topic.internal() {
		limit = min(limit, b.store.Usage().Capacity/4)
	}
	return limit
}

// keptFrom returns the first offset that a mirror is owed, or that the replicas do not all have.
func (b *Broker) keptFrom(p *Partition) int64 { return min(b.holds.owedFrom(p), p.replicatedEnd()) }

// expired returns the oldest segments that the topic's settings no longer
// keep. It stops at the first that a mirror is owed.
func (b *Broker) expired(p *Partition, segments []storage.Segment) []storage.Segment {
	settings, uptime := p.topic.Settings(), b.Uptime()
	start, owed := p.LogStart(), b.keptFrom(p)
	var total int64
	for _, seg := range segments {
		total += seg.Bytes
	}
	limit := b.RetentionBytes(p)
	for i, seg := range segments {
		var gone bool
		switch {
		case seg.Active && seg.Bytes == 0:
		case seg.End <= start:
			gone = !seg.Active || seg.Bytes >= hiddenBytes
		case settings.Delete && seg.End <= owed && p.Leads(): // a follower goes by its leader's start
			old := settings.Retention >= 0 && uptime-seg.Touched >= settings.Retention
			gone = old || (limit >= 0 && total-seg.Bytes >= limit)
		}
		if !gone {
			return segments[:i]
		}
		total -= seg.Bytes
	}
	return segments
}

func settledPrefix(segments []storage.Segment) []storage.Segment {
	if i := slices.IndexFunc(segments, func(seg storage.Segment) bool { return !seg.Settled }); i >= 0 {
		return segments[:i]
	}
	return segments
}

// remove deletes settled segments that nobody is owed.
func (b *Broker) remove(ctx context.Context, p *Partition, segments []storage.Segment) error {
	for run := range slices.Chunk(segments, storage.MaxRun) {
		if err := p.log.Remove(ctx, run, 0, nil); err != nil {
			return err
		}
		for _, seg := range run {
			b.counts.removedBytes.Add(seg.Bytes)
		}
	}
	return nil
}
