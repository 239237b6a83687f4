package kafka_test

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"log/slog"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"

	"ferry/broker"
	"ferry/broker/auth"
	kt "ferry/broker/kafka/kafkatest"
	"ferry/configs"
)

// replay is a connection whose client sends fixed bytes and then hangs up.
type replay struct {
	net.Conn
	sent     *bytes.Reader
	received bytes.Buffer
}

func (r *replay) Read(p []byte) (int, error)     { return r.sent.Read(p) }
func (r *replay) Write(p []byte) (int, error)    { return r.received.Write(p) }
func (*replay) Close() error                     { return nil }
func (*replay) RemoteAddr() net.Addr             { return &net.TCPAddr{} }
func (*replay) SetReadDeadline(time.Time) error  { return nil }
func (*replay) SetWriteDeadline(time.Time) error { return nil }

// FuzzProduce feeds the hand-written parsers, of the header and of Produce,
// everything after the API key. kmsg is the judge of what they answer.
func FuzzProduce(f *testing.F) {
	const sizeAndKey = 6
	for v := int16(3); v <= 9; v++ {
		req := kt.At(v, kt.Produce("t", kt.Batch("a", "b"), nil, kt.Sequenced(kt.Batch("c"), 1, 0, 0)))
		req.UnknownTags.Set(7, []byte("tag"))
		req.Topics = append(req.Topics, kt.Produce("missing", kt.Batch("d")).Topics...)
		f.Add(kt.Frame(req, 1)[sizeAndKey:])
	}
	quiet := slog.New(slog.DiscardHandler)
	s := kt.Start(f, func(c *kt.Config) {
		c.Kafka.Logger = quiet
		c.Broker = func(o *broker.Options) {
			o.Logger, o.Topics = quiet, []broker.TopicSpec{{Name: "t", Partitions: 3}}
		}
	})
	f.Fuzz(func(t *testing.T, rest []byte) {
		frame := append(binary.BigEndian.AppendUint32(nil, uint32(len(rest)+2)), 0, 0)
		c := &replay{sent: bytes.NewReader(append(frame, rest...))}
		s.Kafka.ServeConn(c)
		if status := s.Kafka.Status(); status.Panics > 0 || status.QueueBytes > 0 {
			t.Fatalf("status: %+v", status)
		}
		if c.received.Len() > 0 {
			checkAnswer(t, rest, c.received.Bytes())
		}
	})
}

func checkAnswer(t *testing.T, request, response []byte) {
	in, out := kbin.Reader{Src: request}, kbin.Reader{Src: response}
	req := kmsg.ProduceRequest{Version: in.Int16()}
	same(t, "size", int(out.Int32()), len(response)-4)
	same(t, "correlation id", out.Int32(), in.Int32())
	in.NullableString()
	if req.IsFlexible() {
		kmsg.SkipTags(&in)
		kmsg.SkipTags(&out)
	}
	resp := req.ResponseKind().(*kmsg.ProduceResponse)
	if err := resp.ReadFrom(out.Src); err != nil {
		t.Fatalf("the response is malformed: %v", err)
	}
	if err := req.ReadFrom(in.Src); err != nil {
		t.Fatalf("a malformed request was answered: %v", err)
	}
	same(t, "topics", len(resp.Topics), len(req.Topics))
	for i, topic := range req.Topics {
		same(t, "topic", resp.Topics[i].Topic, topic.Topic)
		same(t, "partitions", len(resp.Topics[i].Partitions), len(topic.Partitions))
		for j, p := range topic.Partitions {
			same(t, "partition", resp.Topics[i].Partitions[j].Partition, p.Partition)
		}
	}
}

// FuzzStranger sends anything at all to a listener with users. It must change nothing and keep no memory.
func FuzzStranger(f *testing.F) {
	for version := range int16(2) {
		handshake := kt.Frame(&kmsg.SASLHandshakeRequest{Version: version, Mechanism: "SCRAM-SHA-256"}, 1)
		token := []byte("n,,n=line1,r=abc")
		f.Add(slices.Concat(handshake, kbin.AppendBytes(nil, token)))
		f.Add(slices.Concat(handshake, kt.Frame(&kmsg.SASLAuthenticateRequest{Version: 2, SASLAuthBytes: token}, 2)))
	}
	f.Add(slices.Concat(kt.Frame(&kmsg.ApiVersionsRequest{Version: 3}, 1), kt.Frame(kt.CreateTopic("t", 1), 2)))
	quiet := slog.New(slog.DiscardHandler)
	guard, err := auth.New(configs.Auth{Users: []configs.User{{Name: "line1", Password: rand.Text()}}}, configs.TLS{}, nil)
	if err != nil {
		f.Fatal(err)
	}
	s := kt.Start(f, func(c *kt.Config) {
		c.Kafka.Logger, c.Kafka.Guard = quiet, guard
		c.Broker = func(o *broker.Options) { o.Logger = quiet }
	})
	f.Fuzz(func(t *testing.T, sent []byte) {
		s.Kafka.ServeConn(&replay{sent: bytes.NewReader(sent)})
		budget := s.Broker.Budget()
		if status := s.Kafka.Status(); status.Panics > 0 || len(s.Broker.Topics()) > 0 || !budget.TryReserve(budget.Size()) {
			t.Fatalf("status: %+v", status)
		}
		budget.Release(budget.Size())
	})
}
