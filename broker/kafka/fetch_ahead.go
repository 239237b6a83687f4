package kafka

import (
	"slices"
	"time"
)

// pauseAfterMiss is how many fetches go without reading ahead after one that did so in vain.
const pauseAfterMiss = 32

// readAhead holds the next response of a consumer that is catching up. It is read
// while the client is busy with the last one, and kept for readerPatience.
type readAhead struct {
	parts    []fetchPart
	maxBytes int
	lease    lease
	expiry   *time.Timer // whoever stops it owns the rest
}

func hasMore(parts []fetchPart) bool {
	return slices.ContainsFunc(parts, func(p fetchPart) bool { return p.more })
}

// readAhead fills the buffer that has just been sent, unless others may want its memory.
func (f *fetching) readAhead() {
	c := f.conn
	if c.aheadPause > 0 {
		c.aheadPause--
		return
	}
	if c.lease.buffer == nil || len(f.parts) > freeParts || !hasMore(f.parts) || !c.server.queue.slack() {
		return
	}
	ready := 0
	for i := range f.parts {
		part := &f.parts[i]
		if len(part.records) > 0 {
			part.offset = part.next
		}
		if part.records, part.more = nil, false; part.hasRecords() {
			ready++
		}
	}
	if need := f.readParts(c.lease.bytes(), ready); need > 0 || !hasMore(f.parts) {
		return
	}
	ahead := &readAhead{parts: f.parts, maxBytes: f.maxBytes, lease: c.lease}
	ahead.expiry = time.AfterFunc(readerPatience, func() {
		ahead.parts = nil // they point into the buffer, and the connection may stay idle
		ahead.lease.release()
	})
	c.ahead, c.lease = ahead, lease{}
}

// takeAhead reports whether the request is the one that was foreseen, and so has its records.
func (f *fetching) takeAhead() bool {
	c, ahead := f.conn, f.conn.ahead
	if ahead == nil {
		return false
	}
	if c.ahead = nil; ahead.expiry.Stop() {
		if c.lease = ahead.lease; f.copyFrom(ahead) {
			c.server.counters.foreseen.Add(1)
			return true
		}
		f.dropRecords()
	}
	c.aheadPause = pauseAfterMiss
	return false
}

// copyFrom allows for clients that rotate their partitions from one request to the next.
func (f *fetching) copyFrom(ahead *readAhead) bool {
	if len(f.parts) != len(ahead.parts) || f.maxBytes != ahead.maxBytes {
		return false
	}
	total := 0
	for i := range f.parts {
		part := &f.parts[i]
		part.hasRecords() // The topic, its leader or its start may have changed meanwhile.
		at := slices.IndexFunc(ahead.parts, func(p fetchPart) bool { return p.partition == part.partition && p.offset == part.offset })
		if at < 0 || part.err != nil || ahead.parts[at].err != nil || len(ahead.parts[at].records) > part.maxBytes {
			return false
		}
		part.records, part.more, part.next = ahead.parts[at].records, ahead.parts[at].more, ahead.parts[at].next
		total += len(part.records)
	}
	return total <= f.maxBytes
}
