package broker

import (
	"errors"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"ferry/storage"
)

const (
	recentGaps = 16
	// logEvery spaces the lines of a condition that lasts.
	logEvery = time.Minute
)

// counts are since the process started.
type counts struct {
	records, repeats, resends atomic.Int64
	refusedFull, refusedFault atomic.Int64
	packed, compacted         atomic.Int64
	removedBytes              atomic.Int64

	mu        sync.Mutex
	dropped   map[string]int64 // by reason
	gaps      []Gap
	gapLogged map[string]time.Duration // by reason
}

func (c *counts) refuse(records int, err error) {
	switch {
	case errors.Is(err, ErrFull):
		c.refusedFull.Add(int64(records))
	case errors.Is(err, ErrUnavailable):
		c.refusedFault.Add(int64(records))
	}
}

func (b *Broker) noteGaps(gaps []Gap) {
	c := &b.counts
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.dropped == nil {
		c.dropped, c.gapLogged = make(map[string]int64), make(map[string]time.Duration)
	}
	for _, gap := range gaps {
		c.dropped[gap.Reason] += gap.Records
		c.gaps = append(c.gaps[max(0, len(c.gaps)-recentGaps+1):], gap)
		if at, logged := c.gapLogged[gap.Reason]; logged && b.Uptime()-at < logEvery {
			continue
		}
		c.gapLogged[gap.Reason] = b.Uptime()
		b.log.Warn("records were dropped; "+TopicGaps+" lists every range", "reason", gap.Reason,
			"topic", gap.Topic, "partition", gap.Partition, "from", gap.From, "to", gap.To, "dropped_so_far", c.dropped[gap.Reason])
	}
}

// Status is the broker's part of the operator's view. Counts are since the process started.
type Status struct {
	Topics     int `json:"topics"`
	Partitions int `json:"partitions"`

	// Records were stored. Repeats were recognised by GUID, and Resends by producer sequence.
	Records int64 `json:"records"`
	Repeats int64 `json:"repeats"`
	Resends int64 `json:"resends"`
	// Each attempt counts, and a sender tries again.
	RefusedFull  int64 `json:"refused_full"`
	RefusedFault int64 `json:"refused_fault"`

	Dropped    map[string]int64 `json:"dropped"` // by reason
	RecentGaps []Gap            `json:"recent_gaps"`
	Owed       []OwedStatus     `json:"owed"`
	Storage    StorageStatus    `json:"storage"`
}

// OwedStatus is one mirror's backlog.
type OwedStatus struct {
	Mirror   string `json:"mirror"`
	Orphaned bool   `json:"orphaned"`
	// Records counts offsets, so it includes gaps that the mirror has yet to pass.
	Records int64 `json:"records"`
}

// StorageStatus is how the data folder stands.
type StorageStatus struct {
	MaxBytes  int64 `json:"max_bytes"`
	UsedBytes int64 `json:"used_bytes"` // allowances included
	LogBytes  int64 `json:"log_bytes"`
	RoomBytes int64 `json:"room_bytes"` // what ingest may take before old records must go
	// Full says that records are being refused for want of space.
	Full      bool     `json:"full"`
	Fault     string   `json:"fault,omitempty"`
	StateLost bool     `json:"state_lost"`
	Incidents []string `json:"incidents"`
	// FileSystemBound says that storage.min_free, and not storage.max_bytes, is what leaves no room.
	FileSystemBound bool `json:"file_system_bound"`
	// WritingSeconds is how long the commit in flight has waited for the disk.
	WritingSeconds int64 `json:"writing_seconds"`

	PackedSegments    int64 `json:"packed_segments"`
	CompactedSegments int64 `json:"compacted_segments"`
	RemovedBytes      int64 `json:"removed_bytes"`
	storage.Stats
}

// Status returns how the broker stands.
func (b *Broker) Status() Status {
	c, usage := &b.counts, b.store.Usage()
	s := Status{
		Topics: len(b.Topics()), Records: c.records.Load(), Repeats: c.repeats.Load(), Resends: c.resends.Load(),
		RefusedFull: c.refusedFull.Load(), RefusedFault: c.refusedFault.Load(),
		Dropped: make(map[string]int64), Owed: []OwedStatus{},
		Storage: StorageStatus{
			MaxBytes: b.opts.MaxBytes, UsedBytes: usage.Bytes, LogBytes: usage.Logs, RoomBytes: max(0, usage.Room),
			Full: b.upkeep.full.Load(), FileSystemBound: usage.DiskFull, StateLost: b.store.Recovery().StateLost,
			Incidents:      append([]string{}, b.store.Incidents()...),
			PackedSegments: c.packed.Load(), CompactedSegments: c.compacted.Load(), RemovedBytes: c.removedBytes.Load(),
			Stats: b.store.Stats(), WritingSeconds: int64(b.store.Writing() / time.Second),
		},
	}
	if err := b.Fault(); err != nil {
		s.Storage.Fault = err.Error()
	}
	for _, t := range b.Topics() {
		s.Partitions += len(t.Partitions())
	}
	for _, h := range b.Holds() {
		owed := OwedStatus{Mirror: h.Name(), Orphaned: h.Orphaned()}
		for p := range b.catalog.Load().eachPartition {
			if h.Covers(p.topic) {
				owed.Records += max(0, p.HighWatermark()-h.Position(p))
			}
		}
		s.Owed = append(s.Owed, owed)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.Copy(s.Dropped, c.dropped)
	s.RecentGaps = append([]Gap{}, c.gaps...)
	return s
}
