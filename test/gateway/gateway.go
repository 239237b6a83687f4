// Package gateway runs the real ferry binary for tests and benchmarks.
package gateway

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"ferry/test/peers"
)

var web = http.Client{Timeout: 30 * time.Second, Transport: &http.Transport{DisableKeepAlives: true}}

// Gateway is one `ferry serve`. It keeps its data and its ports from one Start to the next, and is
// killed when the test ends. Its methods are for the test's own goroutine.
type Gateway struct {
	// The first listener of each protocol, as host:port.
	KafkaAddr, MQTTAddr, HTTPAddr string
	DataDir, ConfigFile           string

	// Env holds more variables for the next Start, as NAME=value.
	Env []string
	// Program, when set, is run in place of the built binary: an emulator and its binary, for instance.
	Program []string
	// ClockOffset, when set, is added to the wall clock from the next Start on, and the gateway finds that its
	// system is not synchronised. To the gateway, a change of it is a new boot of the machine.
	// It takes a build of its own, so it does not go with Program.
	ClockOffset time.Duration
	// BadCard, when set before Start, lets SetCard work. It too takes a build of its own.
	BadCard bool

	t       testing.TB
	log     peers.Log
	process *peers.Process
	peakRSS int64
	// runtimeDir stands for /run.
	runtimeDir string
}

// Start is New followed by Start.
func Start(t testing.TB, yaml string) *Gateway {
	t.Helper()
	g := New(t, yaml)
	g.Start()
	return g
}

// New chooses a gateway's folder and ports and calls Configure, but does not start it.
func New(t testing.TB, yaml string) *Gateway {
	t.Helper()
	dir := t.TempDir()
	g := &Gateway{t: t, DataDir: filepath.Join(dir, "data"), ConfigFile: filepath.Join(dir, "ferry.yaml"), runtimeDir: t.TempDir()}
	g.Configure(yaml)
	g.log.ShowOnFailure(t, "ferry at "+g.KafkaAddr)
	return g
}

// Start runs the gateway and waits for /healthz.
func (g *Gateway) Start() {
	g.t.Helper()
	g.Launch()
	g.Await("ferry to start", func() error {
		_, err := g.get("/healthz")
		return err
	})
}

// Launch runs the gateway and does not wait for it.
func (g *Gateway) Launch() {
	g.t.Helper()
	program, env := g.Program, g.Env
	switch {
	case g.ClockOffset != 0 && program != nil, g.BadCard && (g.ClockOffset != 0 || program != nil):
		g.t.Fatal("a gateway can have only one of ClockOffset, BadCard and Program")
	case g.BadCard:
		program = []string{buildWithBadCard(g.t)}
		env = append(slices.Clip(env), "TEST_CARD_FILE="+g.cardFile())
	case g.ClockOffset != 0:
		program = []string{buildWithWrongClock(g.t)}
		env = append(slices.Clip(env), "TEST_CLOCK_OFFSET="+g.ClockOffset.String(), "TEST_CLOCK_STEP_FILE="+g.ConfigFile+".step")
	case program == nil:
		program = []string{Build(g.t)}
	}
	cmd := command(program[0], slices.Concat(program[1:], []string{"serve", "--config", g.ConfigFile}))
	cmd.Env = append(append(cmd.Env, "RUNTIME_DIRECTORY="+g.runtimeDir), env...)
	g.process = peers.Spawn(g.t, cmd, &g.log)
}

// Await waits until check returns nil, and fails at once if the gateway ends meanwhile.
func (g *Gateway) Await(what string, check func() error) {
	g.t.Helper()
	g.process.Await(g.t, what, check)
}

// Stop sends SIGTERM. Any exit status but 0 fails the test.
func (g *Gateway) Stop() {
	g.t.Helper()
	g.notePeakRSS()
	g.process.Signal(syscall.SIGTERM)
	for deadline := time.Now().Add(peers.Patience); !g.process.Exited() && time.Now().Before(deadline); {
		g.notePeakRSS() // the last checkpoint counts too
		time.Sleep(2 * time.Millisecond)
	}
	g.process.Kill()
	if err := g.process.Wait(g.t); err != nil {
		g.t.Fatalf("ferry did not stop cleanly on SIGTERM: %v", err)
	}
}

// Kill ends the gateway with SIGKILL. It fails the test if the gateway had already ended.
func (g *Gateway) Kill() {
	g.t.Helper()
	if g.process.Exited() {
		g.t.Fatalf("ferry ended before it was killed: %v", g.process.Wait(g.t))
	}
	g.notePeakRSS()
	g.process.Kill()
}

// Freeze sends SIGSTOP.
func (g *Gateway) Freeze() { g.must(syscall.Kill(g.Pid(), syscall.SIGSTOP)) }

// Thaw sends SIGCONT.
func (g *Gateway) Thaw() { g.must(syscall.Kill(g.Pid(), syscall.SIGCONT)) }

// Reboot takes away what the gateway keeps in the machine's memory. It must not be running.
func (g *Gateway) Reboot() { g.runtimeDir = g.t.TempDir() }

// Restart is Stop followed by Start.
func (g *Gateway) Restart() {
	g.t.Helper()
	g.Stop()
	g.Start()
}

// StepClock sets the wall clock of a running gateway that far from its ClockOffset, which it must have.
func (g *Gateway) StepClock(step time.Duration) {
	g.t.Helper()
	if g.ClockOffset == 0 {
		g.t.Fatal("StepClock needs a gateway with a ClockOffset")
	}
	g.must(os.WriteFile(g.ConfigFile+".step", []byte(step.String()), 0o600))
	g.process.Signal(syscall.SIGUSR1)
}

// Pid returns the id of the current process.
func (g *Gateway) Pid() int { return g.process.Pid() }

// Logs returns the output of all runs.
func (g *Gateway) Logs() string { return g.log.String() }

// Status decodes /api/status into a struct or a map.
func (g *Gateway) Status(into any) {
	g.t.Helper()
	body, err := g.get("/api/status")
	g.must(err)
	g.must(json.Unmarshal(body, into))
}

// PeakRSS returns the most resident memory that any run has had, in bytes.
func (g *Gateway) PeakRSS() int64 {
	g.t.Helper()
	g.notePeakRSS()
	if g.peakRSS == 0 {
		g.t.Fatal("could not read VmHWM from /proc: measuring memory needs Linux")
	}
	return g.peakRSS
}

func (g *Gateway) notePeakRSS() {
	if !g.process.Exited() {
		peak, _ := peers.PeakRSS(g.Pid()) // fails while the process is ending
		g.peakRSS = max(g.peakRSS, peak)
	}
}

func (g *Gateway) get(path string) ([]byte, error) {
	response, err := web.Get("http://" + g.HTTPAddr + path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("GET %s: %s: %s", path, response.Status, body)
	}
	return body, err
}

func (g *Gateway) must(err error) {
	g.t.Helper()
	if err != nil {
		g.t.Fatal(err)
	}
}
