package forward

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"

	"ferry/broker"
	"ferry/storage/batch"
)

// A request is the topic's id (16 bytes), the partition (4), how many senders are
// blocked on it (2), and an uncompressed record batch in which each record's last
// header is its GUID. One without a batch only hurries the request before it.
const (
	atPartition = 16
	atHurried   = 20
	headerSize  = 22

	// maxChunk bounds a request, unless one record is larger.
	maxChunk = 128 << 10
	// guidFraming bounds the lengths before a header.
	guidFraming = 8
)

// chunk is records for one partition that are sent, and acknowledged, together.
type chunk struct {
	commit  *broker.Commit
	builder batch.Builder
	request []byte // once sealed
	count   int
	cost    int
	hurried int
	sends   int

	// joined is the latest commit that was made of this chunk's and others.
	joined      *broker.Commit
	joinedParts []*broker.Commit
}

func costOf(m *broker.Message) int { return m.Record.MaxSize() + len(m.GUID) + guidFraming }

func newChunk(p *broker.Partition) *chunk {
	c := new(chunk)
	c.builder.Start(hurryRequest(p, 0), 0)
	return c
}

func hurryRequest(p *broker.Partition, messages int) []byte {
	request, id := make([]byte, headerSize), p.Topic().ID()
	copy(request, id[:])
	binary.BigEndian.PutUint32(request[atPartition:], uint32(p.Index()))
	putHurried(request, messages)
	return request
}

func putHurried(request []byte, messages int) {
	binary.BigEndian.PutUint16(request[atHurried:], uint16(min(messages, math.MaxUint16)))
}

func (c *chunk) takes(m *broker.Message) bool {
	return c.request == nil && c.cost+costOf(m) <= maxChunk
}

func (c *chunk) add(m *broker.Message) {
	r := m.Record
	r.Offset, r.Headers = int64(c.count), append(r.Headers, batch.Header{Value: m.GUID})
	c.builder.Add(&r)
	c.count, c.cost = c.count+1, c.cost+costOf(m)
}

// seal returns the request. It is never changed afterwards, as a try that was given up may still be reading it.
func (c *chunk) seal() []byte {
	if c.request == nil {
		c.request = c.builder.Finish()
		putHurried(c.request, c.hurried)
	} else if c.hurried > 0 && binary.BigEndian.Uint16(c.request[atHurried:]) == 0 {
		c.request = slices.Clone(c.request)
		putHurried(c.request, c.hurried)
	}
	return c.request
}

// finish lets go of the records, since a connection may keep the commit for long.
func (c *chunk) finish(err error) {
	c.builder, c.request, c.joined, c.joinedParts = batch.Builder{}, nil, nil, nil
	c.commit.Finish(err)
}

var errNoGUID = errors.New("a record has no GUID")

// decodeRecords returns messages that point into records.
func decodeRecords(p *broker.Partition, records batch.Batch) ([]broker.Message, error) {
	size, err := batch.Peek(records)
	if err != nil {
		return nil, err
	}
	if size != len(records) || records.Codec() != batch.None {
		return nil, fmt.Errorf("%w: not one uncompressed batch", batch.ErrInvalidRecord)
	}
	if err := records.Verify(); err != nil {
		return nil, err
	}
	msgs := make([]broker.Message, 0, min(max(int(records.Count()), 0), len(records)/64))
	var headers []batch.Header
	err = records.Each(len(records), func(r *batch.Record) error {
		last := len(r.Headers) - 1
		if last < 0 || len(r.Headers[last].Value) == 0 {
			return errNoGUID
		}
		start := len(headers)
		headers = append(headers, r.Headers...)
		m := broker.Message{Partition: p, Record: *r, GUID: r.Headers[last].Value}
		m.Record.Headers = headers[start : start+last : len(headers)] // with the spare slot that Append wants
		msgs = append(msgs, m)
		return nil
	})
	return msgs, err
}
