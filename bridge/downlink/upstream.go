package downlink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"golang.org/x/sync/errgroup"

	"ferry/bridge/mirror"
	"ferry/bridge/upstream"
	"ferry/internal/clock"
	"ferry/storage/batch"
)

const (
	// A poll costs about pollBytes with TLS and TCP/IP, and partitionBytes for each partition.
	// An idle downlink spends pollBytesADay on them, if the mirror's idle_timeout allows.
	pollBytes, partitionBytes, pollBytesADay = 430, 60, 480_000
	// describeEvery is how soon a new partition is noticed.
	describeEvery = 4 * time.Minute
	fetchBytes    = 256 << 10
	// batchSlack is how much larger than max_message_bytes a batch may be, and still be read.
	batchSlack = 1 << 20
	// minLookBack is how many records of each partition a new card looks at, even if no receipts reach back to them.
	minLookBack = 1000
	// promptly is how soon a reply must come to count as the present state of the log.
	promptly = 5 * time.Second

	firstBackoff = 100 * time.Millisecond
	watchEvery   = 2 * time.Second

	latestOffset, earliestOffset = -1, -2
)

var (
	errNoMirror    = errors.New("its mirror is not running")
	errBudgetSpent = errors.New("its mirror's daily_budget is spent")
	errStartOver   = errors.New("the topic or the link has changed")
)

// upstreamFeed reads a topic of the centre over connections of its own, since a waiting fetch holds up all that follows it.
type upstreamFeed struct {
	*runner
	loan      *mirror.Loan
	described *upstream.Topic // by this session

	// compared says that the ledger has been held against the centre's starts, and registered that this run's is settled.
	// unregistered says that upstream keeps none.
	compared, registered, unregistered bool

	auditing sync.Mutex
	auditor  auditor
}

// cursor is the feed's place in one partition.
type cursor struct {
	partition int32
	offset    int64
	// What comes from liveFrom on was not there at the moment after.
	liveFrom int64
	after    time.Duration
}

func newUpstreamFeed(r *runner) *upstreamFeed {
	f := &upstreamFeed{runner: r}
	r.scanner = func(ctx context.Context, partition int32, from int64, visit func(*batch.Record)) (int64, error) {
		return f.scan(ctx, f.described, partition, from, toTheEnd, visit)
	}
	return f
}

func (f *upstreamFeed) run(ctx context.Context) {
	defer func() { f.loan.Close() }()
	for backoff := firstBackoff; ctx.Err() == nil; {
		if f.loan == nil || f.loan.Ended() {
			f.loan.Close()
			f.loan = f.set.options.Lend(f.Mirror)
		}
		began, longest, err := time.Now(), time.Second, errNoMirror
		if f.loan != nil {
			longest, err = f.loan.Config.MaxBackoff, f.session(ctx)
		}
		if time.Since(began) >= longest {
			backoff = firstBackoff
		}
		f.explain(err)
		backoff = min(2*backoff, longest)
		clock.Sleep(ctx, backoff-rand.N(backoff/2))
	}
}

func (f *upstreamFeed) explain(err error) {
	_, broken := errors.AsType[*upstream.LinkError](err)
	code, answered := errors.AsType[*kerr.Error](err)
	passing := errors.Is(err, errStartOver) || errors.Is(err, upstream.ErrMoved) || errors.Is(err, kerr.OffsetOutOfRange)
	f.mu.Lock()
	f.reading, f.linkDown = false, broken || passing || answered && code.Retriable && code != kerr.UnknownTopicOrPartition
	f.mu.Unlock()
	switch {
	case upstream.IsDenial(err):
		f.note(&f.feedProblem, "upstream denies it Read on topic "+f.topic, err)
	case errors.Is(err, kerr.UnknownTopicOrPartition):
		f.note(&f.feedProblem, "upstream has no topic "+f.topic, err)
	case !passing:
		f.note(&f.feedProblem, "topic "+f.topic+" cannot be read", err)
	}
}

// session reads until anything changes or fails.
func (f *upstreamFeed) session(ctx context.Context) error {
	if f.loan.Spent() {
		return errBudgetSpent
	}
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	go f.watch(ctx, f.loan, end)
	leaders, err := f.open(ctx)
	if err == nil {
		err = f.register(ctx)
	}
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	// An audit needs connections that no poll waits on, so all partitions catch up first.
	for _, p := range leaders {
		if err := p.catchUp(ctx); err != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
	}
	f.auditor = auditor{}
	f.note(&f.feedProblem, "", nil)
	f.update(func(*table) { f.reading, f.linkDown = true, false })
	roundBytes := len(leaders)*pollBytes + len(f.described.Leaders)*partitionBytes
	wait := min(24*time.Hour/pollBytesADay*time.Duration(roundBytes), f.loan.Config.IdleTimeout)
	polls, polling := errgroup.WithContext(ctx)
	for i, p := range leaders {
		polls.Go(func() error { return p.follow(polling, wait, i == 0) })
	}
	err = polls.Wait()
	return cmp.Or(context.Cause(ctx), err)
}

