//go:build interop

package source_test

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"ferry/test/peers"
)

// secured is a Mosquitto that wants a password everywhere, and a client certificate on tls.
type secured struct {
	*peers.Mosquitto
	tls, ws, wss string // addresses
	cert, key    string // files; the one certificate is its own authority and serves both ends
}

func startSecured(t *testing.T) secured {
	dir := t.TempDir()
	s := secured{cert: filepath.Join(dir, "test.crt"), key: filepath.Join(dir, "test.key")}
	writeCertificate(t, s.cert, s.key)
	passwords := filepath.Join(dir, "passwords")
	peers.Run(t, exec.Command(peers.Program(t, "mosquitto_passwd", "mosquitto"), "-c", "-b", passwords, "ferry", "secret"))
	conf := "password_file " + passwords + "\n"
	encrypted := fmt.Sprintf("cafile %s\ncertfile %[1]s\nkeyfile %s\n", s.cert, s.key)
	for address, settings := range map[*string]string{
		&s.tls: encrypted + "require_certificate true\n", &s.ws: "protocol websockets\n", &s.wss: "protocol websockets\n" + encrypted,
	} {
		port := peers.FreePort(t)
		*address = fmt.Sprint("127.0.0.1:", port)
		conf += fmt.Sprintf("listener %d 127.0.0.1\nsocket_domain ipv4\n%s", port, settings)
	}
	s.Mosquitto = peers.StartMosquitto(t, conf)
	return s
}

func writeCertificate(t *testing.T, certFile, keyFile string) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "test"}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour), IsCA: true, BasicConstraintsValid: true,
	}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, &key.PublicKey, key)
	must(t, err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	must(t, err)
	must(t, os.WriteFile(certFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), 0o600))
	must(t, os.WriteFile(keyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private}), 0o600))
}
