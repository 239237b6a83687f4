package broker

import (
	"context"
	"fmt"
	"math"
	"strings"

	"ferry/storage"
	"ferry/storage/batch"
	"ferry/storage/state"
)

// Why the broker itself drops records.
const (
	reasonOverflow = "overflow"
	reasonDamage   = "damage"
	reasonDeleted  = "deleted"
)

const (
	maxGapDetail = 512
	// maxGapBytes bounds what one of the broker's own reports adds to a commit.
	maxGapBytes = 1536
)

// Gap reports records that will never reach upstream, so that the centre can
// tell a gap from silence.
type Gap struct {
	Topic     string `json:"topic"`
	Partition int32  `json:"partition"`
	From      int64  `json:"from"`
	To        int64  `json:"to"` // the first offset that is not in the gap
	// Records is how many the offsets held, or where that is not known, how many they could.
	Records int64  `json:"records"`
	Reason  string `json:"reason"`
	Detail  string `json:"detail,omitempty"`
}

func (p *Partition) gap(from, to int64, reason, detail string) Gap {
	return Gap{Topic: p.topic.name, Partition: p.index, From: from, To: to, Records: to - from, Reason: reason, Detail: detail}
}

// ReportGap counts and logs a gap and stores it in ferry-gaps, atomically with ops.
func (b *Broker) ReportGap(ctx context.Context, gap Gap, ops ...state.Op) (*Commit, error) {
	c, err := b.AppendReserved(ctx, TopicGaps, b.gapRecord(gap), ops...)
	if err == nil {
		b.noteGaps([]Gap{gap})
	}
	return c, err
}

// reportOwnGap is ReportGap without a search for room, which upkeep cannot
// start while it has the turn.
func (b *Broker) reportOwnGap(ctx context.Context, gap Gap, claim storage.Claim) (*Commit, error) {
	topic, err := b.gapsTopic(ctx)
	if err != nil {
		return nil, err
	}
	c, err := b.store.Update(ctx, maxGapBytes, func(tx *storage.Tx) error { return b.appendGaps(tx, topic, []Gap{gap}, claim) })
	if err == nil {
		b.noteGaps([]Gap{gap})
	}
	return c, err
}

// gapsTopic returns what appendGaps needs, which in a cluster is nothing.
func (b *Broker) gapsTopic(ctx context.Context) (*Topic, error) {
	if b.Clustered() {
		return nil, nil
	}
	return b.ensureOwnTopic(ctx, TopicGaps)
}

func (b *Broker) gapRecord(gap Gap) batch.Record {
	if len(gap.Detail) > maxGapDetail {
		gap.Detail = strings.ToValidUTF8(gap.Detail[:maxGapDetail], "")
	}
	return batch.Record{
		Timestamp: b.opts.Clock.Now().UnixMilli(),
		Key:       fmt.Appendf(nil, "%s/%s/%d", b.opts.NodeName, gap.Topic, gap.Partition),
		Value: encode(struct {
			Node     string `json:"node"`
			Instance string `json:"instance"`
			Gap
		}{b.opts.NodeName, b.InstanceID(), gap}),
	}
}

// appendGaps adds reports to an update, so that they hold exactly if the loss does.
func (b *Broker) appendGaps(tx *storage.Tx, topic *Topic, gaps []Gap, claim storage.Claim) error {
	if b.Clustered() {
		for _, gap := range gaps {
			note := b.newGapNote(gap)
			if tx.Put(note.store()); !note.Due {
				b.holds.followerGaps.Add(1)
			}
			signal(b.holds.noted)
		}
		return nil
	}
	msgs := make([]Message, len(gaps))
	for i, gap := range gaps {
		m := &msgs[i]
		m.Partition, m.Record = topic.Partition(0), b.gapRecord(gap)
		if err := b.prepare(m); err != nil {
			return err
		}
		if err := tx.Reserve(m.Partition.log, m.size, claim); err != nil {
			return err
		}
	}
	for i := range msgs {
		b.appendMessage(tx, &msgs[i], nil)
	}
	return nil
}

// reportDamage turns the holes that reads and recovery have found into gaps,
// unless another replica may have those records.
func (b *Broker) reportDamage(ctx context.Context, p *Partition) error {
	if !p.Leads() || (p.replica != nil && len(p.Placement().ISR) > 1) {
		return nil
	}
	return b.reportDamageBefore(ctx, p, math.MaxInt64)
}

func (b *Broker) reportDamageBefore(ctx context.Context, p *Partition, end int64) error {
	if len(p.log.Damage()) == 0 {
		return nil
	}
	select {
	case b.upkeep.reporting <- struct{}{}:
		defer func() { <-b.upkeep.reporting }()
	case <-ctx.Done():
		return ctx.Err()
	}
	for _, d := range p.log.Damage() {
		if d.From >= end {
			continue
		}
		gap := p.gap(d.From, d.To, reasonDamage, fmt.Sprintf("segment %d is damaged", d.Segment))
		c, err := b.reportOwnGap(ctx, gap, storage.Reserved)
		if err := await(ctx, c, err); err != nil {
			return err
		}
		p.log.MarkReported(d)
	}
	return nil
}
