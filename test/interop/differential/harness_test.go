//go:build interop

// Package differential sends the same requests to Ferry and to Apache Kafka,
// and compares every field of the responses.
package differential

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	kt "ferry/broker/kafka/kafkatest"
	"ferry/test/gateway"
	"ferry/test/peers"
)

func TestMain(m *testing.M) { peers.Main(m) }

// closed is the outcome of a request that is answered by closing the connection.
const closed = "connection closed"

// side is one broker going through a script.
type side struct {
	t        *testing.T
	addr     string
	conn     *kt.Conn
	outcomes []outcome
	// aliases replaces what a broker makes up, such as member ids, with names that the script gave.
	aliases map[string]string
}

type outcome struct {
	label, text string
	deliberate  *difference
}

// difference is one that Ferry means to have.
type difference struct {
	// ferry is part of Ferry's answer, and not of Kafka's.
	ferry string
	// documented is the phrase that explains it in docs/kafka.md.
	documented string
}

// compare runs a script against each broker and compares what they answered.
func compare(t *testing.T, script func(*side)) {
	ferry := gateway.Start(t, "topic_defaults: {partitions: 1}")
	var sides [2]*side
	for i, addr := range []string{peers.SharedKafka(t).DirectAddr, ferry.KafkaAddr} {
		sides[i] = &side{t: t, addr: addr, conn: kt.Dial(t, addr), aliases: map[string]string{}}
		script(sides[i])
	}
	want, got := sides[0].outcomes, sides[1].outcomes
	if len(want) != len(got) || len(want) == 0 {
		t.Fatalf("%d outcomes from Kafka, %d from Ferry", len(want), len(got))
	}
	deliberate := 0
	for i := range want {
		if d := got[i].deliberate; d != nil {
			deliberate++
			d.check(t, want[i], got[i])
		} else if want[i].text != got[i].text {
			t.Errorf("%s:\nKafka: %s\nFerry: %s", want[i].label, want[i].text, got[i].text)
		}
	}
	t.Logf("compared %d responses, of which %d differ on purpose", len(want), deliberate)
}

func (d *difference) check(t *testing.T, kafka, ferry outcome) {
	t.Logf("%s, on purpose:\nKafka: %s\nFerry: %s", kafka.label, kafka.text, ferry.text)
	if !strings.Contains(ferry.text, d.ferry) || strings.Contains(kafka.text, d.ferry) {
		t.Errorf("%s: only Ferry should answer %q:\nKafka: %s\nFerry: %s", kafka.label, d.ferry, kafka.text, ferry.text)
	}
	manual, err := os.ReadFile(filepath.Join(peers.Root(t), "docs", "kafka.md"))
	if err != nil || !strings.Contains(string(manual), d.documented) {
		t.Errorf("%s: docs/kafka.md does not say %q (%v)", kafka.label, d.documented, err)
	}
}

// same sends a request that both brokers must answer alike, but for the ignored fields.
func (s *side) same(label string, req kmsg.Request, ignored ...string) kmsg.Response {
	s.t.Helper()
	resp := s.exchange(req)
	s.note(fmt.Sprintf("%s (%s v%d)", label, kmsg.NameForKey(req.Key()), req.GetVersion()), resp, ignored...)
	return resp
}

// differs sends a request that Ferry answers differently on purpose.
func (s *side) differs(label string, req kmsg.Request, d difference) {
	s.t.Helper()
	s.same(label, req)
	s.outcomes[len(s.outcomes)-1].deliberate = &d
}

func (s *side) note(label string, resp kmsg.Response, ignored ...string) {
	text := closed
	if resp != nil {
		text = render(resp, s.aliases, ignored)
	}
	s.outcomes = append(s.outcomes, outcome{label: label, text: text})
}

// exchange returns nil, and reconnects, if the broker closes the connection.
func (s *side) exchange(req kmsg.Request) kmsg.Response {
	s.t.Helper()
	var resp kmsg.Response
	err := s.conn.TrySend(req)
	if err == nil {
		resp, err = s.conn.TryReceive(req)
	}
	if errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE) {
		s.conn = kt.Dial(s.t, s.addr)
		return nil
	}
	if err != nil {
		s.t.Fatalf("%s v%d to %s: %v", kmsg.NameForKey(req.Key()), req.GetVersion(), s.addr, err)
	}
	return resp
}

// await repeats a request until its answer contains want, since Kafka applies
// changes of metadata after it has acknowledged them.
func (s *side) await(req kmsg.Request, want string) {
	s.t.Helper()
	s.awaitAnswer(req, want, true)
}

// awaitClean repeats a request until its answer has no error.
func (s *side) awaitClean(req kmsg.Request) {
	s.t.Helper()
	s.awaitAnswer(req, "ErrorCode", false)
}

func (s *side) awaitAnswer(req kmsg.Request, text string, present bool) {
	s.t.Helper()
	peers.Eventually(s.t, fmt.Sprintf("%q to be present: %t", text, present), func() error {
		if answer := render(s.conn.Do(req), s.aliases, nil); strings.Contains(answer, text) != present {
			return errors.New(answer)
		}
		return nil
	})
}

// topic creates a topic and waits until all its partitions are served.
func (s *side) topic(name string, partitions int32, settings ...string) string {
	s.t.Helper()
	created := s.conn.Do(kt.CreateTopic(name, partitions, settings...)).(*kmsg.CreateTopicsResponse)
	if err := kerr.ErrorForCode(created.Topics[0].ErrorCode); err != nil {
		s.t.Fatalf("creating %s at %s: %v", name, s.addr, err)
	}
	s.awaitClean(kt.ListOffsets(name, make([]int64, partitions)...))
	s.awaitClean(kt.Metadata(name))
	return name
}

// with returns req after a change, to keep a variant of a request on one line.
func with[R any](req R, change func(R)) R {
	change(req)
	return req
}

// versions returns the numbers from first to last.
func versions(first, last int16) (all []int16) {
	for v := first; v <= last; v++ {
		all = append(all, v)
	}
	return all
}
