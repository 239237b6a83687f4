//go:build interop

package uplink

import (
	"crypto/tls"
	"fmt"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"ferry/bridge/mirror"
	"ferry/bridge/mqtt/mqtttest"
	"ferry/bridge/mqtt/packet"
	"ferry/internal/faultproxy"
	"ferry/test/gateway"
	"ferry/test/peers"
)

// tokenLife is short enough to see renewals, and long enough for a login on a loaded machine.
const tokenLife = 3 * time.Second

// fenced is a centre that wants a token, and that advertises a name which only a proxy can resolve.
type fenced struct {
	*centre
	tokens  *peers.TokenServer
	proxies map[string]*peers.Proxy
}

// The cases take turns, since they share one Kafka and its link.
func TestProxiesAndOAuth(t *testing.T) {
	login := peers.ProxyOptions{Username: "site", Password: "turnstile"}
	f := fenced{tokens: peers.StartTokenServer(t, tokenLife), proxies: map[string]*peers.Proxy{
		"http": peers.StartTinyproxy(t, login), "socks5": peers.StartMicrosocks(t, login),
	}}
	options := f.tokens.KafkaOptions()
	options.AdvertisedHost = peers.ProxyOnlyHost
	f.centre = startCentre(t, options)
	t.Run("delivery", f.testDelivery)
	t.Run("a command", f.testCommand)
	t.Run("refusals", f.testRefusals)
	t.Run("a token file", f.testTokenFile)
	t.Run("the budget", f.testBudget)
	t.Run("another cluster", f.testAnotherCluster)
}

func through(url, password string) string {
	return fmt.Sprintf("proxy: %q, proxy_username: site, proxy_password: %s", url, password)
}

func (f fenced) config(keys ...string) string {
	return fmt.Sprintf("topic_defaults: {partitions: 1}\nmirrors: [{name: central, brokers: [%q], max_backoff: 200ms, linger: 0s, %s}]",
		peers.ViaProxy(f.link.Addr()), strings.Join(keys, ", "))
}

// sasl names the token server, too, as only a proxy can resolve it.
func (f fenced) sasl() string {
	return strings.Replace(f.tokens.SASL("gw-7"), "127.0.0.1", peers.ProxyOnlyHost, 1)
}

func (f fenced) expectNoSecrets(t *testing.T, g *gateway.Gateway) {
	t.Helper()
	var all any
	g.Status(&all)
	shown := fmt.Sprint(all) + g.Logs()
	for _, secret := range append(f.tokens.Issued(), peers.OAuthSecret, "turnstile", "barley") {
		if strings.Contains(shown, secret) {
			t.Errorf("%.20s is in the log or the status", secret)
		}
	}
}

func awaitDown(g *gateway.Gateway, reason string) {
	awaitStatus(g, reason, func(s mirror.Status) bool { return s.Link == "down" && strings.Contains(s.Reason, reason) })
}

// A gateway behind each proxy delivers through two renewals of its token, and then the link beyond the proxies falls silent.
// One gateway's clock is ten years behind. Each has its proxy's kind as its topic and its client id.
func (f fenced) testDelivery(t *testing.T) {
	gateways, sent := map[string]*gateway.Gateway{}, 0
	for kind, proxy := range f.proxies {
		sasl, offset := f.sasl(), time.Duration(0)
		if kind == "http" {
			sasl, offset = f.saslOverTLS(t), -10*365*24*time.Hour
		}
		g := gateway.New(t, f.config(through(proxy.URL, "turnstile"), strings.Replace(sasl, "gw-7", kind, 1), "stall_timeout: 1s"))
		g.ClockOffset, gateways[kind] = offset, g
		g.Start()
	}
	peers.Eventually(t, "two renewals of each token", func() error {
		for kind, g := range gateways {
			produce(t, g, kind, sent, sent+1, time.Now())
			drain(g)
		}
		sent++
		if fewest := min(f.tokens.IssuedTo("http"), f.tokens.IssuedTo("socks5")); fewest < 3 {
			return fmt.Errorf("one gateway has had %d tokens", fewest)
		}
		return nil
	})
	f.link.SetMode(faultproxy.SwallowReplies)
	defer f.link.SetMode(faultproxy.Pass)
	for kind, g := range gateways {
		produce(t, g, kind, sent, sent+10, time.Now())
	}
	for _, g := range gateways {
		awaitDown(g, "no progress")
	}
	f.link.SetMode(faultproxy.Pass)
	for kind, g := range gateways {
		drain(g)
		expectNumbers(t, f.records(t, kind), sent+10)
		f.expectNoSecrets(t, g)
	}
}

