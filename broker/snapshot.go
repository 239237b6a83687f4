package broker

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"ferry/broker/dedup"
	"ferry/storage"
	"ferry/storage/batch"
	"ferry/storage/state"
)

const (
	dedupDir = "dedup"
	// archivedKey holds how many keys the dedup files had at the last checkpoint,
	// and then a 1 if they are tagged with their partitions, as in a cluster.
	archivedKey = "broker/archived-guids"
	// replayPatience is how long a start waits, in all, for reads of the logs' tails.
	replayPatience = 4 * time.Second
)

// guids is the dedup window with its copy on disk.
type guids struct {
	window *dedup.Window
	saved  uint64 // the window's count at the last snapshot
	// unsure holds keys that the files have beyond the last checkpoint. A killed
	// process may have left them unsynced, so they are saved again.
	unsure []dedup.Key
	// removed holds the keys that truncations took out since the last snapshot.
	removed []dedup.Key
	// backlog counts the keys that addBacklog has taken, the last when the window's count was backlogAt.
	backlog   int
	backlogAt uint64

	// The checkpoint's alone.
	archive       *dedup.Archive
	archiveFailed bool
}

// owner saves producer sequences and GUIDs in step with the logs.
type owner struct{ *Broker }

func (o owner) Snapshot() func() []state.Op {
	ops, keys := o.producers.snapshot(), o.guids.window.Since(o.guids.saved)
	removed := o.guids.removed
	if o.guids.removed = nil; len(removed) > 0 {
		o.guids.unsure = slices.DeleteFunc(o.guids.unsure, func(k dedup.Key) bool { return !o.guids.window.Has(k) })
	}
	if len(o.guids.unsure) > 0 {
		keys, o.guids.unsure = append(o.guids.unsure, keys...), nil
	}
	o.guids.saved = o.guids.window.Added()
	return func() []state.Op {
		slices.SortFunc(ops, func(a, b state.Op) int { return strings.Compare(a.Key, b.Key) })
		if len(keys)+len(removed) == 0 {
			return ops
		}
		archive := o.guids.archive
		held := int64(archive.Keys() + len(keys))
		if err := errors.Join(archive.Remove(removed), archive.Append(keys)); err != nil {
			o.log.Warn("could not save the newest GUIDs; the next start rebuilds them from the log", "error", err)
			o.guids.archiveFailed = true
		}
		if held = min(held, int64(o.opts.DedupWindow)); o.guids.archiveFailed {
			held = -1
		}
		value := appendVarints([]byte{stateVersion}, held)
		if o.Clustered() {
			value = appendVarints(value, 1)
		}
		return append(ops, state.Op{Key: archivedKey, Value: value})
	}
}

func (o owner) Bytes() int64 {
	unsaved := min(o.guids.window.Added()-o.guids.saved, uint64(o.opts.DedupWindow))
	return o.guids.archive.Bytes() + int64(unsaved)*17 + int64(len(o.producers.changed))*producerStateBytes
}

// loadSnapshot restores sequences and GUIDs, and catches up from the logs.
func (b *Broker) loadSnapshot() error {
	b.producers = newProducers(b.opts.MemoryLimit)
	if err := b.loadProducers(); err != nil {
		return err
	}
	whole, err := b.loadGUIDs()
	if err != nil {
		return err
	}
	recovery := b.store.Recovery()
	from := make(map[*Partition]int64)
	if !whole {
		from = b.newestRecords()
	}
	patience := replayPatience
	for p := range b.catalog.Load().eachPartition {
		start, rebuilding := from[p]
		if tail := p.log.RecoveryPoint(); !rebuilding || (tail < start && !recovery.StateLost) {
			start = tail
		}
		if p.topic.internal() {
			continue
		}
		if p.replica != nil && (recovery.StateLost || recovery.JournalDamaged) {
			p.notes.MissedTo = p.DurableEnd()
		}
		if err := b.replayPatiently(p, start, recovery.StateLost || recovery.JournalDamaged, &patience); err != nil {
			b.log.Warn("could not read a partition's newest records; a resend of them may be stored again",
				"topic", p.topic.name, "partition", p.index, "error", err)
			b.producers.doubt(func(pr *producer) bool { return pr.key.partition == p })
		}
	}
	if b.Clustered() {
		b.producers.doubt(func(pr *producer) bool { return max(pr.end, 0) < pr.key.partition.notes.MissedTo })
	} else if b.opts.SyncInterval > 0 { // acknowledged batches may be gone, and will not be sent again
		b.producers.doubt(func(*producer) bool { return true })
	}
	return nil
}

func (b *Broker) partitionsByStateName() map[string]*Partition {
	byName := make(map[string]*Partition)
	for p := range b.catalog.Load().eachPartition {
		byName[p.stateName()] = p
	}
	return byName
}

