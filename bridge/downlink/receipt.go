package downlink

import (
	"context"
	"fmt"
	"time"

	"ferry/broker"
	"ferry/internal/clock"
	"ferry/internal/mustjson"
	"ferry/internal/wake"
	"ferry/storage"
	"ferry/storage/batch"
	"ferry/storage/state"
)

// Outcome is what became of a command.
type Outcome string

// The outcomes. Only Delivered and Unknown leave it possible that a device has acted.
const (
	Delivered    Outcome = "delivered"
	Expired      Outcome = "expired"
	NoSubscriber Outcome = "no_subscriber"
	Refused      Outcome = "refused"
	Unknown      Outcome = "unknown"
)

// Receipt is the value of a record in ferry-receipts.
type Receipt struct {
	Node      string  `json:"node"`
	Downlink  string  `json:"downlink"`
	Mirror    string  `json:"mirror,omitempty"`
	Source    string  `json:"source,omitempty"`
	Topic     string  `json:"topic"`
	Partition int32   `json:"partition"`
	Offset    int64   `json:"offset"`
	Timestamp int64   `json:"timestamp"` // the command's
	GUID      string  `json:"guid,omitempty"`
	MQTTTopic string  `json:"mqtt_topic,omitempty"`
	Outcome   Outcome `json:"outcome"`
	Reason    string  `json:"reason,omitempty"`

	Subscribers  int `json:"subscribers"`
	Acknowledged int `json:"acknowledged"`
}

const (
	receiptsInAppend = 128
	retryPause       = 500 * time.Millisecond
)

func (d *downlink) receiptOf(c *command) Receipt {
	return Receipt{
		Node: d.site, Downlink: d.Name, Mirror: d.Mirror, Source: d.Source, Topic: c.Topic, Partition: c.Partition, Offset: c.Offset, Timestamp: c.Timestamp,
		GUID: c.GUID, MQTTTopic: c.MQTTTopic, Outcome: c.Outcome, Reason: c.Reason, Subscribers: c.Subscribers, Acknowledged: c.Acknowledged,
	}
}

// writeReceipts runs beside the deliveries, so that a full card holds those up only once the table is full.
func (r *runner) writeReceipts(ctx context.Context) {
	for released := int64(0); ctx.Err() == nil; {
		r.mu.Lock()
		due, needed := r.table.receiptsDue(receiptsInAppend), r.needed
		r.mu.Unlock()
		var retry <-chan time.Time
		if needed > released && r.release(ctx, needed) != nil { // first, so that it shares the receipts' commit
			retry = time.After(retryPause)
		} else {
			released = needed
		}
		if len(due) == 0 {
			select {
			case <-retry:
			case <-r.receiptsDue:
			case <-ctx.Done():
			}
			continue
		}
		err := r.storeReceipts(ctx, due)
		r.note(&r.receiptProblem, "receipts cannot be stored", err)
		if err != nil {
			clock.Sleep(ctx, retryPause)
			continue
		}
		r.update(func(t *table) { t.receiptsStored(len(due)) })
		wake.Signal(r.room)
	}
}

// storeReceipts also deletes their entries: in the same commit if they are on this card, and otherwise afterwards.
// A receipt that is made again has the same GUID and the same outcome.
func (r *runner) storeReceipts(ctx context.Context, due []*command) error {
	topic, err := r.ensureReceipts(ctx)
	if err != nil {
		return err
	}
	var messages []broker.Message
	var deletions []state.Op
	var last Receipt
	for _, c := range due {
		deletions = append(deletions, state.Op{Key: r.prefix + c.key()})
		if c.Quiet {
			continue
		}
		last = r.receiptOf(c)
		m := broker.Message{Partition: topic.Partition(0), Record: batch.Record{Key: []byte(r.site), Value: mustjson.Marshal(last)}}
		m.GUID = broker.DeriveGUID(nil, []byte(r.site), []byte(r.Name), []byte(c.Topic), fmt.Append(nil, c.identity))
		r.broker.Time().Arrival().Stamp(&m.Record)
		messages = append(messages, m)
	}
	if len(messages) > 0 {
		var along []state.Op
		if r.onCard {
			along, deletions = deletions, nil
		}
		commit, err := r.broker.Append(ctx, messages, along...)
		if err := storage.Await(ctx, commit, err); err != nil {
			return err
		}
		r.last.Store(&last)
	}
	commit, err := storage.WriteAll(ctx, r.state, deletions)
	return storage.Await(ctx, commit, err)
}
