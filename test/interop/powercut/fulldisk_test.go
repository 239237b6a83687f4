//go:build interop

package powercut

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"ferry/storage/vfs"
	"ferry/test/device"
	"ferry/test/gateway"
	"ferry/test/loopdisk"
	"ferry/test/peers"
)

// fill takes every free block, as another program might.
func fill(t *testing.T, name string) {
	t.Helper()
	f, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	for _, size := range []int{1 << 20, 4096} {
		for err = nil; err == nil; {
			_, err = f.Write(make([]byte, size))
		}
		if !vfs.IsNoSpace(err) {
			t.Fatal(err)
		}
		_ = f.Sync() // gives back what delayed allocation held in excess
	}
}

func TestAnotherProgramFillsTheDisk(t *testing.T) {
	disk := loopdisk.New(t, 128<<20)
	g := gateway.Start(t, fmt.Sprintf(`
data_dir: %s/data
storage: {max_bytes: 64MiB, min_free: 8MiB}
mirrors: [{name: central, brokers: ["%s"]}]`, disk.Dir, peers.FreeAddr(t)))
	want, hog := map[string]int{}, filepath.Join(disk.Dir, "hog")
	want["before"], _ = publishUntilRefused(t, g, "before", 2000)

	fill(t, hog)
	acked, waiting := publishUntilRefused(t, g, "full", 50_000)
	if want["full"] = acked; waiting == nil {
		t.Fatalf("a full disk took %d messages", acked)
	}
	g.Status(new(map[string]any))
	verify(t, g, want)

	loseBallast := func() {
		g.Kill()
		if err := os.RemoveAll(filepath.Join(g.DataDir, "ballast")); err != nil {
			t.Fatal(err)
		}
	}
	cutPower := func() {
		_ = syscall.Kill(g.Pid(), syscall.SIGSTOP) // if it is gone, Kill says so
		disk.CutPower()
		g.Kill()
		disk.Remount()
	}
	for _, end := range []func(){cutPower, g.Kill, g.Stop, loseBallast, g.Stop} {
		end()
		fill(t, hog)
		g.Start()
		verify(t, g, want)
	}

	var l ledger
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	go l.publish(ctx, g.MQTTAddr, "after", 1)
	if err := os.Remove(hog); err != nil {
		t.Fatal(err)
	}
	g.Await("ingest to resume", func() error {
		if l.snapshot()["after"] < 100 {
			return errors.New("too few acknowledgements")
		}
		return nil
	})
	stop()
	maps.Copy(want, l.snapshot())
	g.Restart()
	verify(t, g, want)
}

// publishUntilRefused returns how many messages were acknowledged, and why no more were.
func publishUntilRefused(t *testing.T, g *gateway.Gateway, sender string, most int) (acked int, refusal error) {
	t.Helper()
	p, err := device.Connect(g.MQTTAddr, sender)
	if err != nil {
		t.Fatal(err)
	}
	defer p.Close()
	for ; acked < most; acked++ {
		if err := errors.Join(p.Send(sender, payload(acked)), p.AwaitAck(3*time.Second)); err != nil {
			return acked, err
		}
	}
	return acked, nil
}