// watch ends a session when the mirror has changed, or has found the link dead, which a waiting poll would notice only later.
func (f *upstreamFeed) watch(ctx context.Context, loan *mirror.Loan, end context.CancelCauseFunc) {
	for outages := loan.Outages(); clock.Sleep(ctx, watchEvery); {
		if loan.Spent() {
			end(errBudgetSpent)
		} else if loan.Ended() || loan.Outages() != outages {
			end(errStartOver)
		}
	}
}

// open describes the topic, and returns a poller for each of its leaders.
func (f *upstreamFeed) open(ctx context.Context) ([]*poller, error) {
	topic, err := describe(ctx, f.loan.Cluster, f.topic)
	if err != nil {
		return nil, err
	}
	asked := f.now().Mono
	starts, err := listOffsets(ctx, f.loan.Cluster, topic, earliestOffset)
	if err != nil {
		return nil, err
	}
	ends, err := listOffsets(ctx, f.loan.Cluster, topic, latestOffset)
	if err != nil {
		return nil, err
	}
	var extents []extent
	for p := range int32(len(topic.Leaders)) {
		e := extent{partition: p, log: topic.Fingerprint(), start: starts[p], end: ends[p], first: starts[p], endAtStart: ends[p]}
		if !f.Retain {
			e.first = max(e.start, e.end-minLookBack)
		}
		extents = append(extents, e)
	}
	if err := f.lookBack(ctx, topic, extents); err != nil {
		return nil, err
	}
	f.described = topic
	var from []int64
	f.update(func(t *table) { from = t.begin(extents) })
	var leaders []*poller
	for _, partitions := range byLeader(topic) {
		var cursors []*cursor
		for _, p := range partitions {
			cursors = append(cursors, &cursor{partition: p, offset: from[p], liveFrom: ends[p], after: asked})
		}
		leaders = append(leaders, &poller{upstreamFeed: f, cursors: cursors})
	}
	return leaders, nil
}

func describe(ctx context.Context, cluster *upstream.Cluster, name string) (*upstream.Topic, error) {
	conn, err := cluster.Any(ctx)
	if err != nil {
		return nil, err
	}
	return cluster.Describe(ctx, conn, name)
}

func byLeader(topic *upstream.Topic) (groups [][]int32) {
	partitions := map[string][]int32{}
	for p, leader := range topic.Leaders {
		partitions[leader] = append(partitions[leader], int32(p))
	}
	for _, leader := range slices.Sorted(maps.Keys(partitions)) {
		groups = append(groups, partitions[leader])
	}
	return groups
}

func listOffsets(ctx context.Context, cluster *upstream.Cluster, topic *upstream.Topic, which int64) (map[int32]int64, error) {
	all := map[int32]int64{}
	for _, partitions := range byLeader(topic) {
		conn, err := cluster.Leader(ctx, topic, partitions[0])
		if err != nil {
			return nil, err
		}
		offsets, err := conn.ListOffsets(ctx, topic.Name, partitions, which)
		// A search by time finds nothing in a partition that has nothing so new.
		if err != nil && (which < 0 || !errors.Is(err, upstream.ErrNoOffset)) {
			return nil, err
		}
		maps.Copy(all, offsets)
	}
	return all, nil
}

// readBatch refuses the records that are too large or too damaged to be read, since they may be commands for this gateway.
func (f *upstreamFeed) readBatch(ctx context.Context, c *cursor, b batch.Batch, whole, committed bool) error {
	unreadable := errors.New("it is too large")
	if whole {
		unreadable = b.Verify()
	}
	if errors.Is(unreadable, batch.ErrCorrupt) { // perhaps on the way, so it is fetched again
		return fmt.Errorf("the batch at offset %d of partition %d: %w", b.BaseOffset(), c.partition, unreadable)
	}
	for c.offset < b.NextOffset() {
		next, read := chunk{rules: &f.rules, partition: c.partition, next: b.NextOffset()}, max(c.offset, b.BaseOffset())
		if committed && unreadable == nil {
			err := b.Each(f.maxPayload+batchSlack, func(r *batch.Record) error {
				if r.Offset >= c.offset && !next.add(r) {
					return errChunkFull
				}
				read = max(read, r.Offset+1)
				return nil
			})
			if err != nil && !errors.Is(err, errChunkFull) {
				unreadable, next.next = err, read
			}
		} else if committed {
			next.next = read + 1
			next.arrivals = []arrival{{
				identity: identity{c.partition, read, b.MaxTimestamp()}, expiry: f.Expiry, after: never, refusal: "its batch cannot be read: " + unreadable.Error(),
			}}
		}
		if err := f.giveChunk(ctx, &next, func(a *arrival) error { return f.describeArrival(ctx, c, b, a) }); err != nil {
			return err
		}
		c.offset = next.next
	}
	return nil
}

var errChunkFull = errors.New("the chunk is full")

func (f *upstreamFeed) describeArrival(ctx context.Context, c *cursor, b batch.Batch, a *arrival) error {
	a.appendTime = b.LogAppendTime()
	if a.Offset >= c.liveFrom {
		a.after = c.after
	}
	f.mu.Lock()
	inherited, doubted := f.table.inherits(a.identity), f.table.doubts(a.identity)
	f.mu.Unlock()
	if !inherited {
		return nil
	}
	return f.audit(ctx, a, doubted)
}
