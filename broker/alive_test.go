package broker_test

import (
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"ferry/broker"
	"ferry/broker/brokertest"
	"ferry/storage/batch"
	"ferry/storage/vfs"
)

func TestOnlyAnAppendPathThatHangsIsNotAlive(t *testing.T) {
	for name, c := range map[string]struct {
		op           vfs.Op
		path         string
		err          error // nil hangs
		alive, sends bool
	}{
		"idle":                 {alive: true},
		"busy":                 {alive: true, sends: true},
		"a full disk":          {op: vfs.OpReserve, err: syscall.ENOSPC, alive: true, sends: true},
		"a failing journal":    {op: vfs.OpSync, path: "journal", err: syscall.EIO, alive: true, sends: true},
		"a failing checkpoint": {op: vfs.OpSync, path: ".index", err: syscall.EIO, alive: true, sends: true},
		"a hung journal":       {op: vfs.OpSync, path: "journal", sends: true},
		"a hung checkpoint":    {op: vfs.OpSync, path: ".index", sends: true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				b := brokertest.New(t, func(o *broker.Options) { o.Topics, o.ManualUpkeep = []broker.TopicSpec{{Name: "t"}}, true })
				var cured atomic.Bool
				b.FS.SetHook(func(op vfs.Op, path string) error {
					for op == c.op && strings.Contains(path, c.path) && !cured.Load() {
						if c.err != nil {
							return c.err
						}
						time.Sleep(time.Second)
					}
					return nil
				})
				defer cured.Store(true)
				if c.sends {
					go appendEightMiB(t, b)
				}
				alive := func() bool {
					time.Sleep(time.Minute)
					b.Alive()
					time.Sleep(15 * time.Second)
					return b.Alive()
				}
				alive()
				written := b.FS.Counters().BytesWritten
				if got := alive(); got != c.alive {
					t.Errorf("alive is %v", got)
				}
				if more := b.FS.Counters().BytesWritten - written; c.op == "" && more > 0 {
					t.Errorf("asking wrote %d bytes", more)
				}
				if cured.Store(true); !alive() {
					t.Error("it is not alive after the cure")
				}
			})
		})
	}
}

// appendEightMiB sends more than the journal holds, in commits that go through it.
func appendEightMiB(t *testing.T, b *brokertest.Broker) {
	for range 256 {
		m := broker.Message{Partition: b.Topic("t").Partition(0), Record: batch.Record{Value: make([]byte, 32<<10)}}
		if commit, err := b.Append(t.Context(), []broker.Message{m}); err != nil || commit.Wait(t.Context()) != nil {
			return
		}
	}
}
