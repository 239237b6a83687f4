//go:build interop

package clients

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"ferry/test/gateway"
	"ferry/test/peers"
)

// The partitions of one topic, by what Ferry makes of the batches that it is sent.
const (
	compacted = iota
	compactedRepeats
	packed
	packedResumed // the group starts inside a packed batch
	repeats
	repeatsResumed // the group starts in the gap that ends a batch
	shapes
)

func TestClientsReadWhatFerryRewrote(t *testing.T) {
	t.Parallel()
	ferry := gateway.Start(t, "")
	erased := newLog(t, ferry, "erased", 1, compacting...)
	erased.add(0, "none", sent{key: "kept"}, sent{key: "first"}, sent{key: "last"})
	erased.add(0, "none", sent{key: "first", tombstone: true}, sent{key: "last", tombstone: true})
	log := rewrittenLog(t, ferry)
	erased.awaitCompaction(0)

	// Such a reader ends only when its position has reached the high watermark.
	for name, toEnd := range readersToTheEnd(t, ferry.KafkaAddr) {
		for _, l := range []*modelLog{log, erased} {
			t.Run(name+" to the end of "+l.topic, func(t *testing.T) {
				got := strings.Split(strings.TrimSpace(peers.Run(t, toEnd(l.topic))), "\n")
				var want []string
				for _, r := range l.records {
					want = append(want, fmt.Sprint(r.partition, " ", r.offset, " ", r.key))
				}
				if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
					t.Fatalf("read %d records, want %d:\n%.2000q", len(got), len(want), strings.Join(got, ","))
				}
			})
		}
	}

	if os.Getenv("FERRY_LONG") == "1" {
		readInGroups(t, ferry, log)
	}
}

// readInGroups has every client resume inside the log, and go on past the gaps at its ends.
func readInGroups(t *testing.T, ferry *gateway.Gateway, log *modelLog) {
	starts := map[int32]int64{packedResumed: log.ends[packedResumed] / 2, repeatsResumed: log.ends[repeatsResumed] - 1}
	backlog := slices.DeleteFunc(slices.Clone(log.records), func(r record) bool { return r.offset < starts[r.partition] })
	var caughtUp, running sync.WaitGroup
	var later []record
	appended := make(chan struct{})
	for name, find := range clients {
		caughtUp.Add(1)
		arrive := sync.OnceFunc(caughtUp.Done)
		running.Go(func() {
			defer arrive()
			t.Run(name, func(t *testing.T) {
				b := &broker{t: t}
				b.addr = ferry.KafkaAddr
				b.commit(name, log.topic, starts)
				m := spawnMember(t, name, memberOf(find(t), b.addr, log.topic, name))
				m.expectShapes("reading the backlog", backlog)
				arrive()
				<-appended
				m.expectShapes("going on after the gaps", later)
				m.kill()
			})
		})
	}
	defer running.Wait()
	defer close(appended)
	caughtUp.Wait()
	before := len(log.records)
	for p := range int32(shapes) {
		log.add(p, "none", sent{key: "later"})
	}
	later = log.records[before:]
}

var compacting = []string{"cleanup.policy", "compact", "segment.ms", "100", "min.cleanable.dirty.ratio", "0", "delete.retention.ms", "0"}

func rewrittenLog(t *testing.T, ferry *gateway.Gateway) *modelLog {
	l := newLog(t, ferry, "rewritten", shapes, compacting...)
	l.add(compacted, "none", sent{key: "stale"}, sent{key: "original", guid: "repeat"})
	for _, codec := range codecs {
		l.add(compacted, codec, sent{key: "stale"}, sent{key: codec}, sent{key: "deleted"}, sent{key: codec + "-2"}, sent{key: "stale"})
	}
	l.add(compacted, "none", sent{key: "deleted", tombstone: true}, sent{key: "stale"})
	withRepeats := func(partition int32) {
		repeat := sent{key: "repeat", guid: "repeat"}
		for _, codec := range codecs {
			l.add(partition, codec, repeat, repeat, sent{key: codec}, repeat, sent{key: codec + "-2"}, repeat, repeat)
		}
	}
	withRepeats(compactedRepeats)
	l.awaitCompaction(compacted)
	l.awaitCompaction(compactedRepeats)

	l.resetSettings()
	withRepeats(repeats)
	withRepeats(repeatsResumed)
	for _, partition := range []int32{packed, packedResumed} {
		for i := range 20 {
			var records []sent
			for j := range 25 {
				records = append(records, sent{key: fmt.Sprint(i, "-", j)})
			}
			l.add(partition, "none", records...)
		}
	}
	l.awaitPacking(packed)
	l.awaitPacking(packedResumed)
	return l
}

func readersToTheEnd(t *testing.T, addr string) map[string]func(topic string) *exec.Cmd {
	python := func(path string) func(string) *exec.Cmd {
		return func(topic string) *exec.Cmd { return exec.Command(path, "drivers/read_to_end.py", addr, topic) }
	}
	return map[string]func(string) *exec.Cmd{
		"kafka-python-2": python(peers.DebianPython(t)),
		"kafka-python-3": python(peers.Python(t)),
		"kcat": func(topic string) *exec.Cmd {
			return exec.Command(peers.Kcat(t), "-b", addr, "-C", "-t", topic, "-e", "-X", "check.crcs=true", "-f", `%p %o %k\n`)
		},
	}
}

func memberOf(c client, addr, topic, group string) *exec.Cmd {
	if d, ok := c.(driver); ok {
		return d("consume", addr, topic, group)
	}
	return exec.Command(string(c.(kcat)), "-b", addr, "-X", "auto.offset.reset=earliest", "-u", "-f", `%p %o %k %s\n`, "-G", group, topic)
}

func (b *broker) commit(group, topic string, at map[int32]int64) {
	var offsets kadm.Offsets
	for partition, offset := range at {
		offsets.AddOffset(topic, partition, offset, -1)
	}
	b.must(b.with(func(ctx context.Context, client *kgo.Client) error {
		return kadm.NewClient(client).CommitAllOffsets(ctx, group, offsets)
	}))
}

func spawnMember(t *testing.T, name string, cmd *exec.Cmd) *member {
	m := &member{t: t, name: name}
	var log peers.Log
	log.ShowOnFailure(t, name)
	cmd.Stdout = &m.output
	m.process = peers.Spawn(t, cmd, &log)
	return m
}

func (m *member) expectShapes(doing string, want []record) {
	m.t.Helper()
	got := m.take(doing, len(want))
	for p := range int32(shapes) {
		if got, want := only(got, p), only(want, p); !slices.Equal(got, want) {
			m.t.Fatalf("%s, %s, read from partition %d\n%.30s\nand should have read\n%.30s", m.name, doing, p, got, want)
		}
	}
}
