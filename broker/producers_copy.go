package broker

import (
	"context"
	"encoding/binary"
	"errors"

	"ferry/storage"
	"ferry/storage/state"
)

// A follower learns producers from their batches. Where the leader has removed
// or compacted those, it sends a copy of its entries: the version byte, then
// for each an id, a length and the stored form. Without a copy the follower
// doubts all that it knows, and a batch could overtake an earlier one's retry.
const maxProducersCopy = 16 << 10

// copyProducers returns the producers that wrote to p from an offset on, as they
// stood at end. It returns nil if they are too many, or not all known.
func (p *Partition) copyProducers(ctx context.Context, from, end int64) (data []byte, err error) {
	b := p.topic.broker
	_, err = b.store.Update(ctx, 0, func(*storage.Tx) error {
		if ps := &b.producers; p.notes.MissedTo > from || ps.evicted || len(ps.table) >= ps.limit {
			return nil
		}
		data = []byte{stateVersion}
		for pr := b.producers.oldest; pr != nil && len(data) <= maxProducersCopy; pr = pr.newer {
			if pr.key.partition != p || pr.end <= from {
				continue
			}
			then := *pr
			if then.end > end {
				then.rollBack(end)
			}
			value := then.encode()
			data = append(appendVarints(data, pr.key.id, int64(len(value))), value...)
		}
		return nil
	})
	if len(data) > maxProducersCopy {
		data = nil
	}
	return data, err
}

var errBadProducers = errors.New("the leader's copy of its producers is malformed")

func decodeProducers(p *Partition, data []byte) (list []*producer, err error) {
	if len(data) == 0 {
		return nil, nil
	}
	if data[0] != stateVersion {
		return nil, errBadProducers
	}
	for rest := data[1:]; len(rest) > 0; {
		id, n := binary.Varint(rest)
		size, m := binary.Varint(rest[max(n, 0):])
		if n <= 0 || m <= 0 || size < 0 || size > int64(len(rest)-n-m) {
			return nil, errBadProducers
		}
		pr := decodeProducer(producerKey{p, id}, rest[n+m:][:size])
		if pr == nil {
			return nil, errBadProducers
		}
		list, rest = append(list, pr), rest[n+m:][size:]
	}
	return list, nil
}

// adopt takes a leader's entry, and returns what makes that durable, as recordUnstored does.
func (ps *producers) adopt(given *producer) []state.Op {
	pr := ps.use(given.key)
	pr.end, pr.next, pr.epoch, pr.incomplete = given.end, given.next, given.epoch, given.incomplete
	pr.count, pr.recent, pr.journalUntil = given.count, given.recent, ps.snapshots+journalHalves
	return pr.ops()
}
