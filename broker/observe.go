package broker

import (
	"context"

	"ferry/storage"
	"ferry/storage/batch"
)

// Segments describes the partition's segments, oldest first.
func (p *Partition) Segments() []storage.Segment { return p.log.Segments() }

// EachRecord calls fn with the records from one offset up to another. A record is
// valid only during the call, and fn must not block.
func (p *Partition) EachRecord(ctx context.Context, from, to int64, fn func(*batch.Record)) error {
	from = max(from, p.LogStart())
	return p.eachBatch(ctx, from, to, func(b batch.Batch) error {
		return b.Each(maxStoredRecord, func(r *batch.Record) error {
			if r.Offset >= from && r.Offset < to {
				fn(r)
			}
			return nil
		})
	})
}
