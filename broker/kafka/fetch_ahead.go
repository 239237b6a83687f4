package kafka

import (
	"slices"
	"time"

	"ferry/internal/memory"
)

// pauseAfterMiss is how many fetches go without reading ahead after one that did so in vain.
const pauseAfterMiss = 32

// readAhead is the next response of a consumer that is catching up. It is read and
// verified while the client is busy with the last one, and kept for readerTimeout.
// Without it, BenchmarkKafka's prepared fetch falls to 0.85 of the rate of the first release.
type readAhead struct {
	parts  []fetchPart
	buffer *[]byte
	queued memory.Reservation
	expiry *time.Timer // whoever stops it owns the rest
}

func hasMore(parts []fetchPart) bool {
	return slices.ContainsFunc(parts, func(p fetchPart) bool { return p.more })
}

// readAhead refills the buffer that has just been sent, unless others may want its memory.
func (f *fetching) readAhead() {
	c := f.conn
	if c.aheadPause > 0 {
		c.aheadPause--
		return
	}
	if c.buffer == nil || f.cost() > 0 || !hasMore(f.parts) || !c.server.queue.Quiet() {
		return
	}
	for i := range f.parts {
		part := &f.parts[i]
		if len(part.records) > 0 {
			part.offset = part.next
		}
		part.records, part.more = nil, false
	}
	ready, _ := f.countReady()
	if need := f.readParts(*c.buffer, ready); need > 0 || !hasMore(f.parts) {
		return
	}
	ahead := &readAhead{parts: f.parts, buffer: c.buffer, queued: c.queued}
	ahead.expiry = time.AfterFunc(readerTimeout, func() {
		putBuffer(ahead.buffer)
		ahead.parts, ahead.buffer = nil, nil // The connection may stay idle.
		c.server.queue.Release(ahead.queued)
	})
	c.ahead, c.buffer = ahead, nil
}

// takeAhead reports whether the request is the one that was foreseen, and so has its records.
func (f *fetching) takeAhead() bool {
	c, ahead := f.conn, f.conn.ahead
	if ahead == nil {
		return false
	}
	c.ahead = nil
	if ahead.expiry.Stop() {
		c.buffer, c.queued = ahead.buffer, ahead.queued
		if f.copyFrom(ahead.parts) {
			c.server.counters.foreseen.Add(1)
			return true
		}
		f.dropRecords()
	}
	c.aheadPause = pauseAfterMiss
	return false
}

// copyFrom allows for clients that rotate their partitions from one request to the next.
func (f *fetching) copyFrom(ahead []fetchPart) bool {
	total := 0
	for i := range f.parts {
		part := &f.parts[i]
		part.hasRecords() // The topic, its leader or its start may have changed meanwhile.
		at := slices.IndexFunc(ahead, func(p fetchPart) bool { return p.partition == part.partition && p.offset == part.offset })
		if at < 0 || part.err != nil || ahead[at].err != nil || len(ahead[at].records) > part.maxBytes {
			return false
		}
		part.records, part.more, part.next = ahead[at].records, ahead[at].more, ahead[at].next
		total += len(part.records)
	}
	return len(f.parts) == len(ahead) && total <= f.maxBytes
}