func (b *Broker) loadProducers() error {
	partitions := b.partitionsByStateName()
	var loaded []*producer
	err := b.store.Scan(producerPrefix, func(key string, value []byte) error {
		slash := strings.LastIndexByte(key, '/')
		id, _ := strconv.ParseInt(key[slash+1:], 10, 64) // a bad key is dropped below
		p := partitions[strings.TrimPrefix(key[:slash], producerPrefix)]
		// A resend must not be acknowledged on the word of a batch that the log has lost.
		if pr := decodeProducer(producerKey{p, id}, value); p != nil && pr != nil && pr.end <= p.DurableEnd() {
			loaded = append(loaded, pr)
		} else {
			b.stale = append(b.stale, state.Op{Key: key})
		}
		return nil
	})
	slices.SortFunc(loaded, func(a, b *producer) int { return cmp.Compare(a.used, b.used) })
	for _, pr := range loaded {
		if b.Clustered() {
			pr.journalUntil = journalHalves // it may be a leader's copy, and still in the journal
		}
		b.producers.insert(pr)
		b.producers.uses = pr.used
	}
	return err
}

// loadGUIDs reports false if the files cannot be trusted, and then leaves the window empty.
func (b *Broker) loadGUIDs() (whole bool, err error) {
	g := &b.guids
	g.window = dedup.NewWindow(b.opts.DedupWindow)
	if g.archive, err = dedup.OpenArchive(b.opts.FS, filepath.Join(b.opts.DataDir, dedupDir), g.window); err != nil {
		return false, err
	}
	stored, err := b.store.Get(archivedKey)
	if err != nil {
		return false, err
	}
	var expected int64
	numbers := readVarints(stored)
	if len(numbers) > 0 {
		expected = min(numbers[0], int64(b.opts.DedupWindow))
	}
	intact := expected >= 0 && int64(g.archive.Keys()) >= expected
	if !intact {
		b.store.SetAside(dedupDir, nil, "lacks GUIDs that were saved; they are rebuilt from the log")
	}
	// In a cluster the unread rest of a file may remove keys, which would then hide new records.
	usable := g.archive.Keys() == 0 || (len(numbers) > 1) == b.Clustered() && (!b.Clustered() || g.archive.Whole())
	if recovery := b.store.Recovery(); intact && usable && !recovery.StateLost && !recovery.JournalDamaged {
		g.saved = g.window.Added()
		return true, nil
	}
	g.window = dedup.NewWindow(b.opts.DedupWindow)
	return false, g.archive.Clear()
}

// newestRecords returns, for each partition, where its share of the node's
// newest window of records starts. That covers each one's last segment at least.
func (b *Broker) newestRecords() map[*Partition]int64 {
	type candidate struct {
		storage.Segment
		partition *Partition
		depth     int64
	}
	var candidates []candidate
	for p := range b.catalog.Load().eachPartition {
		for _, seg := range p.log.Segments() {
			candidates = append(candidates, candidate{seg, p, p.DurableEnd() - seg.End})
		}
	}
	slices.SortStableFunc(candidates, func(a, b candidate) int {
		return cmp.Or(cmp.Compare(b.Touched, a.Touched), cmp.Compare(a.depth, b.depth))
	})
	from, wanted := make(map[*Partition]int64), int64(b.opts.DedupWindow)
	for _, c := range candidates {
		if start, seen := from[c.partition]; c.depth == 0 || (wanted > 0 && seen && c.Base < start) {
			if !seen || c.Base < start {
				from[c.partition] = max(c.Base, c.partition.LogStart())
			}
			wanted -= c.End - c.Base
		}
	}
	return from
}

// replayPatiently waits for a failing read to pass, since giving up lets duplicates in.
func (b *Broker) replayPatiently(p *Partition, offset int64, incomplete bool, patience *time.Duration) (err error) {
	for pause := time.Millisecond; ; pause *= 2 {
		if offset, err = b.replay(p, offset, incomplete); err == nil || pause > *patience {
			return err
		}
		*patience -= pause
		time.Sleep(pause)
	}
}

// replay teaches the producer table and the dedup window what p holds from offset on. It returns how far it got.
func (b *Broker) replay(p *Partition, offset int64, incomplete bool) (int64, error) {
	t := p.topic
	header := t.Settings().GUIDHeader
	remember := func(r *batch.Record) error {
		g := &b.guids
		if key, ok := t.identify(header, nil, r); ok && !g.window.Add(p.tag(key)) && len(g.unsure) < b.opts.DedupWindow {
			g.unsure = append(g.unsure, p.tag(key))
		}
		return nil
	}
	err := p.eachBatch(context.Background(), offset, p.DurableEnd(), func(stored batch.Batch) error {
		b.producers.replay(p, stored, incomplete)
		if b.opts.DedupWindow > 0 {
			_ = stored.Each(maxStoredRecord, remember) // at worst a repeat is stored
		}
		offset = stored.NextOffset()
		return nil
	})
	return offset, err
}

// writeAll writes ops that need not be atomic, however many there are.
func (b *Broker) writeAll(ctx context.Context, ops []state.Op) error {
	for part := range slices.Chunk(ops, 64) {
		if _, err := b.store.Write(ctx, part...); err != nil {
			return err
		}
	}
	return nil
}
