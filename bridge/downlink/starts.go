package downlink

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"ferry/bridge/mirror"
	"ferry/bridge/upstream"
	"ferry/internal/mustjson"
	"ferry/storage/batch"
)

// start is the place of a run's record in the first partition of ferry-starts.
type start struct {
	Log  uint64 `json:"log"`
	Next int64  `json:"next"`
	// Stopped says that the ledger was last written by a clean stop.
	Stopped bool `json:"stopped,omitempty"`
}

// startRecord is the value of a record in ferry-starts.
type startRecord struct {
	Node     string `json:"node"`
	Downlink string `json:"downlink"`
	Topic    string `json:"topic"`
	Source   string `json:"source,omitempty"`
}

// register leaves a record of this run at the centre, before the run delivers anything. An image of the card
// from before then lacks its place, and so finds it out even if no receipt of this run ever leaves the gateway.
func (f *upstreamFeed) register(ctx context.Context) error {
	if f.registered || f.Retain {
		return nil
	}
	err := f.noteStart(ctx)
	code, answered := errors.AsType[*kerr.Error](err)
	_, missing := errors.AsType[*upstream.CreateError](err)
	_, broken := errors.AsType[*upstream.LinkError](err)
	switch {
	case broken: // also a refused login, which has a code
		return err
	case missing || answered && !code.Retriable && code != kerr.UnknownServerError:
		f.unregistered = true
		f.log.Warn("a downlink cannot note its start upstream, so it delivers no command from before it", "topic", mirror.StartsTopic().Name, "cause", err)
	case answered: // the code is not about the commands' topic
		return fmt.Errorf("its start cannot be noted in %s: %s", mirror.StartsTopic().Name, err.Error())
	case err != nil:
		return err
	}
	f.registered = true
	return nil
}

func (f *upstreamFeed) noteStart(ctx context.Context) error {
	conn, err := f.loan.Cluster.Any(ctx)
	if err != nil {
		return err
	}
	topic, created, err := f.loan.Cluster.Ensure(ctx, conn, mirror.StartsTopic())
	if err != nil && created { // its leader has yet to hear of it
		return errStartOver
	}
	if err != nil {
		return err
	}
	var denial error
	if !f.compared { // only once, since a write whose reply was lost would look like another run's
		denial = f.compareStarts(ctx, topic)
	}
	if denial != nil && !upstream.IsDenial(denial) {
		return denial
	}
	f.compared = denial == nil
	if err := f.writeStart(ctx, topic); err != nil {
		return err
	}
	return denial
}

// compareStarts puts the commands from before this run in doubt, unless the ledger knows of the downlink's latest start.
func (f *upstreamFeed) compareStarts(ctx context.Context, topic *upstream.Topic) error {
	f.mu.Lock()
	known, trusts := f.table.start, f.table.trustsInherited()
	f.mu.Unlock()
	if !trusts {
		return nil
	}
	unknown := known.Log != topic.Fingerprint()
	if !unknown {
		_, err := f.scan(ctx, topic, 0, known.Next, toTheEnd, func(r *batch.Record) {
			var other startRecord
			if json.Unmarshal(r.Value, &other) == nil && other.Node == f.site && other.Topic == f.topic {
				unknown = unknown || other.Downlink == f.Name || other.Source == f.Source // it may have had another name
			}
		})
		if errors.Is(err, kerr.OffsetOutOfRange) {
			unknown = true
		} else if err != nil {
			return err
		}
	}
	if unknown {
		f.update((*table).doubtInherited)
	}
	return nil
}

func (f *upstreamFeed) writeStart(ctx context.Context, topic *upstream.Topic) error {
	conn, err := f.loan.Cluster.Leader(ctx, topic, 0)
	if err != nil {
		return err
	}
	record := mustjson.Marshal(startRecord{f.site, f.Name, f.topic, f.Source}) // also the key, so that compaction keeps each kind
	var b batch.Builder
	b.Start(nil, 0)
	// It has no timestamp, so that a wrong clock cannot have it refused.
	b.Add(&batch.Record{Timestamp: -1, Key: record, Value: record})
	payload := batch.Batch(b.Finish())
	payload.Seal()
	response, err := conn.Produce(topic.Name, 0, payload).Wait(ctx)
	if err != nil {
		return err
	}
	topics := response.(*kmsg.ProduceResponse).Topics
	if len(topics) != 1 || len(topics[0].Partitions) != 1 {
		return errors.New("upstream's reply is not about " + topic.Name)
	}
	written := topics[0].Partitions[0]
	if written.ErrorCode != 0 {
		return upstream.CodeError(written.ErrorCode, nil)
	}
	f.update(func(t *table) {
		t.start, t.unsavedStart = start{Log: topic.Fingerprint(), Next: written.BaseOffset + 1}, true
	})
	return nil
}
