package broker

import (
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"maps"
	"math"
	"slices"

	"ferry/storage/batch"
	"ferry/storage/state"
)

const (
	producerPrefix = "producer/"
	// recentBatches is how many batches a producer may have in flight, and so may resend.
	recentBatches = 5
	// memoryPerProducer is the share of the memory limit that allows one more
	// producer in one partition. Each takes about a tenth of it.
	memoryPerProducer = 2 << 10
	// producerStateBytes bounds one producer's key and value in the state.
	producerStateBytes = 192
	// journalHalves is how many checkpoints it takes to be sure that an entry has left the journal.
	journalHalves = 2
)

// NewProducerID returns a random id. A counter would repeat on a wiped or cloned card.
func (b *Broker) NewProducerID() int64 {
	var random [8]byte
	_, _ = rand.Read(random[:]) // never fails
	// Some clients read the id into a double, which holds 53 bits exactly.
	return int64(binary.BigEndian.Uint64(random[:]) >> 11)
}

type producerKey struct {
	partition *Partition
	id        int64
}

// producer is one idempotent producer's progress in one partition.
type producer struct {
	key   producerKey
	newer *producer
	older *producer
	used  uint64 // orders producers by last use, across restarts too
	end   int64  // the log end after its last batch
	// journalUntil is the count of snapshots up to which each of its batches
	// must be journalled: see recordUnstored.
	journalUntil uint32
	next         int32 // the sequence number due
	epoch        int16
	count        uint8
	incomplete   bool // rebuilt from part of the log, so that later batches may be unknown
	recent       [recentBatches]sequenced
}

type sequenced struct {
	first, count int32
	offset       int64
}

// producers is the table of sequence numbers. It evicts by count, never by
// age: a gateway may resend after any outage.
type producers struct {
	limit          int
	table          map[producerKey]*producer
	newest, oldest *producer
	uses           uint64
	snapshots      uint32
	evicted        bool
	changed        map[producerKey]struct{} // since the last snapshot
}

func newProducers(memoryLimit int64) producers {
	return producers{
		limit: int(memoryLimit / memoryPerProducer),
		table: make(map[producerKey]*producer), changed: make(map[producerKey]struct{}),
	}
}

// advance adds to a sequence number, which wraps at 2^31.
func advance(sequence, by int32) int32 { return (sequence + by) & math.MaxInt32 }

// check says whether b is the producer's next batch, or a resend of a recent one.
func (ps *producers) check(p *Partition, b batch.Batch) (offset int64, repeat bool, err error) {
	pr := ps.table[producerKey{p, b.ProducerID()}]
	first, epoch := b.BaseSequence(), b.ProducerEpoch()
	if pr != nil && pr.end == onlyExpected && ps.knowsAll(p) {
		pr = nil
	}
	switch {
	case pr == nil && first != 0 && b.ProducerID() >= 0 && ps.knowsAll(p):
		return 0, false, fmt.Errorf("%w: got %d, expected 0", ErrOutOfOrderSequence, first)
	case pr == nil:
		return 0, false, nil
	case epoch < pr.epoch:
		return 0, false, fmt.Errorf("%w: %d after %d", ErrProducerFenced, epoch, pr.epoch)
	case epoch > pr.epoch && (first == 0 || pr.incomplete):
		return 0, false, nil
	case epoch > pr.epoch:
		return 0, false, fmt.Errorf("%w: a new epoch starts at 0, not %d", ErrOutOfOrderSequence, first)
	}
	for _, sent := range pr.recent[:pr.count] {
		if sent.first == first && sent.count == b.LastOffsetDelta()+1 {
			return sent.offset, true, nil
		}
	}
	if p.replica != nil && first < pr.next && (pr.count == 0 || first >= advance(pr.recent[0].first, pr.recent[0].count)) {
		return 0, false, nil // the batch that expect saw had overtaken this one, which went to another leader
	}
	if first != pr.next && (!pr.incomplete || first < pr.next) {
		return 0, false, fmt.Errorf("%w: got %d, expected %d", ErrOutOfOrderSequence, first, pr.next)
	}
	return 0, false, nil
}

