//go:build bench

package versus

import (
	"encoding/binary"
	"io"
	"slices"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	kt "ferry/broker/kafka/kafkatest"
	"ferry/storage/batch"
	"ferry/test/bench/load"
	"ferry/test/peers"
)

// These clients never touch single records, so they show a broker's own limit. They send
// what the Java client sends by default: batches of 16 KiB, with five requests in flight.
const perBatch, inFlight = 75, 5

// produceRaw sends one batch over and over. The tally has only a count: fetchRaw checks each batch's checksum.
func produceRaw(t testing.TB, addr, topic string, values [][]byte) load.Tally {
	conn, admin := kt.Dial(t, addr), kt.Dial(t, addr) // retries must not use up conn's correlation ids
	var id *kmsg.InitProducerIDResponse
	peers.Eventually(t, "a producer id", func() error { // a new Kafka refuses the first request
		id = admin.Do(kmsg.NewPtrInitProducerIDRequest()).(*kmsg.InitProducerIDResponse)
		return kerr.ErrorForCode(id.ErrorCode)
	})
	records := make([]batch.Record, perBatch)
	for i := range records {
		records[i] = batch.Record{Offset: int64(i), Timestamp: time.Now().UnixMilli(), Value: values[i]}
	}
	b := kt.BatchOf(records...)
	req := kt.Produce(topic, slices.Repeat([][]byte{b}, partitions)...)
	var frame []byte
	const requests = kafkaRecords / perBatch / partitions
	for i := range int32(requests + inFlight) {
		if i >= inFlight {
			for _, p := range conn.Receive(req).(*kmsg.ProduceResponse).Topics[0].Partitions {
				must(t, kerr.ErrorForCode(p.ErrorCode))
			}
		}
		if i < requests {
			kt.Sequenced(b, id.ProducerID, 0, i*perBatch)
			frame = new(kmsg.RequestFormatter).AppendRequest(frame[:0], req, i+1)
			_, err := conn.Write(frame)
			must(t, err)
		}
	}
	return load.Tally{Count: kafkaRecords}
}

func fetchRaw(t testing.TB, addr, topic string) (read load.Tally) {
	conn := kt.Dial(t, addr)
	offsets, buf := make([]int64, partitions), make([]byte, 8<<20)
	for read.Count < kafkaRecords {
		before, req := read.Count, kt.Fetch(topic, offsets...)
		conn.Send(req)
		for _, p := range receiveInto(t, conn.Conn, buf, req).Topics[0].Partitions {
			must(t, kerr.ErrorForCode(p.ErrorCode))
			for b, rest, err := batch.Next(p.RecordBatches); err == nil; b, rest, err = batch.Next(rest) {
				must(t, b.Verify())
				read.Count, offsets[p.Partition] = read.Count+int(b.Count()), b.NextOffset()
			}
		}
		if read.Count == before {
			break
		}
	}
	return read
}

// receiveInto spares the generator an allocation of megabytes for each response.
func receiveInto(t testing.TB, conn io.Reader, buf []byte, req *kmsg.FetchRequest) *kmsg.FetchResponse {
	const header = 5 // the correlation id, and no tags
	_, err := io.ReadFull(conn, buf[:4])
	must(t, err)
	buf = buf[:binary.BigEndian.Uint32(buf)]
	_, err = io.ReadFull(conn, buf)
	must(t, err)
	response := req.ResponseKind().(*kmsg.FetchResponse)
	must(t, response.ReadFrom(buf[header:]))
	return response
}
