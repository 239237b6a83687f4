package mirror

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"ferry/bridge/mirror/internal/wire"
	"ferry/storage/batch"
)

const (
	// Upstream forgets a producer when the newest timestamp of its last batch is older than
	// producer.id.expiration.ms. That setting and both clocks are unknown, so every batch in doubt is
	// looked for; but one this recent is almost surely remembered, and is worth only a short look.
	surelyRemembered = 10 * time.Minute
	// likelyRemembered is Kafka's default expiry, less a margin. It decides only what is reported.
	likelyRemembered = 23 * time.Hour

	shortScan      = 256 << 10
	longScan       = 32 << 20
	minFetch       = 16 << 10
	maxFailedScans = 8

	latestOffset   = -1
	earliestOffset = -2
)

// readBack looks upstream for each batch in doubt. Whatever it fails to find is sent again under
// the same identity, which also covers a request that is still on its way.
func (s *step) readBack(ctx context.Context) error {
	for _, p := range s.parts {
		a := p.attempt
		if a == nil || !a.unsure || a.checked || a.producer == noProducer {
			continue
		}
		conn, err := s.m.leader(ctx, s.route, p.partition)
		if err != nil {
			return err
		}
		err = s.search(ctx, conn, p.partition, a)
		_, cut := errors.AsType[*wire.LinkError](err)
		if a.found == 0 && (ctx.Err() != nil || (cut || kerr.IsRetriable(err)) && a.failedScans < maxFailedScans) {
			return err
		}
		if denied := isAny(err, kerr.TopicAuthorizationFailed, wire.ErrUnsupported); denied || a.found > 0 {
			s.target.noteUnreadable(denied)
		}
		a.checked, a.failedScans = true, 0
	}
	return nil
}

// search moves the attempt's mark through upstream's log until it meets the batch or the end.
func (s *step) search(ctx context.Context, conn *wire.Conn, partition int32, a *attempt) error {
	ends, err := listOffsets(ctx, conn, s.target.name, []int32{partition}, latestOffset)
	if err != nil {
		if kerr.IsRetriable(err) && !errors.Is(err, kerr.OffsetNotAvailable) {
			a.failedScans++
		}
		return err
	}
	end, complete := ends[partition], true
	a.endSeen, a.absent = end, false
	for a.mark < end && a.found == 0 {
		if !s.route.readable || a.scanned >= s.scanLimit(a) {
			return nil
		}
		from := a.mark
		err := s.scan(ctx, conn, partition, a)
		if errors.Is(err, kerr.OffsetOutOfRange) { // retention has taken the start, and perhaps the batch
			var starts map[int32]int64
			starts, err = listOffsets(ctx, conn, s.target.name, []int32{partition}, earliestOffset)
			a.mark, complete = max(a.mark, starts[partition]), false
		}
		if a.mark == from && a.found == 0 {
			a.failedScans++
			return err
		}
		if a.failedScans = 0; err != nil {
			return err
		}
	}
	a.absent = a.found == 0 && complete
	return nil
}

func (s *step) scanLimit(a *attempt) int64 {
	if !a.sent.IsZero() && time.Since(a.sent) < surelyRemembered && a.age(s.stamp.now) < surelyRemembered {
		return min(shortScan, int64(s.ceiling))
	}
	return min(longScan, int64(s.ceiling)/4+minFetch)
}

// scan reads one fetch. What it has learnt counts even if the link then fails.
func (s *step) scan(ctx context.Context, conn *wire.Conn, partition int32, a *attempt) error {
	var mu sync.Mutex
	wanted, count, mark, scanned, found := a.identity, a.count, a.mark, a.scanned, int32(0)
	err := conn.ScanBatches(ctx, s.target.name, partition, mark, int32(max(s.allowance, minFetch)), func(b batch.Batch) {
		mu.Lock()
		defer mu.Unlock()
		records := b.LastOffsetDelta() + 1 // compaction and deduplication leave this as it was
		switch {
		case found > 0:
		case wanted == identity{b.ProducerID(), b.ProducerEpoch(), b.BaseSequence()} && records > 0 && records <= count:
			found = records
		case b.NextOffset() > mark:
			mark, scanned = b.NextOffset(), scanned+int64(b.Size())
		}
	})
	mu.Lock()
	defer mu.Unlock()
	a.mark, a.scanned, a.found = mark, scanned, found
	return err
}

// age is how old the batch looks to an upstream whose clock agrees with this one.
func (a *attempt) age(now int64) time.Duration {
	if a.newest < earliestPlausible || now < earliestClock {
		return 1<<63 - 1
	}
	return time.Duration(min(max(now-a.newest, 0), 1<<40)) * time.Millisecond
}

// mayBeRepeated says why a resend that was stored at offset may be a second copy, or returns "".
func (a *attempt) mayBeRepeated(offset, now int64) string {
	switch {
	case !a.unsure:
		return ""
	case a.producer == noProducer:
		return "upstream takes no idempotent writes"
	case a.absent, offset >= 0 && offset < a.endSeen, a.age(now) < likelyRemembered:
		return ""
	}
	return "upstream may have forgotten the producer, and the batch in doubt could not be read back"
}

// listOffsets returns an end of each partition. With an error it returns those that it got.
func listOffsets(ctx context.Context, conn *wire.Conn, topic string, partitions []int32, which int64) (map[int32]int64, error) {
	request := kmsg.NewPtrListOffsetsRequest()
	request.Topics = []kmsg.ListOffsetsRequestTopic{{Topic: topic}}
	for _, partition := range partitions {
		p := kmsg.NewListOffsetsRequestTopicPartition()
		p.Partition, p.Timestamp = partition, which
		request.Topics[0].Partitions = append(request.Topics[0].Partitions, p)
	}
	response, err := wire.Do[*kmsg.ListOffsetsResponse](ctx, conn, request)
	if err != nil {
		return nil, err
	}
	offsets := map[int32]int64{}
	for _, t := range response.Topics {
		for _, p := range t.Partitions {
			if p.ErrorCode != 0 {
				err = upstreamError(p.ErrorCode, nil)
			} else if p.Offset >= 0 {
				offsets[p.Partition] = p.Offset
			}
		}
	}
	for _, partition := range partitions {
		if _, ok := offsets[partition]; !ok && err == nil {
			err = errors.New("upstream did not say where its log ends")
		}
	}
	return offsets, err
}
