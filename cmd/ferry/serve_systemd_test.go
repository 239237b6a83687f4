package main

import (
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"ferry/configs"
	harness "ferry/test/gateway"
	"ferry/test/peers"
)

func TestSystemdHearsOfEachState(t *testing.T) {
	dir, err := os.MkdirTemp("", "notify") // t.TempDir can be too long for a socket
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	socket, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: filepath.Join(dir, "socket")})
	if err != nil {
		t.Fatal(err)
	}
	defer socket.Close()
	await := func(want string) {
		t.Helper()
		_ = socket.SetReadDeadline(time.Now().Add(peers.Patience))
		for buf := make([]byte, 256); ; {
			n, err := socket.Read(buf)
			if got := string(buf[:n]); strings.HasPrefix(got, want) {
				return
			} else if got != "WATCHDOG=1" && !strings.HasPrefix(got, "EXTEND_TIMEOUT_USEC=") {
				t.Fatalf("waiting for %s: got %q, %v", want, got, err)
			}
		}
	}

	g := harness.New(t, "")
	g.Env = []string{"NOTIFY_SOCKET=" + socket.LocalAddr().String(), "WATCHDOG_USEC=400000"}
	g.Launch()
	await("READY=1")
	g.Status(new(any))
	for range 3 {
		await("WATCHDOG=1")
	}
	_ = syscall.Kill(g.Pid(), syscall.SIGHUP)
	await("RELOADING=1")
	await("READY=1")
	_ = syscall.Kill(g.Pid(), syscall.SIGTERM)
	await("STOPPING=1")
}

func TestTheWatchdogStarvesWhileTheAppendPathHangs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log peers.Log
		var alive atomic.Bool
		var feeds atomic.Int32
		go feedWatchdog(t.Context(), slog.New(slog.NewTextHandler(&log, nil)), time.Minute, alive.Load, func() { feeds.Add(1) })
		time.Sleep(59 * time.Second)
		if feeds.Load() != 0 || strings.Count(log.String(), "hangs") != 1 {
			t.Errorf("fed %d times, and logged %q", feeds.Load(), log.String())
		}
		alive.Store(true)
		if time.Sleep(time.Minute); feeds.Load() != feedsPerTimeout {
			t.Errorf("fed %d times once alive", feeds.Load())
		}
	})
}

func TestAStartIsExtendedOnlyWhileItUsesTheDisk(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var blocks, extensions atomic.Int64
		go whileBusy(t.Context(), blocks.Load, func() { extensions.Add(1) })
		time.Sleep(time.Second)
		for range 100 {
			blocks.Add(1)
			time.Sleep(startCheck)
		}
		if time.Sleep(time.Hour); extensions.Load() != 100 {
			t.Errorf("%d extensions for 100 busy spells and an hour's hang", extensions.Load())
		}
	})
}

func TestTheJournalGetsPrioritiesAndNoSecondTime(t *testing.T) {
	for format, line := range map[string]string{"text": `<%d>level=%s msg=Wide`, "json": `<%d>{"level":"%s","msg":"Wide"}`} {
		for level, priority := range map[slog.Level]int{slog.LevelError: 3, slog.LevelWarn: 4, slog.LevelInfo: 6, slog.LevelDebug: 7} {
			var out strings.Builder
			newLogsTo(configs.Log{Level: "debug", Format: format}, &out, true).damped.Log(t.Context(), level, "Wide")
			if want := fmt.Sprintf(line+"\n", priority, level); out.String() != want {
				t.Errorf("got %q, want %q", out.String(), want)
			}
		}
	}
}
