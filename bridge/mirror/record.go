package mirror

import (
	"bytes"
	"strconv"
	"time"

	"ferry/broker"
	"ferry/storage/batch"
)

// Headers that a mirror adds.
var (
	headerGUID   = []byte(broker.HeaderGUID)
	headerOrigin = []byte("ferry-origin")
	headerTime   = []byte("ferry-time")
	// headerVia is "ID,ID@TOPIC": the Ferrys that a record has left, and the topic that the last one
	// wrote it to. In any other topic it is a copy made by a stream processor, and means nothing.
	headerVia = []byte("ferry-via")
)

const (
	noTimestamp = -1
	// earliestPlausible is 2020-01-01. Boards without a clock boot at 1970, 2000, or their image's date.
	earliestPlausible = 1_577_836_800_000
	// earliestClock is 2025-01-01, before Ferry: a clock that says less has only its image's date.
	earliestClock = 1_735_689_600_000
	// Kafka 4 refuses what is over an hour ahead of its own clock.
	plausibleLead = int64(30 * time.Minute / time.Millisecond)
	strictAge     = int64(time.Minute / time.Millisecond)
)

// stampLevel rises each time that upstream refuses a batch for its timestamps.
type stampLevel uint8

const (
	stampImplausible stampLevel = iota // correct only what cannot be right
	stampStrict                        // upstream has narrow limits: give the present time to all but the newest
	stampNone                          // this gateway's clock is wrong: send no timestamps
)

// stamp decides timestamps. It is stored with an attempt, so that a rebuild decides alike.
type stamp struct {
	now   int64
	level stampLevel
}

func (s stamp) correct(timestamp int64) int64 {
	clockUnset := s.now < earliestClock
	switch {
	case timestamp == noTimestamp, s.level == stampNone:
		return noTimestamp
	case clockUnset && (timestamp < earliestClock || s.level == stampStrict):
		return noTimestamp // Kafka then ages the record by its arrival
	case clockUnset:
		return timestamp
	case timestamp < earliestPlausible, timestamp > s.now+plausibleLead:
		return s.now
	case s.level == stampStrict && (timestamp > s.now || timestamp < s.now-strictAge):
		return s.now
	}
	return timestamp
}

// labeller turns local records into the ones that go upstream, reusing its buffers.
type labeller struct {
	origin, self   []byte // this node's name and id
	upstream       []byte // upstream's cluster id, which for a single Ferry is its own id
	source, target string // the topic's names here and there
	letters        bool   // the records are dead letters, labelled when they were first sent

	out       batch.Record
	via, time []byte
}

// path returns the ids of the Ferrys that relayed r into the local topic, or nil.
func (l *labeller) path(r *batch.Record) []byte {
	via, _ := r.Header(string(headerVia))
	if ids, topic, ok := bytes.Cut(via, []byte("@")); ok && string(topic) == l.source && !l.letters {
		return ids
	}
	return nil
}

// loops reports whether r has already been upstream, or has left this node before.
func (l *labeller) loops(r *batch.Record) bool {
	path := l.path(r)
	if len(path) == 0 {
		return false
	}
	for id := range bytes.SplitSeq(path, []byte(",")) {
		if len(id) > 0 && (bytes.Equal(id, l.self) || bytes.Equal(id, l.upstream)) {
			return true
		}
	}
	return false
}

// label returns r as upstream gets it, valid until the next call.
func (l *labeller) label(r *batch.Record, guid []byte, s stamp) *batch.Record {
	path := l.path(r)
	relayed := len(path) > 0 || l.letters
	l.out = batch.Record{Timestamp: s.correct(r.Timestamp), Key: r.Key, Value: r.Value, Headers: l.out.Headers[:0]}
	for _, h := range r.Headers {
		switch {
		case l.letters && bytes.HasPrefix(h.Key, []byte(letterHeaderPrefix)):
		case !l.letters && bytes.Equal(h.Key, headerVia):
		case !relayed && bytes.Equal(h.Key, headerOrigin):
		default:
			l.out.Headers = append(l.out.Headers, h)
		}
	}
	if own, _ := r.Header(broker.HeaderGUID); !bytes.Equal(own, guid) {
		l.add(headerGUID, guid)
	}
	if !relayed {
		l.add(headerOrigin, l.origin)
	}
	if !l.letters {
		if l.via = append(l.via[:0], path...); relayed {
			l.via = append(l.via, ',')
		}
		l.via = append(append(append(l.via, l.self...), '@'), l.target...)
		l.add(headerVia, l.via)
	}
	if l.out.Timestamp != r.Timestamp {
		if _, corrected := r.Header(string(headerTime)); !corrected || !relayed {
			l.time = strconv.AppendInt(l.time[:0], r.Timestamp, 10)
			l.add(headerTime, l.time)
		}
	}
	return &l.out
}

func (l *labeller) add(key, value []byte) {
	l.out.Headers = append(l.out.Headers, batch.Header{Key: key, Value: value})
}

// place returns the upstream partition of a record from the given local one.
func (l *labeller) place(r *batch.Record, local, partitions int32) int32 {
	if r.Key != nil {
		return broker.PartitionFor(r.Key, partitions)
	}
	if l.letters {
		text, _ := r.Header(letterPartition)
		original, _ := strconv.ParseUint(string(text), 10, 31)
		local = int32(original)
	}
	return local % partitions
}
