package broker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"ferry/broker/dedup"
	"ferry/storage"
	"ferry/storage/batch"
	"ferry/storage/state"
)

const (
	gapNotePrefix = "gap/"
	// maxNotesAtOnce bounds the notes that one pass holds in memory.
	maxNotesAtOnce = 1024
	relayPatience  = 10 * time.Second
)

// gapNote is a gap on its way to ferry-gaps. In a cluster another node may lead that topic, so the
// commit that loses records leaves a note in this node's own state.
//
// What a follower drops is not lost yet. Its note becomes due only if it comes to lead the partition
// while those records are owed.
type gapNote struct {
	Gap
	Due  bool   `json:"due"`
	Log  string `json:"log,omitempty"` // the partition's state name
	GUID string `json:"guid"`          // the same if the relay has to repeat it

	key string
}

func (b *Broker) newGapNote(gap Gap) gapNote {
	n := gapNote{Gap: gap, Due: true, GUID: string(dedup.NewPrefix().AppendMinted(nil, 0))}
	if t := b.Topic(gap.Topic); t != nil && t.Partition(gap.Partition) != nil {
		p := t.Partition(gap.Partition)
		n.Log, n.Due = p.stateName(), p.Leads()
	}
	n.key = fmt.Sprintf("%s%s/%020d/%s", gapNotePrefix, n.Log, gap.From, n.GUID)
	return n
}

func (n gapNote) store() state.Op { return state.Op{Key: n.key, Value: encode(n)} }

func (n gapNote) discard() state.Op { return state.Op{Key: n.key} }

var errEnoughNotes = errors.New("enough notes")

// gapNotes returns some of the notes that wanted accepts, by partition and offset.
func (b *Broker) gapNotes(prefix string, wanted func(gapNote) bool) (notes []gapNote, err error) {
	err = b.store.Scan(prefix, func(key string, value []byte) error {
		if n := (gapNote{key: key}); json.Unmarshal(value, &n) == nil && wanted(n) {
			notes = append(notes, n)
		}
		if len(notes) == maxNotesAtOnce {
			return errEnoughNotes
		}
		return nil
	})
	if errors.Is(err, errEnoughNotes) {
		err = nil
	}
	return notes, err
}

// adoptGaps makes due what a new leader lacks from a mirror's position on.
func (b *Broker) adoptGaps(ctx context.Context, p *Partition, position int64) error {
	b.holds.sorting.Lock()
	defer b.holds.sorting.Unlock()
	for {
		notes, err := b.gapNotes(gapNotePrefix+p.stateName()+"/", func(n gapNote) bool { return !n.Due && n.To > position })
		if err != nil || len(notes) == 0 {
			return err
		}
		ops := make([]state.Op, len(notes))
		for i, n := range notes {
			n.Due, n.From = true, max(n.From, position)
			n.Records = min(n.Records, n.To-n.From)
			ops[i] = n.store()
		}
		if err := b.writeAll(ctx, ops); err != nil {
			return err
		}
		signal(b.holds.noted)
		c, err := b.store.Write(ctx)
		if err := await(ctx, c, err); err != nil {
			return err
		}
	}
}

// reportNotesOfCluster reports the notes of a node that has left its cluster. No other has those records now.
func (b *Broker) reportNotesOfCluster(ctx context.Context) error {
	for !b.Clustered() && !b.holds.notesReported {
		notes, err := b.gapNotes(gapNotePrefix, func(gapNote) bool { return true })
		if err != nil {
			return err
		}
		for _, n := range notes {
			if _, err := b.reportOwnGap(ctx, n.Gap, storage.Reserved); err != nil {
				return err
			}
			if _, err := b.store.Write(ctx, n.discard()); err != nil {
				return err
			}
		}
		b.holds.notesReported = len(notes) == 0
	}
	return nil
}

// relayGaps runs in a cluster until ctx ends. It has no timer while there is no note.
func (b *Broker) relayGaps(ctx context.Context) {
	for {
		var again <-chan time.Time
		if left, err := b.relayGapNotes(ctx); left || err != nil {
			again = time.After(upkeepEvery)
		}
		select {
		case <-ctx.Done():
			return
		case <-b.holds.noted:
		case <-again:
		}
	}
}

// relayGapNotes publishes the notes that are due, and reports whether there were any at all.
func (b *Broker) relayGapNotes(ctx context.Context) (found bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, relayPatience)
	defer cancel()
	// The update that signalled may not have ended yet, and a report must not outlive its loss in a crash.
	if c, err := b.store.Write(ctx); err != nil {
		return true, err
	} else if err := c.Wait(ctx); err != nil {
		return true, err
	}
	if found, err = b.tidyGapNotes(ctx); err != nil {
		return found, err
	}
	due, err := b.gapNotes(gapNotePrefix, func(n gapNote) bool { return n.Due })
	for _, n := range due {
		r := b.gapRecord(n.Gap)
		r.Headers = []batch.Header{{Key: headerGUID, Value: []byte(n.GUID)}}
		c, err := b.AppendReserved(ctx, TopicGaps, r)
		if err = await(ctx, c, err); err == nil {
			_, err = b.store.Write(ctx, n.discard())
		}
		if err != nil {
			return true, err
		}
	}
	return found || len(due) > 0, err
}

// tidyGapNotes discards a follower's notes once their records are delivered, and joins those that adjoin.
func (b *Broker) tidyGapNotes(ctx context.Context) (found bool, err error) {
	b.holds.sorting.Lock()
	defer b.holds.sorting.Unlock()
	notes, err := b.gapNotes(gapNotePrefix, func(n gapNote) bool { return !n.Due })
	if err != nil || len(notes) == 0 {
		return false, err
	}
	partitions := b.partitionsByStateName()
	var last gapNote
	for _, n := range notes {
		var ops []state.Op
		switch p := partitions[n.Log]; {
		case p == nil || b.holds.deliveredTo(p) >= n.To:
			ops = append(ops, n.discard())
		case last.Log == n.Log && last.Reason == n.Reason && last.To == n.From:
			last.To, last.Records = n.To, last.Records+n.Records
			ops = append(ops, last.store(), n.discard())
		default:
			last = n
			continue
		}
		if _, err := b.store.Write(ctx, ops...); err != nil {
			return true, err
		}
	}
	return true, nil
}