// A downlink has connections of its own, which need the mirror's proxy and login too.
func (f fenced) testCommand(t *testing.T) {
	g := gateway.Start(t, f.config(through(f.proxies["socks5"].URL, "turnstile"), f.sasl(), `rename: "{node}.{topic}"`)+`
node: {name: fenced}
downlinks: [{name: commands, mirror: central, topic: "commands.{node}", publish: ["set/#"]}]`)
	g.AwaitFinding("downlink", "upstream has no topic commands.fenced")
	pump := mqtttest.Dial(t, g.MQTTAddr, packet.V311)
	pump.Connect(mqtttest.Hello{ID: "pump"})
	pump.Next()
	pump.Subscribe("set/#", 1)
	pump.Next()
	f.createTopic(t, "commands.fenced", 1)
	must(t, client(t, f.DirectAddr).ProduceSync(t.Context(), &kgo.Record{Topic: "commands.fenced", Key: []byte("set/a"), Value: []byte("1")}).FirstErr())
	if p := pump.Next(); p.Payload != "1" {
		t.Errorf("the pump got %v", p)
	}
}

func (f fenced) testRefusals(t *testing.T) {
	http, socks := f.proxies["http"].URL, f.proxies["socks5"].URL
	good, closed := through(http, "turnstile"), peers.FreeAddr(t)
	strict := peers.StartTinyproxy(t, peers.ProxyOptions{Ports: []int{int(netip.MustParseAddrPort(f.Addr).Port())}})
	file := filepath.Join(t.TempDir(), "token")
	must(t, os.WriteFile(file, []byte(f.tokens.Issue("gw-7", time.Hour)), 0o600))
	fromFile := fmt.Sprintf("sasl: {mechanism: oauthbearer, token_file: %q}", file)

	mirrorsTest(t, f.config(good, f.sasl()), 0, "through the proxy "+http, `signed in with a token for the client "gw-7"`)
	for _, test := range [][3]string{
		{through(http, "barley"), fromFile, "the proxy " + http + " refused the login"},
		{through(socks, "barley"), fromFile, "the proxy " + socks + " refused the login"},
		{"proxy: " + http, fromFile, "the proxy " + http + " wants a login"},
		{"proxy: " + socks, f.sasl(), "the proxy " + socks + " wants a login"},
		{"proxy: http://" + closed, fromFile, "the proxy http://" + closed + " cannot be reached: connection refused"},
		{"proxy: " + strict.URL, fromFile, "the proxy " + strict.URL + " refused to connect to"},
		{good, strings.Replace(f.sasl(), peers.OAuthSecret, "barley", 1), "refused the request (invalid_client)"},
	} {
		mirrorsTest(t, f.config(test[0], test[1]), 1, test[2])
	}
	for _, url := range []string{http, socks} {
		config := strings.Replace(f.config(through(url, "turnstile"), fromFile), peers.ViaProxy(f.link.Addr()), closed, 1)
		mirrorsTest(t, config, 1, "the proxy "+url+" could not reach "+closed)
	}

	// The proxy allows the seed, and not the address that Kafka advertises.
	config := strings.Replace(f.config("proxy: "+strict.URL, fromFile), peers.ViaProxy(f.link.Addr()), f.Addr, 1)
	refusal := "the proxy " + strict.URL + " refused to connect to " + peers.ViaProxy(f.link.Addr())
	mirrorsTest(t, config, 1, refusal)
	g := gateway.Start(t, config)
	produce(t, g, "not-allowed", 0, 1, time.Now())
	awaitStatus(g, refusal, func(s mirror.Status) bool { return strings.Contains(s.AddressProblem, refusal) })

	g = gateway.Start(t, f.config(through(http, "barley"), f.sasl()))
	awaitDown(g, "the proxy "+http+" refused the login")
	f.expectNoSecrets(t, g)
}

