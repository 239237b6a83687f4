package storage

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"ferry/storage/state"
)

// Truncation asks for the end of a log to be removed.
type Truncation struct {
	Log *Log
	// Offset is the first to go. A batch that reaches across it goes whole.
	Offset int64
	// Also runs in the update that makes the truncation durable, and adds at most AlsoSize bytes.
	Also     func(tx *Tx, end int64)
	AlsoSize int
}

// stump is where a log is being cut. While it is in the label, recovery
// finishes the work on the files, and so nothing may be appended.
type stump struct {
	Base int64 `json:"base"` // of the last segment to stay
	Size int64 `json:"size"`
}

// cutting is a truncation under way.
type cutting struct {
	Truncation
	stays   *segment
	severed []int64 // the bases of the segments after it
}

// Truncate removes the ends of logs. Until it returns, nothing else may append
// to them, roll, remove or rewrite. Each log is cut wholly or not at all.
func (s *Store) Truncate(ctx context.Context, truncations []Truncation) error {
	// The journal must hold none of their records, which a replay would bring back.
	if err := s.Checkpoint(ctx); err != nil {
		return err
	}
	var (
		errs  []error
		last  *Commit
		begun []*cutting
	)
	for _, t := range truncations {
		stays, err := t.Log.scanStump(t.Offset)
		work := &cutting{Truncation: t, stays: stays}
		var c *Commit
		if err == nil {
			c, err = work.announce(ctx)
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("truncating %s: %w", t.Log.folder, err))
			continue
		}
		last, begun = c, append(begun, work)
	}
	if last == nil {
		return errors.Join(errs...)
	}
	// From here on only closing the store ends the work.
	ctx = context.WithoutCancel(ctx)
	if err := await(ctx, last, nil); err != nil {
		return err
	}
	for _, work := range begun {
		err := s.retry(func() error { return work.Log.cutTo(work.stays) })
		if err == nil {
			err = s.retry(func() error { return work.conclude(ctx) })
		}
		if err != nil {
			return fmt.Errorf("%w: %w", ErrClosed, err)
		}
	}
	return errors.Join(errs...)
}

// scanStump returns what will be the log's last segment.
func (l *Log) scanStump(offset int64) (*segment, error) {
	l.files.RLock()
	defer l.files.RUnlock()
	l.mu.RLock()
	at, found := l.position(offset)
	if !found {
		at--
	}
	if at < 0 {
		l.mu.RUnlock()
		return newSegment(offset, l.store.Uptime()), nil
	}
	old := l.segments[at]
	was, seg := old.contents, newSegment(old.base, old.touched)
	seg.begun = old.begun
	l.mu.RUnlock()

	err := l.withScanner(seg.base, was.size, was.end, func(sc *scanner) error {
		// What the medium cannot return becomes a hole, for another replica to fill.
		sc.lenient, sc.cutting, sc.until = true, true, offset
		return sc.extend(&seg.contents, neverTorn)
	})
	if adoptReports(seg.holes, was.holes); len(seg.holes) > 0 {
		l.damaged.Store(true)
	}
	seg.synced, seg.appended, seg.sum = seg.size, seg.size, seg.index.sum()
	return seg, refusal(err)
}

// announce commits the last entry as it will be, and the stump that has recovery make the files match.
func (t *cutting) announce(ctx context.Context) (*Commit, error) {
	l, label, stays := t.Log, t.Log.Label(), t.stays
	ops := []state.Op{{Key: l.segmentKey(stays.base), Value: encode(stays.entry())}}
	l.mu.RLock()
	at, _ := l.position(stays.base)
	going := slices.Clone(l.segments[at:])
	l.mu.RUnlock()
	size := OpsSize(ops...) + LabelSize(label.Topic, label.Notes) + t.AlsoSize
	return l.store.Update(ctx, size, func(tx *Tx) error {
		if l.deleted.Load() {
			return ErrDeleted
		}
		if slices.ContainsFunc(going, l.store.awaitsCheckpoint) || l.writer.end != l.DurableEnd() {
			return errUnsettled
		}
		for _, seg := range going {
			if seg.leaving = true; seg.base != stays.base {
				t.severed = append(t.severed, seg.base)
			}
		}
		l.label.Stump, l.label.Start = &stump{stays.base, stays.size}, min(l.label.Start, stays.end)
		tx.Put(ops...)
		tx.relabel(l)
		t.Also(tx, stays.end)
		return nil
	})
}

