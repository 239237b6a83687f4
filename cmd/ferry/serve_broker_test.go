package main

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"ferry/broker"
	"ferry/storage/vfs"
	"ferry/test/peers"
)

func TestAFirstStartOnAFullDiskWaitsForRoom(t *testing.T) {
	for _, capacity := range []int64{0, 16 << 10, 1 << 20, 3 << 20} {
		synctest.Test(t, func(t *testing.T) {
			var log peers.Log
			g, disk := &gateway{log: slog.New(slog.NewTextHandler(&log, nil))}, vfs.NewMem()
			options := broker.Options{DataDir: "/var/data", FS: disk, Logger: g.log, MaxBytes: 32 << 20}
			disk.SetCapacity(capacity)
			stopped, stop := context.WithTimeout(t.Context(), time.Minute)
			defer stop()
			if _, err := g.openWhenThereIsRoom(stopped, options); !errors.Is(err, context.DeadlineExceeded) {
				t.Fatalf("with %d bytes: %v", capacity, err)
			}
			expectText(t, log.String(), "too full", "--data-dir")
			if written := disk.Counters().BytesWritten; written > 2*capacity {
				t.Errorf("it wrote %d bytes while waiting", written)
			}

			began := time.Now()
			time.AfterFunc(time.Minute, func() { disk.SetCapacity(1 << 30) })
			b, err := g.openWhenThereIsRoom(t.Context(), options)
			if err != nil {
				t.Fatal(err)
			}
			if time.Since(began) > 62*time.Second || strings.Contains(log.String(), "damage") {
				t.Errorf("with %d bytes it began after %v:\n%s", capacity, time.Since(began), log.String())
			}
			_, err = b.CreateTopic(t.Context(), broker.TopicSpec{Name: "t"})
			if err := errors.Join(err, b.Close()); err != nil {
				t.Error(err)
			}
		})
	}
}
