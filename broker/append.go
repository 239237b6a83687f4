package broker

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"ferry/broker/dedup"
	"ferry/storage"
	"ferry/storage/batch"
	"ferry/storage/state"
)

// recordSlack is what a record's key and headers may add to the largest payload.
const recordSlack = 256 << 10

// Message is one record on its way into a partition.
type Message struct {
	Partition *Partition
	// Record needs no offset. One spare slot in its Headers saves an allocation.
	Record batch.Record
	// GUID is the record's identity. Without one it is minted.
	GUID []byte

	// Offset is where Append stored the record, or -1.
	Offset int64
	// Repeat says that the record was there already, and was not stored again.
	Repeat bool

	size   int
	key    dedup.Key
	keyed  bool
	minted [dedup.GUIDSize]byte
}

// CheckMessage reports why a message can never be stored.
func (b *Broker) CheckMessage(m *Message) error {
	t := m.Partition.topic
	settings := &t.shape.Load().settings
	limit := settings.MaxMessageBytes
	if t.internal() || ownTopic(t.name) {
		limit = b.opts.MaxMessageBytes + recordSlack
	}
	m.size = m.Record.MaxSize() + len(HeaderGUID) + max(len(m.GUID), dedup.GUIDSize) + 16 + storage.BatchOverhead
	switch {
	case t.Deleted():
		return fmt.Errorf("%w: %s was deleted", ErrUnknownTopic, t.name)
	case len(m.Record.Value) > limit:
		return fmt.Errorf("%w: a payload of %d bytes, and %s takes %d", ErrTooLarge, len(m.Record.Value), t.name, limit)
	case m.size > b.maxRecord():
		return fmt.Errorf("%w: a record of %d bytes with its key and headers, and the limit is %d", ErrTooLarge, m.size, b.maxRecord())
	case settings.Compact && m.Record.Key == nil:
		return fmt.Errorf("%w: %s is compacted, so every record needs a key", ErrInvalidRecord, t.name)
	}
	return nil
}

// maxRecord bounds one record, decompressed.
func (b *Broker) maxRecord() int { return b.opts.MaxMessageBytes + 2*recordSlack }

// Append stores all of msgs or none, atomically with ops, and adds the header
// ferry-guid to each record. It has copied the records when it returns. They
// may be acknowledged, repeats too, once the commit is done. If they exceed
// MaxWrite, a crash may keep them without ops, but never the reverse.
//
// In a cluster it gives each message a GUID and leaves the rest to Cluster.Forward.
func (b *Broker) Append(ctx context.Context, msgs []Message, ops ...state.Op) (*Commit, error) {
	return b.AppendWith(ctx, msgs, ops, OpsAfter)
}

// AppendWith is Append with a choice that matters only in a cluster.
func (b *Broker) AppendWith(ctx context.Context, msgs []Message, ops []state.Op, order OpsOrder) (*Commit, error) {
	if !b.Clustered() {
		return b.AppendLocal(ctx, msgs, ops...)
	}
	for i := range msgs {
		m := &msgs[i]
		if err := b.CheckMessage(m); err != nil {
			return nil, err
		}
		if p := m.Partition; len(m.GUID) == 0 && !p.Internal() {
			m.GUID = p.prefix.AppendMinted(nil, p.minted.Add(1))
		}
	}
	return b.opts.Cluster.Forward(ctx, msgs, ops, order)
}

// AppendLocal is Append for internal logs and the partitions that this node
// leads. Its commit waits for their in-sync replicas.
func (b *Broker) AppendLocal(ctx context.Context, msgs []Message, ops ...state.Op) (*Commit, error) {
	claim := storage.Ingest
	var rc *receipt
	if b.Clustered() {
		rc = new(receipt)
		if len(msgs) > 0 && !slices.ContainsFunc(msgs, func(m Message) bool { return !ownTopic(m.Partition.topic.name) }) {
			claim = storage.Reserved
		}
	}
	c, err := b.append(ctx, msgs, ops, claim, rc)
	if err != nil {
		b.counts.refuse(len(msgs), err)
		return nil, err
	}
	if rc == nil {
		return b.acknowledgeable(c), nil
	}
	return rc.await(c, len(ops) > 0 || slices.ContainsFunc(msgs, func(m Message) bool { return m.Partition.Internal() })), nil
}

// AppendReserved stores a record in one of Ferry's own topics, even when storage is full.
func (b *Broker) AppendReserved(ctx context.Context, topic string, r batch.Record, ops ...state.Op) (*Commit, error) {
	if !ownTopic(topic) {
		return nil, fmt.Errorf("%w: %q is not one of Ferry's own", ErrInvalidTopic, topic)
	}
	t, err := b.ensureOwnTopic(ctx, topic)
	if err != nil {
		return nil, err
	}
	msgs := []Message{{Partition: t.Partition(0), Record: r}}
	if b.Clustered() {
		return b.Append(ctx, msgs, ops...)
	}
	return b.append(ctx, msgs, ops, storage.Reserved, nil)
}

