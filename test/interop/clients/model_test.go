//go:build interop

package clients

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	kt "ferry/broker/kafka/kafkatest"
	"ferry/storage/batch"
	"ferry/test/gateway"
)

// modelLog sends exact batches to a topic, and works out what should become of them.
type modelLog struct {
	t       *testing.T
	ferry   *gateway.Gateway
	conn    *kt.Conn
	topic   string
	records []record // a tombstone has no value
	ends    map[int32]int64
	guids   map[string]bool
}

type sent struct {
	key, guid string
	tombstone bool
}

func newLog(t *testing.T, ferry *gateway.Gateway, topic string, partitions int32, settings ...string) *modelLog {
	l := &modelLog{t: t, ferry: ferry, conn: kt.Dial(t, ferry.KafkaAddr), topic: topic, ends: map[int32]int64{}, guids: map[string]bool{}}
	l.accepted(l.conn.Do(kt.CreateTopic(topic, partitions, settings...)).(*kmsg.CreateTopicsResponse).Topics[0].ErrorCode)
	return l
}

func (l *modelLog) accepted(code int16) {
	l.t.Helper()
	if code != 0 {
		l.t.Fatalf("error %d", code)
	}
}

func (l *modelLog) resetSettings() {
	l.accepted(l.conn.Do(kt.AlterConfigs(kmsg.ConfigResourceTypeTopic, l.topic)).(*kmsg.AlterConfigsResponse).Resources[0].ErrorCode)
}

// add sends one batch, of which at least one record must be no repeat.
func (l *modelLog) add(partition int32, codec string, list ...sent) {
	records := make([]batch.Record, len(list))
	for i, s := range list {
		r := &records[i]
		r.Offset, r.Timestamp, r.Key = int64(i), kt.Time, []byte(s.key)
		if !s.tombstone {
			r.Value = []byte(strings.Repeat(fmt.Sprintf("%04d;", l.ends[partition]), 150))
		}
		if !l.guids[s.guid] {
			l.records = append(l.records, record{partition, l.ends[partition], s.key, string(r.Value)})
		}
		if s.guid != "" {
			r.Headers, l.guids[s.guid] = []batch.Header{{Key: []byte("ferry-guid"), Value: []byte(s.guid)}}, true
		}
		l.ends[partition]++
	}
	b := kt.BatchOf(records...)
	if codec != "none" {
		var err error
		if b, err = batch.Compress(nil, b, batch.Codec(slices.Index(codecs, codec))); err != nil {
			l.t.Fatal(err)
		}
	}
	req := kt.Produce(l.topic, b)
	req.Topics[0].Partitions[0].Partition = partition
	l.accepted(l.conn.Do(req).(*kmsg.ProduceResponse).Topics[0].Partitions[0].ErrorCode)
}

func (l *modelLog) stored(partition int32) (batches []batch.Batch) {
	req := kt.Fetch(l.topic, 0)
	req.Topics[0].Partitions[0].Partition = partition
	data := l.conn.Do(req).(*kmsg.FetchResponse).Topics[0].Partitions[0].RecordBatches
	for b, rest, err := batch.Next(data); err == nil; b, rest, err = batch.Next(rest) {
		batches = append(batches, b)
	}
	return batches
}

// awaitCompaction waits until each key has only its newest record, and no tombstone but the last record is left.
func (l *modelLog) awaitCompaction(partition int32) {
	all := only(l.records, partition)
	l.records = slices.DeleteFunc(l.records, func(r record) bool {
		newer := slices.ContainsFunc(all, func(other record) bool { return other.key == r.key && other.offset > r.offset })
		return r.partition == partition && (newer || r.value == "" && r != all[len(all)-1])
	})
	want := len(only(l.records, partition))
	l.ferry.Await("compaction", func() error {
		count := 0
		for _, b := range l.stored(partition) {
			count += int(b.Count())
		}
		if count > want {
			return fmt.Errorf("partition %d has %d records, and should keep %d", partition, count, want)
		}
		return nil
	})
}

func (l *modelLog) awaitPacking(partition int32) {
	l.ferry.Await("packing", func() error {
		if slices.ContainsFunc(l.stored(partition), func(b batch.Batch) bool { return b.Codec() != batch.Gzip }) {
			return fmt.Errorf("partition %d has loose batches", partition)
		}
		return nil
	})
}
