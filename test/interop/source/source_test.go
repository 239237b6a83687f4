//go:build interop

package source_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"ferry/bridge/source"
	"ferry/internal/faultproxy"
	"ferry/internal/readings"
	"ferry/test/gateway"
	"ferry/test/peers"
)

func TestMain(m *testing.M) { peers.Main(m) }

func TestTheManualsSettingsLoseNothingWhileFerryIsDown(t *testing.T) {
	m := peers.StartMosquitto(t, example(t, "mosquitto.conf"))
	g := gateway.Start(t, "topic_defaults: {partitions: 1}\n"+strings.ReplaceAll(example(t, "beside-mosquitto.yaml"), "127.0.0.1:1883", m.Addr))
	await(g, "mosquitto", subscribed)
	g.Stop()
	all := readings.Generate(1, 10, 5000)
	publish(t, m, 1, all[:2500])
	publish(t, m, 0, all[2500:])
	m.Stop()
	m.Start()
	g.Start()
	expect(t, storedUpToMark(t, g, m), payloads(all)...)
}

func TestMosquittosDefaultsDropABacklog(t *testing.T) {
	m := peers.StartMosquitto(t, "")
	g := startGateway(t, "", plant(m.Addr))
	await(g, "plant", subscribed)
	g.Stop()
	all := readings.Generate(2, 10, 1500)
	publish(t, m, 1, all)
	g.Start()
	await(g, "plant", func(s source.Status) bool { return s.Stored >= 1000 && s.Unacknowledged == 0 })
	expect(t, storedUpToMark(t, g, m), payloads(all[:1000])...)
}

func TestKillsAndCutsLoseAndRepeatNothing(t *testing.T) {
	m := peers.StartMosquitto(t, example(t, "mosquitto.conf"))
	proxy, err := faultproxy.Listen(m.Addr)
	must(t, err)
	defer proxy.Close()
	proxy.Shape(1<<20, 0) // slow enough for each fault to land amid the backlog
	g := startGateway(t, "guid: '{json.ts}'", plant(proxy.Addr()))
	await(g, "plant", subscribed)
	g.Kill()
	all := readings.Generate(3, 20, 12_000)
	publish(t, m, 1, all)
	for range 2 {
		g.Start()
		before := await(g, "plant", func(s source.Status) bool { return s.Stored > 500 || s.Subscribed })
		proxy.Cut()
		await(g, "plant", func(s source.Status) bool { return s.Connections > before.Connections })
		g.Kill()
	}
	g.Start()
	expect(t, storedUpToMark(t, g, m), payloads(all)...)
	t.Logf("peak RSS %.1f MiB", float64(g.PeakRSS())/(1<<20))
}

func TestCleanStopsRepeatNothingWithoutAGUID(t *testing.T) {
	m := peers.StartMosquitto(t, example(t, "mosquitto.conf"))
	g := startGateway(t, "", plant(m.Addr))
	await(g, "plant", subscribed)
	g.Stop()
	all := readings.Generate(4, 20, 10_000)
	publish(t, m, 1, all)
	for range 3 {
		g.Start()
		await(g, "plant", func(s source.Status) bool { return s.Stored > 0 || s.Subscribed })
		g.Stop()
	}
	g.Start()
	expect(t, storedUpToMark(t, g, m), payloads(all)...)
}

func TestOversizedMessageInTheBacklog(t *testing.T) {
	m := peers.StartMosquitto(t, example(t, "mosquitto.conf"))
	g := startGateway(t, "", plant(m.Addr))
	await(g, "plant", subscribed)
	g.Stop()
	big := filepath.Join(t.TempDir(), "big")
	must(t, os.WriteFile(big, make([]byte, 50<<20), 0o600))
	mosquittoPub(t, m, "plant/a", "-m", "before")
	mosquittoPub(t, m, "plant/camera", "-f", big)
	mosquittoPub(t, m, "plant/a", "-m", "after")
	g.Start()
	if s := await(g, "plant", func(s source.Status) bool { return s.Stored == 2 }); s.Skipped != 1 || s.LastSkipped != "plant/camera" || s.Connections != 1 {
		t.Errorf("status %+v", s)
	}
	g.Restart()
	expect(t, storedUpToMark(t, g, m), "before", "after")
	if s, peak := await(g, "plant", subscribed), g.PeakRSS(); s.Skipped != 0 || peak > 48<<20 {
		t.Errorf("peak RSS %d; after a restart %+v", peak, s)
	}
}