// acknowledgeable returns the commit that an acknowledgement must wait for.
func (b *Broker) acknowledgeable(c *Commit) *Commit {
	if b.opts.SyncInterval > 0 {
		return storage.Finished
	}
	return c
}

func (b *Broker) append(ctx context.Context, msgs []Message, ops []state.Op, claim storage.Claim, rc *receipt) (*Commit, error) {
	size, err := b.store.CheckOps(ops)
	if err != nil {
		return nil, err
	}
	for i := range msgs {
		if err := b.prepare(&msgs[i]); err != nil {
			return nil, err
		}
		size += msgs[i].size
	}
	return b.update(ctx, size, claim, func(tx *storage.Tx) error {
		for i := range msgs {
			if err := msgs[i].Partition.checkLeads(AcksAll); err != nil {
				return err
			}
			if err := msgs[i].Partition.reserve(tx, msgs[i].size, claim); err != nil {
				return err
			}
		}
		for i := range msgs {
			b.appendMessage(tx, &msgs[i], rc)
			rc.rely(tx, msgs[i].Partition)
		}
		tx.Put(ops...)
		return nil
	})
}

// update runs fn again after making room, should it find storage full.
func (b *Broker) update(ctx context.Context, size int, claim storage.Claim, fn func(*storage.Tx) error) (*Commit, error) {
	for tries := 0; ; tries++ {
		c, err := b.store.Update(ctx, size, fn)
		// Others may take the room that was made, but not for ever.
		if !errors.Is(err, ErrFull) || errors.Is(err, errCrowding) || tries == 8 || !b.makeRoom(ctx, int64(size), claim) {
			return c, err
		}
	}
}

var errCrowding = fmt.Errorf("%w: upstream refuses this topic, and it has had its share", ErrFull)

func (p *Partition) reserve(tx *storage.Tx, size int, claim storage.Claim) error {
	if p.topic.crowding.Load() {
		return fmt.Errorf("topic %s: %w", p.topic.name, errCrowding)
	}
	return tx.Reserve(p.log, size, claim)
}

// prepare does all that needs no lock.
func (b *Broker) prepare(m *Message) error {
	if err := b.CheckMessage(m); err != nil {
		return err
	}
	p := m.Partition
	m.keyed = false
	if p.topic.internal() {
		return nil
	}
	if len(m.GUID) == 0 {
		p.prefix.AppendMinted(m.minted[:0], p.minted.Add(1))
	}
	// A dead letter's identity is its own, whatever headers it came with.
	if b.opts.DedupWindow > 0 && !ownTopic(p.topic.name) {
		m.key, m.keyed = p.topic.identify(p.topic.shape.Load().settings.GUIDHeader, m.guid(), &m.Record)
	}
	return nil
}

func (m *Message) guid() []byte {
	if len(m.GUID) > 0 {
		return m.GUID
	}
	return m.minted[:]
}

func (b *Broker) appendMessage(tx *storage.Tx, m *Message, rc *receipt) {
	p, r := m.Partition, &m.Record
	if m.Repeat = m.keyed && !p.admitGUID(tx, m.key, rc); m.Repeat {
		m.Offset = -1
		b.counts.repeats.Add(1)
		return
	}
	headers, timestamp := r.Headers, r.Timestamp
	if !p.topic.internal() {
		if own, _ := r.Header(HeaderGUID); len(own) == 0 || !ownTopic(p.topic.name) {
			r.Headers = append(r.Headers, batch.Header{Key: headerGUID, Value: m.guid()})
		}
		b.counts.records.Add(1)
	}
	if p.topic.shape.Load().settings.LogAppendTime {
		r.Timestamp = b.opts.Clock.Now().UnixMilli()
	}
	tx.AppendRecord(p.log, r)
	m.Offset, r.Timestamp = r.Offset, timestamp
	r.Headers = r.Headers[:len(headers)]
}

// WaitWritable returns when an append that met ErrFull or ErrUnavailable is worth trying again.
func (b *Broker) WaitWritable(ctx context.Context) error {
	// Another program may free the disk at any time, and nothing tells of that.
	timer := time.NewTimer(time.Second)
	defer timer.Stop()
	select {
	case <-b.upkeep.nextRelief():
	case <-timer.C:
	case <-b.upkeep.ctx.Done():
		return ErrClosed
	case <-ctx.Done():
		return ctx.Err()
	}
	return nil
}
