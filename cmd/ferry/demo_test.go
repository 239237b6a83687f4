package main

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"syscall"
	"testing"

	harness "ferry/test/gateway"
	"ferry/test/peers"
)

// spawnDemo starts the demo, and checks at the end of the test that it left nothing behind.
func spawnDemo(t *testing.T, args ...string) (demo *peers.Process, output *peers.Log, children []int) {
	t.Helper()
	scratch := t.TempDir()
	cmd := harness.Command(t, append([]string{"demo"}, args...)...)
	cmd.Env = append(cmd.Env, "TMPDIR="+scratch, "FERRY_DEDUP_WINDOW=0") // the user's variables must not reach its children
	output = &peers.Log{}
	output.ShowOnFailure(t, "ferry demo")
	demo = peers.Spawn(t, cmd, output)
	demo.Await(t, "the demo to start", func() error {
		for _, match := range regexp.MustCompile(`\(pid (\d+)\)`).FindAllStringSubmatch(output.String(), -1) {
			pid, _ := strconv.Atoi(match[1])
			children = append(children, pid)
		}
		if children == nil {
			return errors.New("no process is named yet")
		}
		return nil
	})
	t.Cleanup(func() {
		if left, _ := os.ReadDir(scratch); len(left) > 0 {
			t.Errorf("the demo left %v", left)
		}
		for _, pid := range children {
			if syscall.Kill(pid, 0) == nil {
				t.Errorf("process %d is still running", pid)
			}
		}
	})
	return demo, output, children
}

func TestDemoLosesNothing(t *testing.T) {
	t.Parallel()
	demo, output, _ := spawnDemo(t, "--duration", "1s")
	if err := demo.Wait(t); err != nil {
		t.Error(err)
	}
	expectText(t, output.String(), "sent 20000, arrived 20000, lost 0, duplicated 0, out of order 0")
}

func TestDemoReplaysAFile(t *testing.T) {
	t.Parallel()
	file := filepath.Join(t.TempDir(), "readings.txt")
	if err := os.WriteFile(file, []byte("a/1 on\na/1 off\na/1 on\n温度 21.5 C\n$SYS/x 1\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	demo, output, _ := spawnDemo(t, "--duration", "500ms", file)
	if err := demo.Wait(t); err != nil {
		t.Error(err)
	}
	expectText(t, output.String(), "Left out 2 ", "sent 3, arrived 3, lost 0, duplicated 0")
}

func TestDemoCleansUpOnCtrlC(t *testing.T) {
	t.Parallel()
	demo, output, _ := spawnDemo(t, "--duration", "1h")
	demo.Signal(syscall.SIGINT)
	if demo.Wait(t) == nil {
		t.Error("an interrupted demo reported success")
	}
	expectText(t, output.String(), "interrupted")
}

func TestDemoFailsWhenTheCentralBrokerDies(t *testing.T) {
	t.Parallel()
	demo, output, children := spawnDemo(t, "--duration", "1h")
	if err := syscall.Kill(children[1], syscall.SIGKILL); err != nil {
		t.Fatal(err)
	}
	if demo.Wait(t) == nil {
		t.Error("the demo reported success")
	}
	expectText(t, output.String(), "the central ended by itself")
}
