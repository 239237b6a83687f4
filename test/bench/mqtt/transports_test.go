//go:build bench

package mqtt_test

import (
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"testing"

	"github.com/coder/websocket"

	"ferry/bridge/mqtt/mqtttest"
	"ferry/internal/testcerts"
	"ferry/test/gateway"
	"ferry/test/peers"
)

// BenchmarkTransports measures what a connection of each kind adds to the peak memory,
// once it has published. The listener's connection weights come from it.
func BenchmarkTransports(b *testing.B) {
	const connections = 600
	for _, scheme := range []string{"tcp", "tls", "ws", "wss"} {
		b.Run(scheme, func(b *testing.B) {
			authority, addr := testcerts.New(b), peers.FreeAddr(b)
			files, config := authority.Server(), authority.Client("")
			g := gateway.Start(b, fmt.Sprintf("{mqtt: {listen: ['%s://%s'], max_connections: 100000}, tls: {cert_file: %q, key_file: %q}}",
				scheme, addr, files.CertFile, files.KeyFile))
			dial := func() (net.Conn, error) {
				switch scheme {
				case "tcp":
					return net.Dial("tcp", addr)
				case "tls":
					return tls.Dial("tcp", addr, config)
				}
				options := &websocket.DialOptions{HTTPClient: &http.Client{Transport: &http.Transport{TLSClientConfig: config}}}
				ws, _, err := websocket.Dial(b.Context(), scheme+"://"+addr, options) //nolint:bodyclose // the library does
				if err != nil {
					return nil, err
				}
				return websocket.NetConn(b.Context(), ws, websocket.MessageBinary), nil
			}
			peakWith := func(prefix string, count int) float64 {
				publishers := connectAll(b, dial, count, 4, func(id string) mqtttest.Hello { return plain(prefix + id) })
				runAll(b, publishers, func(p *publisher) error { return p.run(1, func() bool { return p.sent < 4 }) })
				return peakMiB(b, g.Pid())
			}
			before, after := peakWith("first-", 100), peakWith("", connections)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(after, "peak-MiB")
			b.ReportMetric((after-before)*1024/connections, "KiB/connection")
		})
	}
}
