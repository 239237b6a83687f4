package peers

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"testing"
)

// Mosquitto is a real MQTT broker. It keeps its folder and its port from one Start to the next.
type Mosquitto struct {
	// Addr is host:port.
	Addr string
	Port int
	// Dir is the persistence_location, used when the configuration says "persistence true".
	Dir string

	t       testing.TB
	config  string
	log     Log
	process *Process
}

// StartMosquitto runs Mosquitto with one anonymous listener and its defaults, followed by extraConf.
// By default it drops what exceeds 1000 queued messages a client; "max_queued_messages 0" lifts that.
func StartMosquitto(t testing.TB, extraConf string) *Mosquitto {
	t.Helper()
	port, dir := FreePort(t), t.TempDir()
	m := &Mosquitto{Addr: loopback(port), Port: port, Dir: dir, t: t, config: filepath.Join(dir, "mosquitto.conf")}
	m.log.ShowOnFailure(t, "Mosquitto")
	// Started by root, it would otherwise change user, lose its folder and outlive the test.
	self, err := user.Current()
	must(t, err)
	conf := fmt.Sprintf("user %s\npersistence_location %s/\nlistener %d 127.0.0.1\nallow_anonymous true\n%s\n",
		self.Username, dir, port, extraConf)
	must(t, os.WriteFile(m.config, []byte(conf), 0o600))
	m.Start()
	return m
}

// Start runs the broker and waits until it accepts connections.
func (m *Mosquitto) Start() {
	m.t.Helper()
	m.process = Spawn(m.t, exec.Command(Program(m.t, "mosquitto", "mosquitto"), "-c", m.config), &m.log)
	m.process.Await(m.t, "Mosquitto to start", func() error {
		conn, err := net.Dial("tcp", m.Addr)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

// Stop shuts the broker down cleanly, which saves its sessions if persistence is on.
func (m *Mosquitto) Stop() {
	m.t.Helper()
	must(m.t, m.process.Stop(m.t))
}

// Kill ends the broker with SIGKILL.
func (m *Mosquitto) Kill() { m.process.Kill() }

// Pid returns the id of the current process.
func (m *Mosquitto) Pid() int { return m.process.Pid() }

// Logs returns the output of all runs.
func (m *Mosquitto) Logs() string { return m.log.String() }
