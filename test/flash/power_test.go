package flash

import (
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"

	"ferry/broker"
	"ferry/storage/vfs"
)

func segmentBytes(size int) func(*broker.Options) {
	return func(o *broker.Options) {
		o.Topics[0].Settings = map[string]string{"segment.bytes": fmt.Sprint(size)}
	}
}

func TestPowerCutAtEveryCallAroundANewTopicAndARoll(t *testing.T) {
	var spec broker.TopicSpec
	r := newRig(t, segmentBytes(smallSegment), func(o *broker.Options) { spec, o.Topics = o.Topics[0], nil })
	type cut struct {
		disk  *vfs.Mem
		acked int64
	}
	var (
		mu    sync.Mutex
		cuts  []cut
		acked atomic.Int64 // -1 until the topic exists
		rng   = rand.New(rand.NewPCG(1, 1))
		disk  = r.disk()
	)
	acked.Store(-1)
	cutNow := func(op vfs.Op, _ string) error {
		mu.Lock()
		defer mu.Unlock()
		if before := acked.Load(); op.Mutates() && before >= 0 {
			cuts = append(cuts, cut{disk.Crash(nil), before}, cut{disk.Crash(rng), before})
		}
		return nil
	}
	disk.SetHook(cutNow)
	_, err := r.CreateTopic(r.ctx(), spec)
	must(t, err)
	for acked.Store(0); acked.Load() < 6; acked.Add(1) {
		must(t, cutNow(vfs.OpWrite, ""))
		r.add(1, 1, smallSegment/3)
	}
	r.checkpoint()
	disk.SetHook(nil)
	if n := len(files(t, disk, dataDir, ".log")); n < 2 {
		t.Fatalf("%d segments: nothing rolled", n)
	}
	for _, c := range cuts {
		after := r.on(t, c.disk)
		wantOffsets(t, "lost", after.missing(c.acked), nil)
		must(t, after.Close())
	}
}
