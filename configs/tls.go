package configs

import (
	"crypto/tls"
	"errors"
)

// TLS is what the tls and wss listeners present, and whose client certificates they accept.
type TLS struct {
	CertFile     string `mapstructure:"cert_file" ferry:"path"`
	KeyFile      string `mapstructure:"key_file" ferry:"path"`
	ClientCAFile string `mapstructure:"client_ca_file" ferry:"path"`
}

// Config reads the files and builds a server's TLS configuration. It is nil if no file is named.
func (t TLS) Config() (*tls.Config, error) {
	if t == (TLS{}) {
		return nil, nil
	}
	if t.CertFile == "" && t.KeyFile == "" {
		return nil, errors.New("client_ca_file needs cert_file and key_file beside it")
	}
	pair, err := readKeyPair(t.CertFile, t.KeyFile)
	if err != nil {
		return nil, err
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12, Certificates: []tls.Certificate{pair}}
	if t.ClientCAFile != "" {
		config.ClientAuth = tls.VerifyClientCertIfGiven
		config.ClientCAs, err = readAuthorities("client_ca_file", t.ClientCAFile)
	}
	return config, err
}

func (t TLS) validate(r report) {
	if _, err := t.Config(); err != nil {
		r.add("", nil, "%v", err)
	}
}

func (t TLS) validateListener(r report, l Listener) {
	if l.Secure() && t == (TLS{}) {
		r.add("", l.URL, "needs a certificate; set tls.cert_file and tls.key_file")
	}
}
