package admin

import (
	"net"
	"net/http"
	"net/netip"
	"strings"
)

// guard keeps a web page, open in a browser on the gateway, from using a listener that trusts loopback.
// Such a page can send a request from its own origin, or point its own DNS name at 127.0.0.1.
func guard(next http.Handler, listening net.Addr) http.Handler {
	tcp, ok := listening.(*net.TCPAddr)
	loopback := ok && tcp.IP.IsLoopback()
	next = http.NewCrossOriginProtection().Handler(http.MaxBytesHandler(next, maxBodyBytes))
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Cache-Control", "no-store")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Content-Security-Policy", "default-src 'none'; frame-ancestors 'none'")
		if loopback && !beyondDNS(r.Host) {
			http.Error(w, "this listener is on loopback; address it as localhost or by its IP address", http.StatusForbidden)
			return
		}
		next.ServeHTTP(w, r)
	})
}

// beyondDNS reports whether a Host header is one that no outside name server can answer for.
func beyondDNS(host string) bool {
	if name, _, err := net.SplitHostPort(host); err == nil {
		host = name
	}
	_, err := netip.ParseAddr(strings.Trim(host, "[]"))
	return err == nil || host == "" || strings.EqualFold(strings.TrimSuffix(host, "."), "localhost")
}
