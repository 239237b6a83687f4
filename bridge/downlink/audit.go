package downlink

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"ferry/bridge/upstream"
	"ferry/internal/clock"
	"ferry/storage/batch"
)

const (
	// maxAudited bounds the receipts of the whole fleet that a start reads.
	maxAudited = 20_000
	// auditSlack allows for a receipt that is stamped earlier than its command.
	auditSlack = time.Minute
	// kafkaRetention is assumed, in milliseconds, where upstream does not tell its own.
	kafkaRetention = "604800000"
)

// auditor has this downlink's receipts as the centre holds them. They are the only record that outlives a card.
type auditor struct {
	receipts map[identity]struct{}
	guids    map[uint64]struct{} // of their commands
	from     int64               // the time from which on they have been read
	horizon  int64               // commands before this time may have receipts that could not be read
	unseen   int64               // those before this time may have receipts that are still there, and that were denied or too many
	readFrom map[int32]int64     // by partition
	read     int64
	compared bool // with the ledger
}

// audit looks for the receipt of a command that was in the topic before this run.
func (f *upstreamFeed) audit(ctx context.Context, a *arrival, doubted bool) error {
	f.auditing.Lock()
	defer f.auditing.Unlock()
	au := &f.auditor
	from := max(a.Timestamp-auditSlack.Milliseconds(), 0)
	if doubted && !a.appendTime && !f.Retain { // it may have been refused long before its timestamp, which now looks new
		from = 0
	}
	if au.receipts == nil || from < au.from && au.horizon == 0 {
		if now := f.now(); now.Known { // the command's own time may be far ahead
			from = max(min(from, now.Earliest.Add(-f.Expiry-auditSlack).UnixMilli()), 0)
		}
		if err := f.loadReceipts(ctx, from); err != nil {
			return err
		}
	}
	if !au.compared {
		au.compared = true
		f.update(func(t *table) { t.audit(au.receipts) })
	}
	_, a.receipted = au.receipts[a.identity]
	if _, repeat := au.guids[a.guid]; repeat { // its original may lie before what a new card looks at
		a.receipted = true
	}
	a.untraceable = a.Timestamp < au.horizon
	// Desired state may be published again.
	a.unaudited = (a.Timestamp < au.unseen || f.unregistered) && !f.Retain
	return nil
}

// loadReceipts extends the auditor back to a time.
func (f *upstreamFeed) loadReceipts(ctx context.Context, from int64) error {
	au := &f.auditor
	if au.receipts == nil {
		*au = auditor{receipts: map[identity]struct{}{}, guids: map[uint64]struct{}{}, readFrom: map[int32]int64{}}
	}
	au.from, au.compared = from, false
	err := f.readReceipts(ctx)
	switch {
	case upstream.IsDenial(err):
		au.horizon, au.unseen = math.MaxInt64, math.MaxInt64
		f.log.Warn("a downlink may not read its receipts upstream, so it delivers no command from before its start", "topic", f.loan.Receipts)
	case err != nil && !errors.Is(err, kerr.UnknownTopicOrPartition):
		*au = auditor{}
		return err
	}
	return nil
}

// readReceipts reads back to the auditor's time, as far as its bound and upstream's retention allow.
func (f *upstreamFeed) readReceipts(ctx context.Context) error {
	au, cluster := &f.auditor, f.loan.Cluster
	topic, err := describe(ctx, cluster, f.loan.Receipts)
	if err != nil {
		return err
	}
	var offsets [3]map[int32]int64
	for i, which := range []int64{earliestOffset, au.from, latestOffset} {
		if offsets[i], err = listOffsets(ctx, cluster, topic, which); err != nil {
			return err
		}
	}
	for p := range int32(len(topic.Leaders)) {
		to, begun := au.readFrom[p]
		if !begun {
			to = offsets[2][p]
		}
		wanted, found := offsets[1][p]
		if !found {
			wanted = to
		}
		from := min(max(wanted, to-(maxAudited-au.read)/int64(len(topic.Leaders)-int(p))), to)
		oldest := int64(math.MaxInt64)
		_, err := f.scan(ctx, topic, p, from, to, func(r *batch.Record) {
			oldest = min(oldest, r.Timestamp)
			f.noteReceipt(r.Value)
		})
		if err != nil {
			return err
		}
		if from > wanted {
			au.horizon, au.unseen = max(au.horizon, oldest), max(au.unseen, oldest)
		} else if from == offsets[0][p] && from > 0 {
			retained, err := f.retainedSince(ctx)
			if err != nil {
				return err
			}
			au.horizon = max(au.horizon, min(oldest, retained))
		}
		au.readFrom[p], au.read = from, au.read+to-from
	}
	return nil
}

// retainedSince returns the time from which on upstream's retention has left the receipts, or the end of time if that cannot be told.
func (f *upstreamFeed) retainedSince(ctx context.Context) (int64, error) {
	conn, err := f.loan.Cluster.Any(ctx)
	if err != nil {
		return 0, err
	}
	setting, err := conn.TopicSetting(ctx, f.loan.Receipts, "retention.ms")
	if _, broken := errors.AsType[*upstream.LinkError](err); broken {
		return 0, err
	}
	retention, err := strconv.ParseInt(cmp.Or(setting, kafkaRetention), 10, 64)
	for began := time.Now(); !f.now().Known && time.Since(began) < promptly && ctx.Err() == nil; { // the first heartbeat is on its way
		clock.Sleep(ctx, reviewEvery)
	}
	if now := f.now(); now.Known && err == nil && retention >= 0 {
		return now.Latest.UnixMilli() - retention, ctx.Err()
	}
	return math.MaxInt64, ctx.Err()
}

// lookBack moves the first offsets of a new card back, to wherever the receipts can tell that a command has had none.
func (f *upstreamFeed) lookBack(ctx context.Context, topic *upstream.Topic, extents []extent) error {
	f.mu.Lock()
	more := slices.ContainsFunc(extents, func(e extent) bool { return e.first > e.start && !f.table.knows(e) })
	f.mu.Unlock()
	if !more {
		return nil
	}
	if f.auditor.receipts == nil || f.auditor.from > 0 && f.auditor.horizon == 0 {
		if err := f.loadReceipts(ctx, 0); err != nil {
			return err
		}
	}
	offsets, err := listOffsets(ctx, f.loan.Cluster, topic, max(f.auditor.horizon, 0))
	for i := range extents {
		e := &extents[i]
		if from, found := offsets[e.partition]; found && f.Shared() { // the rest of the fleet's history would hold up new commands
			e.first = min(e.first, max(from, e.end-maxAudited/int64(len(extents))))
		} else if found {
			e.first = min(e.first, from)
		}
	}
	return err
}

// noteReceipt also takes those that this downlink wrote under another name. No two share a mirror, a topic and a source.
func (f *upstreamFeed) noteReceipt(value []byte) {
	var r Receipt
	if json.Unmarshal(value, &r) == nil && r.Node == f.site && r.Topic == f.topic && (r.Downlink == f.Name || r.Mirror == f.Mirror && r.Source == f.Source) {
		f.auditor.receipts[identity{r.Partition, r.Offset, r.Timestamp}] = struct{}{}
		if r.GUID != "" {
			f.auditor.guids[hashGUID([]byte(r.GUID))] = struct{}{}
		}
	}
}