func TestRetainedMessagesAcrossRestarts(t *testing.T) {
	m := peers.StartMosquitto(t, "")
	mosquittoPub(t, m, "plant/mode", "-r", "-m", "auto")
	g := startGateway(t, "", plant(m.Addr))
	await(g, "plant", func(s source.Status) bool { return s.Stored == 1 && s.Unacknowledged == 0 })
	restart := func() {
		g.Restart()
		await(g, "plant", func(s source.Status) bool { return s.RetainedRepeats >= 1 && s.Unacknowledged == 0 })
	}
	restart()
	mosquittoPub(t, m, "plant/mode", "-r", "-m", "manual")
	await(g, "plant", func(s source.Status) bool { return s.Stored == 1 })
	restart()
	g.Stop()
	mosquittoPub(t, m, "plant/mode", "-r", "-m", "off") // it is both queued and replayed
	g.Start()
	await(g, "plant", subscribed)
	restart()
	expect(t, storedUpToMark(t, g, m), "auto*", "manual", "off")
}

func TestBrokerDownAtStartAndBackWithoutTheSession(t *testing.T) {
	m := peers.StartMosquitto(t, "")
	m.Stop()
	g := startGateway(t, "", plant(m.Addr))
	await(g, "plant", func(s source.Status) bool { return strings.Contains(s.Error, "refused") })
	m.Start()
	await(g, "plant", subscribed)
	mosquittoPub(t, m, "plant/a", "-m", "first")
	await(g, "plant", func(s source.Status) bool { return s.Stored == 1 })
	m.Kill()
	m.Start()
	await(g, "plant", func(s source.Status) bool { return s.SessionsLost == 1 && s.Subscribed })
	expect(t, storedUpToMark(t, g, m), "first")
}

func TestFilterRemovedFromTheFile(t *testing.T) {
	m := peers.StartMosquitto(t, "log_type unsubscribe\nlog_dest stderr")
	g := startGateway(t, "", plant(m.Addr)+", subscribe: ['plant/#', 'office/#']")
	await(g, "plant", subscribed)
	mosquittoPub(t, m, "office/a", "-m", "wanted")
	g.Configure(configuration("", plant(m.Addr)+", subscribe: ['plant/#']"))
	g.Restart()
	await(g, "plant", func(source.Status) bool { return strings.Contains(m.Logs(), "office/#") })
	mosquittoPub(t, m, "office/a", "-m", "unwanted")
	expect(t, storedUpToMark(t, g, m), "wanted")
}

func TestSourceThatPointsAtItself(t *testing.T) {
	g := gateway.New(t, "")
	g.Configure(configuration("", plant(strings.Replace(g.MQTTAddr, "127.0.0.1", "localhost", 1))))
	g.Start()
	if s := await(g, "plant", func(s source.Status) bool { return strings.Contains(s.Error, "own MQTT listener") }); s.Connections != 0 {
		t.Errorf("status %+v", s)
	}
}

func TestTLSWebSocketsAndCredentials(t *testing.T) {
	s := startSecured(t)
	login := ", username: ferry, password: secret"
	trusting := ", tls: {ca_file: '" + s.cert + "', cert_file: '" + s.cert + "', key_file: '" + s.key + "'}"
	good := map[string]string{"tls": "tls://" + s.tls, "ws": "ws://" + s.ws, "wss": "wss://" + s.wss + "/mqtt"}
	sources := []string{
		"name: password, url: 'tls://" + s.tls + "', username: ferry, password: wrong" + trusting,
		"name: certificate, url: 'tls://" + s.tls + "'" + login,
		"name: tls-missing, url: 'tcp://" + s.tls + "'" + login,
	}
	for name, url := range good {
		entry := "name: " + name + ", url: '" + url + "', subscribe: ['plant/#']" + login
		if name != "ws" {
			entry += trusting
		}
		sources = append(sources, entry)
	}
	g := startGateway(t, "key: '{client_id}'", sources...)
	for name, want := range map[string]string{"password": "check username and password", "certificate": "unknown authority", "tls-missing": "tls://"} {
		await(g, name, func(s source.Status) bool { return strings.Contains(s.Error, want) })
	}
	for name := range good {
		await(g, name, subscribed)
	}
	mosquittoPub(t, s.Mosquitto, "plant/a", "-u", "ferry", "-P", "secret", "-m", strings.Repeat("x", 100_000))
	for name := range good {
		await(g, name, func(s source.Status) bool { return s.Stored == 1 && s.Unacknowledged == 0 && s.Connections == 1 })
	}
	g.Stop()
	if slices.ContainsFunc([]string{"secret", "wrong"}, func(password string) bool { return strings.Contains(g.Logs(), password) }) {
		t.Error("a password is in the log")
	}
}
