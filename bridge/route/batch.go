package route

import (
	"context"
	"errors"
	"slices"
	"sync"

	"ferry/broker"
	"ferry/storage/state"
)

// A batch that once grew beyond these gives the memory back.
const (
	keptMessages = 2048
	keptHeaders  = 4 * keptMessages
	keptBytes    = 256 << 10
)

// Batch collects messages for one append, without allocating once it has grown.
// It belongs to one goroutine at a time.
type Batch struct {
	router   *Router
	arena    arena
	drafts   []draft // one for each message; an included one has no rule
	messages []broker.Message
	unstored []unstored
	offsets  []int64 // of the last append
	bytes    int
}

// unstored is a message that a rule excluded or, with no rule, that none matched.
type unstored struct {
	rule  *rule
	topic []byte
}

var batches = sync.Pool{New: func() any { return new(Batch) }}

// NewBatch returns an empty batch from a pool.
func (r *Router) NewBatch() *Batch {
	b := batches.Get().(*Batch)
	b.router = r
	return b
}

// Release returns the batch to the pool, dropping any messages in it.
func (b *Batch) Release() {
	b.Reset()
	b.router, b.offsets = nil, emptied(b.offsets, keptMessages)
	batches.Put(b)
}

// Reset drops the messages, uncounted.
func (b *Batch) Reset() {
	b.unstored = emptied(b.unstored, keptMessages)
	b.drafts, b.messages = emptied(b.drafts, keptMessages), emptied(b.messages, keptMessages)
	b.arena = arena{
		bytes:   emptied(b.arena.bytes, keptBytes),
		headers: emptied(b.arena.headers, keptHeaders),
		scratch: emptied(b.arena.scratch, keptBytes),
	}
	b.bytes = 0
}

func emptied[T any](s []T, kept int) []T {
	if cap(s) > kept {
		return nil
	}
	clear(s)
	return s[:0]
}

// Len is the number of records waiting to be appended.
func (b *Batch) Len() int { return len(b.messages) }

// Bytes bounds the encoded size of those records, less their GUIDs.
func (b *Batch) Bytes() int { return b.bytes }

// Add routes m and reports whether it became a record; one that is excluded or
// matches no route should be acknowledged all the same. The bytes that m refers
// to must stay valid until Append succeeds.
//
// After an error the batch is as it was. broker.ErrTooLarge and ErrInvalidRecord
// are final for the message. Any other comes from creating a topic, the only
// time that Add blocks.
func (b *Batch) Add(ctx context.Context, m *Message) (stored bool, err error) {
	r := b.router
	rule := r.table.Load().find(view(m.Topic))
	if rule == nil || rule.Exclude {
		b.unstored = append(b.unstored, unstored{rule, m.Topic})
		return false, nil
	}
	n := len(b.messages)
	b.drafts, b.messages = append(b.drafts, draft{rule: rule, expendable: m.Expendable}), append(b.messages, broker.Message{})
	d, message := &b.drafts[n], &b.messages[n]
	before := b.arena
	if err = b.arena.fill(d, m, r.broker.Clock().Now().UnixMilli()); err == nil {
		err = b.place(ctx, d, message)
	}
	if err != nil {
		*d, *message = draft{}, broker.Message{}
		b.drafts, b.messages, b.arena = b.drafts[:n], b.messages[:n], before
		return false, err
	}
	b.bytes += d.record.MaxSize()
	return true, nil
}

// Include adds a message that needs no routing to the same append, and returns
// its index for Offset.
func (b *Batch) Include(m broker.Message) int {
	b.drafts, b.messages = append(b.drafts, draft{}), append(b.messages, m)
	b.bytes += m.Record.MaxSize()
	return len(b.messages) - 1
}

// Offset returns where the last successful Append stored an included message.
func (b *Batch) Offset(index int) int64 { return b.offsets[index] }

// place finds the draft's partition. What its own topic would refuse, for its
// size limit or for lack of a key, may still fit the fallback topic.
func (b *Batch) place(ctx context.Context, d *draft, message *broker.Message) error {
	for {
		topic, err := b.router.topicFor(ctx, d, &b.arena)
		if err != nil {
			return err
		}
		partitions := topic.Partitions()
		*message = broker.Message{Partition: partitions[d.partition(int32(len(partitions)))], Record: d.record, GUID: d.guid}
		err = b.router.broker.CheckMessage(message)
		switch {
		case err == nil:
			return nil
		case errors.Is(err, broker.ErrUnknownTopic) && ctx.Err() == nil: // deleted just now
		case d.fallsBack() || len(d.record.Value) > b.router.broker.MaxMessageBytes():
			return err
		default:
			d.lapses.add(noTopic)
		}
	}
}

// Append stores the records, atomically with ops, counts every message that was
// added, and empties the batch. After an error the batch is unchanged, and Append
// may be called again. With nothing to store the commit is nil.
func (b *Batch) Append(ctx context.Context, ops ...state.Op) (*broker.Commit, error) {
	return b.AppendWith(ctx, ops, broker.OpsAfter)
}

// AppendWith is Append with a choice of when a cluster writes the ops.
func (b *Batch) AppendWith(ctx context.Context, ops []state.Op, order broker.OpsOrder) (commit *broker.Commit, err error) {
	switch {
	case len(b.messages) > 0:
		if commit, err = b.router.broker.AppendWith(ctx, b.messages, ops, order); stale(err) {
			if err = b.placeAgain(ctx); err == nil {
				commit, err = b.router.broker.AppendWith(ctx, b.messages, ops, order)
			}
		}
	case len(ops) > 0:
		commit, err = b.router.broker.State().Write(ctx, ops...)
	}
	if err != nil {
		return nil, err
	}
	b.offsets = b.offsets[:0]
	for i := range b.messages {
		b.offsets = append(b.offsets, b.messages[i].Offset)
	}
	b.router.count(b.drafts, b.unstored)
	b.Reset()
	return commit, nil
}

// Shed drops the expendable messages whose topic is being refused, which would hold up the
// others, and returns their number. It changes the indexes that Include gave.
func (b *Batch) Shed() (count int) {
	kept := 0
	for i := range b.drafts {
		if d := &b.drafts[i]; d.expendable && b.messages[i].Partition.Topic().Refused() {
			b.bytes -= d.record.MaxSize()
			continue
		}
		b.drafts[kept], b.messages[kept] = b.drafts[i], b.messages[i]
		kept++
	}
	count = len(b.drafts) - kept
	b.drafts, b.messages = slices.Delete(b.drafts, kept, kept+count), slices.Delete(b.messages, kept, kept+count)
	return count
}

// stale recognises what happens when a topic is deleted or altered after Add.
func stale(err error) bool {
	return err != nil && (errors.Is(err, broker.ErrUnknownTopic) || errors.Is(err, broker.ErrTooLarge) || errors.Is(err, broker.ErrInvalidRecord))
}

func (b *Batch) placeAgain(ctx context.Context) error {
	for i := range b.drafts {
		if d := &b.drafts[i]; d.rule != nil {
			if err := b.place(ctx, d, &b.messages[i]); err != nil {
				return err
			}
		}
	}
	return nil
}