// awaitsCheckpoint says whether a checkpoint has yet to store the segment's entry. It needs Store.mu.
func (s *Store) awaitsCheckpoint(seg *segment) bool {
	_, dirty := s.cuts.dirty[seg]
	c := s.cuts.current
	return dirty || (c != nil && slices.ContainsFunc(c.segments, func(sc segmentCut) bool { return sc.segment == seg }))
}

// cutTo makes stays the last segment, in the files and then in memory.
func (l *Log) cutTo(stays *segment) error {
	s := l.store
	s.files.Lock()
	defer s.files.Unlock()
	l.files.Lock()
	defer l.files.Unlock()
	if l.removed {
		return nil
	}
	if err := l.cutFiles(stump{stays.base, stays.size}); err != nil {
		return err
	}
	l.writeIndex(stays.base, stays.index)

	s.mu.Lock()
	defer s.mu.Unlock()
	l.mu.Lock()
	defer l.mu.Unlock()
	at, _ := l.position(stays.base)
	for _, seg := range l.segments[at:] {
		seg.closeFile()
		s.recharge(l, seg, 0)
		delete(s.cuts.dirty, seg)
	}
	s.recharge(l, stays, stays.size)
	l.segments = append(l.segments[:at:at], stays)
	l.writer.active, l.writer.end = stays, stays.end
	l.durable.Store(stays.end)
	l.replicated.Store(min(l.replicated.Load(), stays.end))
	l.start.Store(min(l.Start(), stays.end))
	return nil
}

// cutFiles durably removes all that follows a stump.
func (l *Log) cutFiles(at stump) error {
	fs := l.store.fs
	names, err := fs.List(l.dir)
	if err != nil {
		return err
	}
	for _, e := range names {
		if base, suffix, ok := parseSegmentName(e.Name); ok && suffix == logSuffix && base > at.Base {
			if err := l.removeFiles(base); err != nil {
				return err
			}
		}
	}
	f, err := fs.OpenWrite(l.segmentPath(at.Base, logSuffix))
	if err != nil {
		return err
	}
	if err = f.Truncate(at.Size); err == nil {
		err = f.Sync()
	}
	if err := errors.Join(err, f.Close()); err != nil {
		return err
	}
	return fs.SyncDir(l.dir)
}

func (t *cutting) conclude(ctx context.Context) error {
	label := t.Log.Label()
	_, err := t.Log.store.Update(ctx, LabelSize(label.Topic, label.Notes)+len(t.severed)*entryKeyBytes, func(tx *Tx) error {
		tx.concludeCut(t.Log, t.severed)
		return nil
	})
	return err
}

// entryKeyBytes bounds what the deletion of a segment's entry adds to a commit.
const entryKeyBytes = 96

// concludeCut drops the stump, and the entries beyond it. These must be in the
// journal before any new record is, since new segments may get the same names.
func (tx *Tx) concludeCut(l *Log, severed []int64) {
	for _, base := range severed {
		tx.Put(state.Op{Key: l.segmentKey(base)})
	}
	if !l.deleted.Load() {
		l.label.Stump = nil
		tx.relabel(l)
	}
}

// finishCut does the rest of a truncation that a crash interrupted.
func (ld *logLoader) finishCut() error {
	at := ld.label.Stump
	if at == nil {
		return nil
	}
	if err := ld.cutFiles(*at); err != nil {
		return err
	}
	ld.severed = slices.DeleteFunc(slices.Sorted(maps.Keys(ld.entries)), func(base int64) bool { return base <= at.Base })
	for _, base := range ld.severed {
		delete(ld.entries, base)
	}
	return nil
}
