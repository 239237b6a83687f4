package configs

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
)

// maxFileSize bounds the configuration file and each file that it names.
const maxFileSize = 1 * MiB

// ClientTLS says how Ferry encrypts a connection that it makes. `tls: true` in a file is the zero value.
type ClientTLS struct {
	CAFile     string `mapstructure:"ca_file" ferry:"path"` // empty: the system's authorities
	CertFile   string `mapstructure:"cert_file" ferry:"path"`
	KeyFile    string `mapstructure:"key_file" ferry:"path"`
	ServerName string `mapstructure:"server_name"` // empty: the host that is dialled
}

// Config reads the files and builds a client's TLS configuration. A nil ClientTLS gives nil.
func (t *ClientTLS) Config() (*tls.Config, error) {
	if t == nil {
		return nil, nil
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12, ServerName: t.ServerName}
	if t.CAFile != "" {
		var err error
		if config.RootCAs, err = readAuthorities("ca_file", t.CAFile); err != nil {
			return nil, err
		}
	}
	if t.CertFile != "" || t.KeyFile != "" {
		pair, err := readKeyPair(t.CertFile, t.KeyFile)
		if err != nil {
			return nil, err
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return config, nil
}

func readAuthorities(key, file string) (*x509.CertPool, error) {
	pem, err := readFile(file)
	if err != nil {
		return nil, fmt.Errorf("%s %q %w", key, file, err)
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(pem) {
		return nil, fmt.Errorf("%s %q holds no certificate; give a PEM file", key, file)
	}
	return pool, nil
}

func readKeyPair(certFile, keyFile string) (tls.Certificate, error) {
	if certFile == "" || keyFile == "" {
		return tls.Certificate{}, errors.New("cert_file and key_file go together; give both or neither")
	}
	cert, err := readFile(certFile)
	if err != nil {
		return tls.Certificate{}, fmt.Errorf("cert_file %q %w", certFile, err)
	}
	key, err := readFile(keyFile)
	if err != nil {
		return tls.Certificate{}, fmt.Errorf("key_file %q %w", keyFile, err)
	}
	pair, err := tls.X509KeyPair(cert, key)
	if err != nil {
		return pair, fmt.Errorf("cert_file and key_file must be a PEM certificate and its unencrypted key: %w", err)
	}
	return pair, nil
}

func (t *ClientTLS) validate(r report) {
	if _, err := t.Config(); err != nil {
		r.add("", nil, "%v", err)
	}
}

func resolvePassword(r report, password, file *string) { resolveSecret(r, "password", password, file) }

// resolveSecret moves what the file of key_file holds, less its line ending, into the value of key.
func resolveSecret(r report, key string, secret, file *string) {
	if *file == "" {
		return
	}
	if *secret != "" {
		r.add(key+"_file", *file, "is given together with %s; keep one of them", key)
		return
	}
	data, err := readFile(*file)
	if err != nil {
		r.add(key+"_file", *file, "%v", err)
		return
	}
	text := strings.TrimRight(strings.TrimPrefix(string(data), "\ufeff"), "\r\n")
	if text == "" || strings.ContainsAny(text, "\r\n") {
		r.add(key+"_file", *file, "must hold one line: the %s", key)
		return
	}
	*secret, *file = text, ""
}

// readFile reads a small file. Its errors continue a sentence that begins with the file's name.
func readFile(name string) ([]byte, error) {
	f, err := os.Open(name)
	if err != nil {
		return nil, unreadable(err)
	}
	defer func() { _ = f.Close() }()
	data, err := io.ReadAll(io.LimitReader(f, int64(maxFileSize)+1))
	if err != nil {
		return nil, unreadable(err)
	}
	if Size(len(data)) > maxFileSize {
		return nil, fmt.Errorf("is larger than %v; check that it is the right file", maxFileSize)
	}
	return data, nil
}

func unreadable(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	return fmt.Errorf("cannot be read (%w); check the path and its permissions", err)
}
