package replica

import (
	"fmt"
	"hash/crc32"
	"slices"
	"strings"

	"ferry/broker"
	"ferry/broker/cluster/control"
	"ferry/storage/batch"
)

// ledger is all that has ever been below a high watermark of one partition.
type ledger struct {
	topic    string
	id       control.PartitionID
	keepsAll bool // neither retention nor compaction applies
	compacts bool

	end      int64
	byOffset map[int64]entry
	names    map[string]int64
	// thinned is how far retention or compaction may have come. A replica that was
	// away cannot learn the GUIDs of the records that they took, and so may store one again.
	thinned int64
	latest  map[string]int   // by source
	newest  map[string]int64 // by key
}

type entry struct {
	offset          int64
	key, name, guid string
	epoch           int32
	sum             uint32
}

// nameOf returns the source and number of a value.
func nameOf(value []byte) string {
	fields := strings.SplitN(string(value[:min(len(value), 32)]), " ", 3)
	return fields[0] + " " + fields[1]
}

func firstOffset(batches []byte, otherwise int64) int64 {
	if len(batches) == 0 {
		return otherwise
	}
	return batch.Batch(batches).BaseOffset()
}

func (l *ledger) String() string { return fmt.Sprintf("%s-%d", l.topic, l.id.Index) }

func (l *ledger) on(n *node) *broker.Partition {
	if !n.runs() || n.Topic(l.topic) == nil {
		return nil
	}
	return n.Topic(l.topic).Partition(l.id.Index)
}

// read returns what a consumer of p would get from an offset on, and where that ends.
func (w *world) read(p *broker.Partition, from int64) (entries []entry, end int64, err error) {
	for end = max(from, p.LogStart()); end < p.HighWatermark(); {
		n, next, err := p.Read(w.buf, end)
		if err != nil {
			return nil, 0, err
		}
		for rest := w.buf[:n]; len(rest) > 0; {
			var b batch.Batch
			b, rest, err = batch.Next(rest)
			w.must(err)
			w.must(b.Each(len(w.buf), func(r *batch.Record) error {
				if r.Offset >= end {
					entries = append(entries, entry{
						r.Offset, string(r.Key), nameOf(r.Value), string(p.AppendGUID(nil, r)), b.LeaderEpoch(), crc32.ChecksumIEEE(r.Value),
					})
				}
				return nil
			}))
		}
		end = next
	}
	return entries, end, nil
}

// observe takes in what any replica newly serves, and checks that those in sync all have it.
func (l *ledger) observe(w *world) {
	at := w.meta().Partition(l.id)
	for _, n := range w.nodes {
		p := l.on(n)
		if p == nil {
			continue
		}
		if p.HighWatermark() > l.end {
			entries, end, err := w.read(p, l.end)
			w.must(err)
			for _, e := range entries {
				l.add(w, e)
			}
			l.end = end
		}
		if p.Leads() && p.LeaderEpoch() == at.Epoch && p.HighWatermark() < l.end {
			w.failf("%v: node %d leads with the high watermark %d, after %d", l, n.id, p.HighWatermark(), l.end)
		}
	}
	for _, id := range at.ISR {
		if p := l.on(w.nodes[id-1]); p != nil && p.DurableEnd() < l.end {
			w.failf("%v: node %d is in sync and ends at %d, but %d were served", l, id, p.DurableEnd(), l.end)
		}
	}
}

func (l *ledger) add(w *world, e entry) {
	var (
		from   string
		number int
	)
	_, err := fmt.Sscan(e.name, &from, &number)
	w.must(err)
	original, duplicate := l.names[e.name]
	if number <= l.latest[from] && !l.mayBeForgotten(e.name) {
		w.failf("%v: %q is at %d, after number %d; a duplicate: %v, of %d", l, e.name, e.offset, l.latest[from], duplicate, original)
	}
	l.byOffset[e.offset], l.names[e.name], l.latest[from], l.newest[e.key] = e, e.offset, max(number, l.latest[from]), e.offset
}

func (l *ledger) mayBeForgotten(name string) bool {
	offset, stored := l.names[name]
	return stored && offset < l.thinned && strings.HasPrefix(name, "device")
}

func (l *ledger) acknowledge(w *world, name string) {
	w.tally.acknowledged++
	if _, stored := l.names[name]; !stored {
		w.failf("%v: %q was acknowledged, and is not in the log", l, name)
	}
}

// audit compares all that a replica serves with the ledger, record for record.
func (l *ledger) audit(w *world, n *node) {
	p := l.on(n)
	if p == nil {
		return
	}
	entries, end, err := w.read(p, 0)
	w.must(err)
	for _, e := range entries {
		if e != l.byOffset[e.offset] {
			w.failf("%v: node %d has %+v in place of %+v", l, n.id, e, l.byOffset[e.offset])
		}
	}
	for offset := p.LogStart(); offset < end; offset++ {
		e, exists := l.byOffset[offset]
		_, has := slices.BinarySearchFunc(entries, offset, func(e entry, offset int64) int { return int(e.offset - offset) })
		if exists && !has && (!l.compacts || l.newest[e.key] == offset) {
			w.failf("%v: node %d lacks %+v", l, n.id, e)
		}
	}
	if l.keepsAll && p.LogStart() > 0 {
		w.failf("%v: node %d starts at %d", l, n.id, p.LogStart())
	}
}