func (f fenced) testTokenFile(t *testing.T) {
	file := filepath.Join(t.TempDir(), "token")
	g := gateway.Start(t, f.config(through(f.proxies["socks5"].URL, "turnstile"), fmt.Sprintf("sasl: {mechanism: oauthbearer, token_file: %q}", file)))
	produce(t, g, "from-file", 0, 10, time.Now())
	awaitDown(g, "the token file")
	must(t, os.WriteFile(file, []byte(f.tokens.Issue("gw-7", -time.Hour)), 0o600))
	awaitDown(g, "check the token's issuer")
	must(t, os.WriteFile(file, []byte("\ufeff"+f.tokens.Issue("gw-7", time.Hour)+"\r\n"), 0o600))
	drain(g)
	expectNumbers(t, f.records(t, "from-file"), 10)
	f.expectNoSecrets(t, g)
}

// saslOverTLS names a second door of the token server, which has a certificate of today.
func (f fenced) saslOverTLS(t *testing.T) string {
	cert, pair := selfSigned(t, "tokens")
	identity, err := tls.LoadX509KeyPair(pair, pair)
	must(t, err)
	server := httptest.NewUnstartedServer(f.tokens)
	server.TLS = &tls.Config{Certificates: []tls.Certificate{identity}}
	server.StartTLS()
	t.Cleanup(server.Close)
	return strings.Replace(f.tokens.SASL("gw-7"), fmt.Sprintf("%q", f.tokens.URL), fmt.Sprintf("%q, token_ca_file: %q", server.URL, cert), 1)
}

// The link is counted between the gateway and the proxy, where the tunnels' own bytes and the token's TLS pass too.
func (f fenced) testBudget(t *testing.T) {
	counter, err := faultproxy.Listen(f.proxies["http"].Addr)
	must(t, err)
	defer counter.Close()

	g := gateway.Start(t, f.config(through("http://"+counter.Addr(), "turnstile"), f.saslOverTLS(t), "daily_budget: 30kB, compression: none, heartbeat: off"))
	produce(t, g, "metered", 0, 5000, time.Now())
	g.Await("the budget to be spent, and counted as on the wire", func() error {
		s, wire := status(g), counter.Stats()
		// The alert that ends a TLS connection may go unread.
		near := func(a, b int64) bool { return max(a-b, b-a) <= 24*wire.Connections }
		if s.Link != "paused" || s.Records == 0 || !near(s.BytesSent, wire.Up) || !near(s.BytesReceived, wire.Down) {
			return fmt.Errorf("the mirror has %+v, and the wire %+v", s, wire)
		}
		return nil
	})
}

// The seed is a central Ferry that advertises the address of another.
func (f fenced) testAnotherCluster(t *testing.T) {
	other := gateway.Start(t, "")
	seed := gateway.Start(t, fmt.Sprintf("kafka: {listen: [{url: %q, advertise: %q}]}", "tcp://"+peers.FreeAddr(t), peers.ViaProxy(other.KafkaAddr)))
	config := fmt.Sprintf("mirrors: [{name: central, brokers: [%q], %s}]", peers.ViaProxy(seed.KafkaAddr), through(f.proxies["socks5"].URL, "turnstile"))
	mirrorsTest(t, config, 1, "another cluster answers")
}
