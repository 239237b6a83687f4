package configs

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"testing"
)

// writeKeyPair saves the certificate and key of a test server.
func writeKeyPair(t *testing.T, server *httptest.Server, certFile, keyFile string) {
	t.Helper()
	key, err := x509.MarshalPKCS8PrivateKey(server.TLS.Certificates[0].PrivateKey)
	if err != nil {
		t.Fatal(err)
	}
	writeFile(t, certFile, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))
	writeFile(t, keyFile, string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})))
}

func TestClientTLSTrustsItsAuthorityAndPresentsItsCertificate(t *testing.T) {
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	server.TLS = &tls.Config{ClientAuth: tls.RequireAnyClientCert}
	server.StartTLS()
	defer server.Close()
	t.Chdir(t.TempDir())
	writeKeyPair(t, server, "cert", "key")

	for settings, connects := range map[ClientTLS]bool{
		{CAFile: "cert", CertFile: "cert", KeyFile: "key"}:                           true,
		{CAFile: "cert", CertFile: "cert", KeyFile: "key", ServerName: "other.test"}: false,
		{CertFile: "cert", KeyFile: "key"}:                                           false,
		{CAFile: "cert"}:                                                             false,
	} {
		config, err := settings.Config()
		if err != nil {
			t.Fatal(err)
		}
		client := http.Client{Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}}
		response, err := client.Get(server.URL)
		if err == nil {
			_ = response.Body.Close()
		}
		if (err == nil) != connects {
			t.Errorf("%+v: %v", settings, err)
		}
	}
}
