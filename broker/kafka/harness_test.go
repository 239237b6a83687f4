package kafka_test

import (
	"errors"
	"io"
	"os"
	"reflect"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	kt "ferry/broker/kafka/kafkatest"
	"ferry/storage/batch"
	"ferry/storage/vfs"
)

// rig is a server with the topic "t", and a connection to it.
type rig struct {
	*kt.Server
	t    *testing.T
	conn *kt.Conn
}

func newRig(t *testing.T, partitions int32, options ...func(*kt.Config)) *rig {
	t.Helper()
	r := &rig{Server: kt.Start(t, options...), t: t}
	r.conn = r.dial()
	r.expect(kt.CreateTopic("t", partitions), nil)
	return r
}

func (r *rig) dial() *kt.Conn { return kt.Dial(r.t, r.Addr) }

// expect sends a request and checks the first error anywhere in its response.
func (r *rig) expect(req kmsg.Request, want error) kmsg.Response {
	r.t.Helper()
	resp := r.conn.Do(req)
	if got := firstError(reflect.ValueOf(resp).Elem()); !errors.Is(got, want) {
		r.t.Fatalf("%s v%d: got %v, want %v\n%+v", kmsg.NameForKey(req.Key()), req.GetVersion(), got, want, resp)
	}
	return resp
}

func firstError(v reflect.Value) error {
	switch {
	case v.Kind() == reflect.Struct:
		for field, value := range v.Fields() {
			if field.Name == "ErrorCode" && value.Int() != 0 {
				return kerr.ErrorForCode(int16(value.Int()))
			}
			if err := firstError(value); err != nil {
				return err
			}
		}
	case v.Kind() == reflect.Slice && v.Type().Elem().Kind() == reflect.Struct:
		for _, item := range v.Seq2() {
			if err := firstError(item); err != nil {
				return err
			}
		}
	}
	return nil
}

// await waits until a condition holds.
func (r *rig) await(what string, holds func() bool) {
	r.t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			r.t.Fatalf("gave up waiting until %s; status: %+v", what, r.Kafka.Status())
		}
	}
}

// awaitFreeBudget waits until the listener holds none of the broker's memory.
func (r *rig) awaitFreeBudget() {
	r.t.Helper()
	budget := r.Broker.Budget()
	r.await("the whole budget is free", func() bool { return budget.TryReserve(budget.Size()) })
	budget.Release(budget.Size())
}

// awaitClosed checks that the server closes a connection without another byte.
func (r *rig) awaitClosed(c *kt.Conn) {
	r.t.Helper()
	_ = c.SetReadDeadline(time.Now().Add(30 * time.Second))
	if n, err := io.Copy(io.Discard, c); n > 0 || errors.Is(err, os.ErrDeadlineExceeded) {
		r.t.Fatalf("want the connection closed; read %d bytes and %v", n, err)
	}
}

// holdSyncs blocks every sync until the result is called.
func (r *rig) holdSyncs() (resume func()) {
	held := make(chan struct{})
	r.Broker.FS.SetHook(func(op vfs.Op, _ string) error {
		if op == vfs.OpSync {
			<-held
		}
		return nil
	})
	resume = sync.OnceFunc(func() { close(held) })
	r.t.Cleanup(resume)
	return resume
}

func producedTo(resp kmsg.Response) []kmsg.ProduceResponseTopicPartition {
	return resp.(*kmsg.ProduceResponse).Topics[0].Partitions
}

// fetchedValues returns the values in a response, for each partition of its first topic.
func fetchedValues(t *testing.T, resp kmsg.Response) (values [][]string) {
	t.Helper()
	for _, p := range resp.(*kmsg.FetchResponse).Topics[0].Partitions {
		var found []string
		for data := p.RecordBatches; len(data) > 0; {
			b, rest, err := batch.Next(data)
			if err == nil {
				err = errors.Join(b.Verify(), b.Each(len(b), func(r *batch.Record) error {
					found = append(found, string(r.Value))
					return nil
				}))
			}
			if err != nil {
				t.Fatal(err)
			}
			data = rest
		}
		values = append(values, found)
	}
	return values
}

func padded(prefix string, size int) string { return prefix + strings.Repeat(".", size-len(prefix)) }

func same[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}
