package storage

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"ferry/internal/clock"
	"ferry/internal/wake"
	"ferry/storage/batch"
	"ferry/storage/state"
)

const (
	// BatchOverhead bounds what a record or batch adds to a commit beyond its own size.
	BatchOverhead = batch.HeaderSize + maxFrameOverhead

	// maxOpenBatchBytes ends a batch of single records, so that readers with
	// small buffers are served.
	maxOpenBatchBytes = 64 << 10
	// maxSmallSegments is how many segments a log may have before it stops
	// honouring a small segment size, since each costs memory.
	maxSmallSegments = 512
)

// Tx adds to the open commit. It is valid only inside Update. Reserve is the
// only step that can fail, so an update reserves everything first.
type Tx struct {
	store            *Store
	serial           uint64
	records, changes bool
	lazy             bool // see Lazily
	// hasty says that the update must not wait for the disk, and stalled that it has left a reservation behind.
	hasty, stalled bool
}

// Update runs fn under the update lock and returns the commit that will make
// its work, and all work before it, durable. size bounds what fn adds; Update
// waits while the open commit has no room for that, or the overlay is full.
// If ctx has ended already, it does not wait for a stalled disk either.
func (s *Store) Update(ctx context.Context, size int, fn func(*Tx) error) (*Commit, error) {
	if err := s.mu.lockWithin(ctx); err != nil {
		return nil, err
	}
	for s.overlayIsFull(ctx) {
		s.mu.Unlock()
		if !clock.Sleep(ctx, overlayPoll) {
			return nil, ctx.Err()
		}
		if err := s.mu.lockWithin(ctx); err != nil {
			return nil, err
		}
	}
	for !s.closing && !s.open.empty() && (s.open.full || s.open.bytes+size > s.space.maxGroup) {
		if err := s.awaitNextGroup(ctx); err != nil {
			return nil, err
		}
	}
	defer s.mu.Unlock()
	if s.closing {
		return nil, ErrClosed
	}

	g := s.open
	wasEmpty, wasSmall, deadline := g.empty(), g.bytes < amortisedBytes, g.deadline
	s.tx = Tx{store: s, serial: s.tx.serial + 1, hasty: ctx.Err() != nil}
	err := fn(&s.tx)
	g.records = g.records || s.tx.records
	g.atomic = g.atomic || (s.tx.records && s.tx.changes)
	if !s.tx.lazy {
		g.deadline = time.Time{}
	}
	if wasEmpty != g.empty() || wasSmall != (g.bytes < amortisedBytes) || !deadline.Equal(g.deadline) {
		wake.Signal(s.kick)
	}
	switch {
	case errors.Is(err, errStalled):
		return nil, ctx.Err()
	case err != nil:
		return nil, err
	case !g.empty() && (!g.lazy() || s.tx.changes):
		return g.commit, nil
	case s.inFlight != nil:
		return s.inFlight.commit, nil
	}
	return Finished, nil
}

