package peers

import (
	"bytes"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

const (
	maxLogBytes = 4 << 20
	shownLines  = 40
)

// Log keeps the newest few MiB of what a process prints. It is safe for concurrent use.
type Log struct {
	mu   sync.Mutex
	text []byte
}

func (l *Log) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.text = append(l.text, p...)
	if len(l.text) > 2*maxLogBytes {
		l.text = bytes.Clone(l.text[len(l.text)-maxLogBytes:])
	}
	return len(p), nil
}

func (l *Log) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return string(l.text)
}

// Tail returns the last lines, as many as suit a failure message.
func (l *Log) Tail() string {
	lines := strings.SplitAfter(l.String(), "\n")
	return strings.Join(lines[max(0, len(lines)-shownLines):], "")
}

// ShowOnFailure prints the tail of the log if the test fails.
func (l *Log) ShowOnFailure(t testing.TB, name string) {
	t.Cleanup(func() {
		if tail := l.Tail(); t.Failed() && tail != "" {
			t.Logf("%s printed:\n%s", name, tail)
		}
	})
}

// Process is a running child.
type Process struct {
	cmd  *exec.Cmd
	log  *Log
	done chan struct{}
	err  error // valid once done is closed
}

// Spawn starts cmd and kills it when the test ends. Output that cmd does not redirect goes to log.
func Spawn(t testing.TB, cmd *exec.Cmd, log *Log) *Process {
	t.Helper()
	if cmd.Stdout == nil {
		cmd.Stdout = log
	}
	if cmd.Stderr == nil {
		cmd.Stderr = log
	}
	cmd.WaitDelay = 5 * time.Second
	dieWithParent(cmd)
	p := &Process{cmd: cmd, log: log, done: make(chan struct{})}
	started := make(chan error)
	go func() {
		// The kernel kills the child when the thread that started it ends, so keep that thread.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err == nil {
			p.err = cmd.Wait()
			close(p.done)
		}
	}()
	must(t, <-started)
	t.Cleanup(p.Kill)
	return p
}

// Run runs cmd to its end and returns its standard output. Any status but 0 fails the test.
func Run(t testing.TB, cmd *exec.Cmd) string {
	t.Helper()
	var stdout bytes.Buffer
	var stderr Log
	cmd.Stdout = &stdout
	if err := Spawn(t, cmd, &stderr).Wait(t); err != nil {
		t.Fatalf("%s: %v\n%s%s", describe(cmd), err, stdout.Bytes()[max(0, stdout.Len()-2000):], stderr.Tail())
	}
	return stdout.String()
}

// describe shortens a command line, since a class path runs to kilobytes.
func describe(cmd *exec.Cmd) string {
	var words []string
	for _, word := range cmd.Args {
		if len(word) < 200 && !strings.HasPrefix(word, "-X") {
			words = append(words, word)
		}
	}
	return strings.Join(words, " ")
}

// Pid returns the process id.
func (p *Process) Pid() int { return p.cmd.Process.Pid }

// Exited reports whether the process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Signal sends a signal, unless the process has ended.
func (p *Process) Signal(signal os.Signal) { _ = p.cmd.Process.Signal(signal) }

// Kill sends SIGKILL and waits for the end.
func (p *Process) Kill() {
	p.Signal(syscall.SIGKILL)
	<-p.done
}

// Stop sends SIGTERM and returns as Wait does.
func (p *Process) Stop(t testing.TB) error {
	t.Helper()
	p.Signal(syscall.SIGTERM)
	return p.Wait(t)
}

// Wait waits for the end and returns nil for status 0. A process that outlasts Patience fails the test.
func (p *Process) Wait(t testing.TB) error {
	t.Helper()
	select {
	case <-p.done:
	case <-time.After(Patience):
		p.Kill()
		t.Fatalf("%s did not end within %v\n%s", describe(p.cmd), Patience, p.log.Tail())
	}
	return p.err
}

// Await is Eventually, but fails at once if the process ends.
func (p *Process) Await(t testing.TB, what string, check func() error) {
	t.Helper()
	Eventually(t, what, func() error {
		t.Helper()
		exited := p.Exited()
		err := check()
		if err != nil && exited {
			t.Fatalf("waiting for %s: %s ended (%v)\n%s", what, describe(p.cmd), p.cmd.ProcessState, p.log.Tail())
		}
		return err
	})
}
