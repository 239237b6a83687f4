package gateway

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"

	"ferry/test/peers"
)

var built struct {
	sync.Once
	path string
	err  error
}

// Build compiles ferry, once for each test binary, and returns its path.
func Build(t testing.TB) string {
	t.Helper()
	root := peers.Root(t)
	built.Do(func() {
		built.path = filepath.Join(root, "bin", "test", "ferry-"+runtime.GOARCH)
		built.err = build(root, built.path)
	})
	if built.err != nil {
		t.Fatal(built.err)
	}
	return built.path
}

// build holds a lock, so that of the packages tested side by side one links and the others find it done.
func build(root, path string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o750); err != nil {
		return err
	}
	lock, err := os.Create(path + ".lock")
	if err != nil {
		return err
	}
	defer func() { _ = lock.Close() }()
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX); err != nil {
		return err
	}
	cmd := exec.Command("go", "build", "-o", path, "./cmd/ferry")
	cmd.Dir = root
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("building ferry: %w\n%s", err, out)
	}
	return nil
}

// Command returns a command that runs ferry with no FERRY_* variable in its environment.
func Command(t testing.TB, args ...string) *exec.Cmd {
	t.Helper()
	return command(Build(t), args)
}

func command(program string, args []string) *exec.Cmd {
	cmd := exec.Command(program, args...)
	for _, variable := range os.Environ() {
		if !strings.HasPrefix(variable, "FERRY_") {
			cmd.Env = append(cmd.Env, variable)
		}
	}
	return cmd
}