// awaitNextGroup is entered with the lock, and leaves with it unless it fails.
func (s *Store) awaitNextGroup(ctx context.Context) error {
	g := s.open
	if err := s.commitErr; err != nil {
		s.mu.Unlock()
		return fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	if g.taken == nil {
		g.taken = make(chan struct{})
	}
	g.full = true
	taken := g.taken
	s.mu.Unlock()
	wake.Signal(s.kick)
	select {
	case <-taken:
		return s.mu.lockWithin(ctx)
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Claim says which space an append may use.
type Claim uint8

const (
	// Ingest stays out of the reserve and keeps min_free.
	Ingest Claim = iota
	// Priority is Ingest that may also use the last tenth of the space.
	Priority
	// Derived is Ingest for records that are made of others, which can then go. It may go beyond by half of what Moving may.
	Derived
	// Moving is Reserved for a record whose original will go. It leaves room to rewrite the original's segment.
	Moving
	// Reserved may use both, so that a full store can report and drain.
	Reserved
	// Freeing is for the report of a removal, which gives back more than the
	// report takes. It works even in a folder that is beyond max_bytes.
	Freeing
)

// Reserve sets aside disk space for size more bytes in l, on top of what this
// update has reserved there already.
func (tx *Tx) Reserve(l *Log, size int, claim Claim) error {
	if tx.stalled {
		return errStalled
	}
	if l.deleted.Load() {
		return ErrDeleted
	}
	if err := tx.store.fault(); err != nil {
		return fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	w := &l.writer
	rolls := false
	if w.serial != tx.serial {
		w.serial, w.promised = tx.serial, 0
		rolls = l.needsRoll(int64(size))
	}
	need := w.promised + int64(size)
	if rolls || !w.active.holds(w.active.appended+need) {
		if err := tx.extend(l, need, rolls, claim); err != nil {
			return err
		}
	}
	w.promised = need
	return nil
}

// extend makes room for need bytes after the end of l, in a new segment if it rolls.
// A hasty update leaves that to finish by itself if the disk stalls, so that its next try finds the room.
func (tx *Tx) extend(l *Log, need int64, rolls bool, claim Claim) error {
	s := tx.store
	job := func() error {
		if rolls {
			if err := (&Tx{store: s}).roll(l, need, claim); err != nil {
				return err
			}
			wake.Signal(s.kick)
		}
		return s.grow(l, l.writer.active.appended+need, claim)
	}
	if !tx.hasty {
		return job()
	}
	err := s.mu.unlessStalled(job)
	tx.stalled = errors.Is(err, errStalled)
	return err
}

func (l *Log) needsRoll(size int64) bool {
	w := &l.writer
	if w.active.appended == 0 || (w.active.appended+size <= w.segmentBytes && w.end.Load()-w.active.base <= maxSegmentSpan) {
		return false
	}
	l.mu.RLock()
	defer l.mu.RUnlock()
	return len(l.segments) < maxSmallSegments || w.active.appended+size > l.store.space.segmentBytes
}

// AppendRecord gives r the next offset of l and adds it to the log's open batch.
func (tx *Tx) AppendRecord(l *Log, r *batch.Record) {
	w := &l.writer
	if w.building && w.builder.Len() >= maxOpenBatchBytes {
		w.finishBatch()
	}
	before := 0
	if w.building {
		before = w.builder.Len()
	} else {
		w.builder.Start(tx.chunk(l).batches, w.end.Load())
		w.building, w.epoch = true, l.LeaderEpoch()
	}
	r.Offset = w.end.Load()
	w.builder.Add(r)
	tx.appended(w, w.builder.Len()-before, w.end.Load()+1)
}

// AppendBatch gives b the next offsets of l and copies it into the commit.
func (tx *Tx) AppendBatch(l *Log, b batch.Batch) {
	w := &l.writer
	w.finishBatch()
	b.SetBaseOffset(w.end.Load())
	b.SetLeaderEpoch(l.LeaderEpoch())
	tx.AppendReplica(l, b)
}

// AppendReplica copies into the commit a batch that starts at the log's end, and keeps its epoch.
func (tx *Tx) AppendReplica(l *Log, b batch.Batch) {
	l.writer.finishBatch()
	c := tx.chunk(l)
	c.batches = append(c.batches, b...)
	tx.appended(&l.writer, len(b), b.NextOffset())
}

// ReserveAt is Reserve for batches that start at base, which may lie beyond the
// log's end. They must follow in the same update.
func (tx *Tx) ReserveAt(l *Log, base int64, size int, claim Claim) error {
	s, w := tx.store, &l.writer
	if base == w.end.Load() {
		return tx.Reserve(l, size, claim)
	}
	if l.deleted.Load() {
		return ErrDeleted
	}
	if err := s.fault(); err != nil {
		return refusal(err)
	}
	// A segment is dense, so a gap needs a new one, and nothing may fail once that is the log's.
	if err := s.admit(segmentCharge(int64(size)), claim); err != nil {
		return err
	}
	next := newSegment(base, s.Uptime())
	if err := s.mu.duringIO(func() error { return l.createReserved(next, roundUp(int64(size))) }); err != nil {
		return refusal(err)
	}
	s.recharge(l, next, roundUp(int64(size)))
	tx.turnTo(l, next)
	w.end.Store(base)
	return nil
}

func (l *Log) createReserved(seg *segment, size int64) error {
	if err := l.openForWriting(seg); err != nil {
		return err
	}
	err := seg.file.Reserve(size)
	if err != nil {
		seg.closeFile()
		_ = l.store.fs.Remove(l.segmentPath(seg.base, logSuffix)) // Open clears away an empty one that stays
	}
	return err
}

func (tx *Tx) appended(w *logWriter, size int, end int64) {
	w.active.appended += int64(size)
	w.end.Store(end)
	tx.store.open.bytes += size
	tx.records = true
}

// End returns the offset that the next record of l will get.
func (tx *Tx) End(l *Log) int64 { return l.writer.end.Load() }

// chunk returns the pending chunk of the log's active segment.
func (tx *Tx) chunk(l *Log) *chunk {
	w, g := &l.writer, tx.store.open
	if len(w.pending) == 0 {
		g.logs = append(g.logs, l)
	} else if last := w.pending[len(w.pending)-1]; last.segment == w.active {
		return last
	}
	c := tx.store.spare.get()
	c.segment, c.pos = w.active, w.active.appended
	w.pending = append(w.pending, c)
	g.bytes += maxFrameOverhead
	return c
}

// Roll seals the active segment of l, if it holds anything, so that it can be
// removed or rewritten after the next checkpoint.
func (tx *Tx) Roll(l *Log) error {
	if l.deleted.Load() || l.writer.active.appended == 0 {
		return nil
	}
	return tx.roll(l, 0, Reserved)
}

// roll begins a new segment, unless there is no room for need bytes in it.
func (tx *Tx) roll(l *Log, need int64, claim Claim) error {
	s, w := tx.store, &l.writer
	if need > 0 {
		if err := s.admit(segmentCharge(need), claim); err != nil {
			return err
		}
	}
	next := newSegment(w.end.Load(), s.Uptime())
	if err := s.mu.duringIO(func() error { return l.openForWriting(next) }); err != nil {
		return refusal(err)
	}
	tx.turnTo(l, next)
	return nil
}

func (tx *Tx) turnTo(l *Log, next *segment) {
	w := &l.writer
	w.finishBatch()
	tx.chunk(l)
	w.active = next
	tx.chunk(l)
	l.mu.Lock()
	l.segments = append(l.segments, next)
	l.mu.Unlock()
}

// Put changes the state, and takes ownership of the values.
func (tx *Tx) Put(ops ...state.Op) {
	g := tx.store.open
	for _, op := range ops {
		if g.changes == nil {
			g.changes = make(map[string][]byte)
		}
		if old, ok := g.changes[op.Key]; ok {
			g.bytes -= OpsSize(state.Op{Key: op.Key, Value: old})
		}
		g.changes[op.Key] = op.Value
		g.bytes += OpsSize(op)
		tx.changes = true
	}
}

// KeepWhole has a crash keep all of the update's records or none, as a Put does.
func (tx *Tx) KeepWhole() { tx.changes = true }

// OpsSize bounds what ops add to a commit.
func OpsSize(ops ...state.Op) int {
	size := 0
	for _, op := range ops {
		size += len(op.Key) + len(op.Value) + maxFrameOverhead/4
	}
	return size
}

// opsFitting counts the leading ops that take no more than room, by OpsSize.
func opsFitting(ops []state.Op, room int) int {
	for i, op := range ops {
		room -= OpsSize(op)
		if room < 0 {
			return i
		}
	}
	return len(ops)
}

// logWriter is the appending end of a log, guarded by Store.mu.
type logWriter struct {
	active  *segment
	end     atomic.Int64 // the log end, pending records included; it may be read without the lock
	pending []*chunk

	builder  batch.Builder // extends the last pending chunk while building
	building bool
	epoch    int32 // of the batch being built

	serial   uint64 // of the update that promised
	promised int64

	segmentBytes  int64
	logAppendTime bool
}

func (w *logWriter) finishBatch() {
	if !w.building {
		return
	}
	c := w.pending[len(w.pending)-1]
	start := len(c.batches)
	c.batches = w.builder.Finish()
	w.builder, w.building = batch.Builder{}, false
	b := batch.Batch(c.batches[start:])
	b.SetLeaderEpoch(w.epoch)
	if w.logAppendTime {
		b.SetLogAppendTime(b.MaxTimestamp())
		b.Seal()
	}
}