// knowsAll says that p has had another leader, and that the table has every
// producer of its log. An unknown one's first batches may then be waiting at
// the old leader, and the later ones must not overtake their retry.
func (ps *producers) knowsAll(p *Partition) bool {
	return p.replica != nil && p.LeaderEpoch() > firstEpoch && p.notes.MissedTo == 0 && !ps.evicted && len(ps.table) < ps.limit
}

// onlyExpected is the end of a producer of which a replica has seen nothing but a refused batch.
const onlyExpected = -1

// expect notes the refused batch of a producer whose next sequence number is
// not known, so that the ones pipelined behind it cannot overtake its retry.
func (ps *producers) expect(p *Partition, b batch.Batch) {
	if key := (producerKey{p, b.ProducerID()}); key.id >= 0 && ps.unsure(key) {
		unknown := ps.table[key] == nil
		pr := ps.use(key)
		if unknown && p.replica != nil {
			pr.end = onlyExpected
		}
		if pr.epoch != b.ProducerEpoch() {
			pr.count = 0
		}
		pr.epoch, pr.next, pr.incomplete = b.ProducerEpoch(), b.BaseSequence(), false
	}
}

func (ps *producers) unsure(key producerKey) bool {
	if pr := ps.table[key]; pr != nil {
		return pr.incomplete
	}
	return !ps.knowsAll(key.partition)
}

// rollBack forgets the batches of p that reach beyond end.
func (ps *producers) rollBack(p *Partition, end int64) {
	for key, pr := range ps.table {
		if key.partition == p && pr.end > end {
			pr.rollBack(end)
			ps.changed[key] = struct{}{}
		}
	}
}

func (pr *producer) rollBack(end int64) {
	for pr.count > 0 && pr.recent[0].offset+int64(pr.recent[0].count) > end {
		pr.next = pr.recent[0].first
		copy(pr.recent[:], pr.recent[1:])
		pr.count--
	}
	// With no recent batch left, its last one is somewhere before end.
	if pr.end = end; pr.count > 0 {
		pr.end = max(0, pr.recent[0].offset+int64(pr.recent[0].count))
	}
}

// record notes a stored batch, and returns what must be journalled with it: usually nothing.
func (ps *producers) record(p *Partition, b batch.Batch) []state.Op {
	if b.ProducerID() < 0 {
		return nil
	}
	pr := ps.push(p, b, b.BaseOffset())
	if pr.end = b.NextOffset(); ps.snapshots >= pr.journalUntil {
		return nil
	}
	return pr.ops()
}

// recordUnstored notes a batch of nothing but repeats, and returns what makes
// that durable. Replay lets the journal win over a snapshot, so while this
// entry may still be in the journal, the producer's later ones must be too.
func (ps *producers) recordUnstored(p *Partition, b batch.Batch) []state.Op {
	if b.ProducerID() < 0 {
		return nil
	}
	pr := ps.push(p, b, -1)
	pr.journalUntil = ps.snapshots + journalHalves
	return pr.ops()
}

func (pr *producer) ops() []state.Op { return []state.Op{{Key: pr.key.String(), Value: pr.encode()}} }

// replay notes a batch read back from the log, unless the table has seen it.
func (ps *producers) replay(p *Partition, b batch.Batch, incomplete bool) {
	key := producerKey{p, b.ProducerID()}
	if pr := ps.table[key]; key.id >= 0 && (pr == nil || pr.end < b.NextOffset()) {
		ps.record(p, b)
		ps.table[key].incomplete = incomplete
	}
}

// doubt notes that some producers may be ahead of the table.
func (ps *producers) doubt(suspect func(*producer) bool) {
	for key, pr := range ps.table {
		if !pr.incomplete && suspect(pr) {
			pr.incomplete, ps.changed[key] = true, struct{}{}
		}
	}
}

func (ps *producers) push(p *Partition, b batch.Batch, offset int64) *producer {
	pr := ps.use(producerKey{p, b.ProducerID()})
	if pr.epoch != b.ProducerEpoch() {
		pr.epoch, pr.count = b.ProducerEpoch(), 0
	}
	sent := sequenced{b.BaseSequence(), b.LastOffsetDelta() + 1, offset}
	copy(pr.recent[1:], pr.recent[:])
	pr.recent[0], pr.count = sent, min(pr.count+1, recentBatches)
	pr.next, pr.incomplete = advance(sent.first, sent.count), false
	return pr
}

// use makes a producer the newest, adding it if need be.
func (ps *producers) use(key producerKey) *producer {
	pr := ps.table[key]
	if pr == nil {
		pr = &producer{key: key}
	} else {
		ps.unlink(pr)
	}
	ps.uses++
	pr.used = ps.uses
	ps.insert(pr)
	ps.changed[key] = struct{}{}
	return pr
}

func (ps *producers) insert(pr *producer) {
	ps.table[pr.key] = pr
	pr.older, pr.newer = ps.newest, nil
	if ps.newest != nil {
		ps.newest.newer = pr
	} else {
		ps.oldest = pr
	}
	ps.newest = pr
	if len(ps.table) > ps.limit {
		ps.remove(ps.oldest)
		ps.evicted = true
	}
}

func (ps *producers) unlink(pr *producer) {
	if pr.older != nil {
		pr.older.newer = pr.newer
	} else {
		ps.oldest = pr.newer
	}
	if pr.newer != nil {
		pr.newer.older = pr.older
	} else {
		ps.newest = pr.older
	}
}

func (ps *producers) remove(pr *producer) {
	ps.unlink(pr)
	delete(ps.table, pr.key)
	ps.changed[pr.key] = struct{}{}
}

func (ps *producers) forget(t *Topic) {
	for key, pr := range ps.table {
		if key.partition.topic == t {
			ps.remove(pr)
		}
	}
}

// snapshot returns the ops that bring the stored table up to date.
func (ps *producers) snapshot() []state.Op {
	ops := make([]state.Op, 0, len(ps.changed))
	for key := range maps.Keys(ps.changed) {
		op := state.Op{Key: key.String()}
		if pr := ps.table[key]; pr != nil {
			op.Value = pr.encode()
		}
		ops = append(ops, op)
	}
	ps.changed = make(map[producerKey]struct{})
	ps.snapshots++
	return ops
}

// stateName names a partition in keys of the state.
func (p *Partition) stateName() string { return fmt.Sprintf("%x/%d", p.topic.id[:], p.index) }

func (k producerKey) String() string {
	return fmt.Sprintf("%s%s/%d", producerPrefix, k.partition.stateName(), k.id)
}

// A stored producer is a version byte and signed varints: last use, log end,
// epoch, next sequence, whether incomplete, then for each recent batch, newest
// first, its first sequence, record count and offset.
const stateVersion = 1

func appendVarints(dst []byte, numbers ...int64) []byte {
	for _, n := range numbers {
		dst = binary.AppendVarint(dst, n)
	}
	return dst
}

// readVarints returns the numbers of a stored value, or nil if it is not one.
func readVarints(value []byte) []int64 {
	if len(value) == 0 || value[0] != stateVersion {
		return nil
	}
	var numbers []int64
	for rest := value[1:]; len(rest) > 0; {
		n, size := binary.Varint(rest)
		if size <= 0 {
			return nil
		}
		numbers, rest = append(numbers, n), rest[size:]
	}
	return numbers
}

func (pr *producer) encode() []byte {
	var incomplete int64
	if pr.incomplete {
		incomplete = 1
	}
	value := appendVarints([]byte{stateVersion}, int64(pr.used), pr.end, int64(pr.epoch), int64(pr.next), incomplete)
	for _, sent := range pr.recent[:pr.count] {
		value = appendVarints(value, int64(sent.first), int64(sent.count), sent.offset)
	}
	return value
}

func decodeProducer(key producerKey, value []byte) *producer {
	n := readVarints(value)
	if len(n) < 5 || (len(n)-5)%3 != 0 || len(n) > 5+3*recentBatches {
		return nil
	}
	pr := &producer{key: key, used: uint64(n[0]), end: n[1], epoch: int16(n[2]), next: int32(n[3]), incomplete: n[4] != 0}
	for sent := range slices.Chunk(n[5:], 3) {
		pr.recent[pr.count] = sequenced{int32(sent[0]), int32(sent[1]), sent[2]}
		pr.count++
		if sent[2] < 0 {
			pr.journalUntil = journalHalves
		}
	}
	return pr
}
