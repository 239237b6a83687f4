package console

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/pavlo-v-chernykh/keystore-go/v4"
	"software.sslmate.com/src/go-pkcs12"

	"ferry/configs"
)

// tlsConfig takes PEM files from the flags or from librdkafka's properties, and else Java's stores.
func tlsConfig(files configs.ClientTLS, props *properties) (*tls.Config, error) {
	files.CAFile = cmp.Or(files.CAFile, props.text("ssl.ca.location"))
	files.CertFile = cmp.Or(files.CertFile, props.text("ssl.certificate.location"))
	files.KeyFile = cmp.Or(files.KeyFile, props.text("ssl.key.location"))
	config, err := files.Config()
	if err != nil {
		return nil, err
	}
	if config.RootCAs == nil {
		if config.RootCAs, err = trustStore(props); err != nil {
			return nil, fmt.Errorf("ssl.truststore: %w", err)
		}
	}
	if config.Certificates == nil {
		if config.Certificates, err = keyStore(props); err != nil {
			return nil, fmt.Errorf("ssl.keystore: %w", err)
		}
	}
	const nameCheck = "ssl.endpoint.identification.algorithm"
	if algorithm := props.text(nameCheck); props.has(nameCheck) && (algorithm == "" || strings.EqualFold(algorithm, "none")) {
		verifyAllButTheName(config)
	}
	return config, nil
}

func verifyAllButTheName(config *tls.Config) {
	config.InsecureSkipVerify = true
	config.VerifyConnection = func(state tls.ConnectionState) error {
		opts := x509.VerifyOptions{Roots: config.RootCAs, Intermediates: x509.NewCertPool()}
		for _, cert := range state.PeerCertificates[1:] {
			opts.Intermediates.AddCert(cert)
		}
		_, err := state.PeerCertificates[0].Verify(opts)
		return err
	}
}

func trustStore(props *properties) (*x509.CertPool, error) {
	data, err := readStore(props, "ssl.truststore", props.text("ssl.truststore.certificates"))
	if err != nil || data == nil {
		return nil, err
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(data) {
		return nil, errors.New("it holds no certificate")
	}
	return pool, nil
}

func keyStore(props *properties) ([]tls.Certificate, error) {
	data, err := readStore(props, "ssl.keystore", props.text("ssl.keystore.certificate.chain")+props.text("ssl.keystore.key"))
	if err != nil || data == nil {
		return nil, err
	}
	if bytes.Contains(data, []byte("ENCRYPTED")) {
		return nil, errors.New("an encrypted PEM key cannot be read; decrypt it, or use a PKCS12 or JKS store")
	}
	pair, err := tls.X509KeyPair(data, data)
	return []tls.Certificate{pair}, err
}

var pemBoundary = regexp.MustCompile(`\s*(-----(?:BEGIN|END) [A-Z0-9 ]+-----)\s*`)

// readStore returns a store as PEM, or nil if none is set. Its kind is told from its first bytes.
func readStore(props *properties, prefix, inline string) ([]byte, error) {
	props.text(prefix + ".type")
	location, password := props.text(prefix+".location"), props.text(prefix+".password")
	keyPassword := cmp.Or(props.text("ssl.key.password"), password)
	if inline != "" {
		// A value that goes on over several lines of a properties file arrives as one.
		return pemBoundary.ReplaceAll([]byte(inline), []byte("\n$1\n")), nil
	}
	if location == "" {
		return nil, nil
	}
	data, err := readFile(location)
	if err != nil || pemBoundary.Match(data) {
		return data, err
	}
	withKey := prefix == "ssl.keystore"
	if bytes.HasPrefix(data, []byte{0xfe, 0xed, 0xfe, 0xed}) {
		data, err = jksToPEM(data, password, keyPassword, withKey)
	} else {
		data, err = pkcs12ToPEM(data, password, withKey)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot read %s as a PEM, JKS or PKCS12 file with the password given: %w", location, err)
	}
	return data, nil
}

func appendPEM(dst []byte, kind string, der []byte) []byte {
	return append(dst, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})...)
}

func jksToPEM(data []byte, password, keyPassword string, withKey bool) ([]byte, error) {
	store := keystore.New(keystore.WithOrderedAliases())
	if err := store.Load(bytes.NewReader(data), []byte(password)); err != nil {
		return nil, err
	}
	out := []byte{}
	for _, alias := range store.Aliases() {
		if trusted, err := store.GetTrustedCertificateEntry(alias); err == nil && !withKey {
			out = appendPEM(out, "CERTIFICATE", trusted.Certificate.Content)
		}
		if withKey && store.IsPrivateKeyEntry(alias) {
			entry, err := store.GetPrivateKeyEntry(alias, []byte(keyPassword))
			for _, cert := range entry.CertificateChain {
				out = appendPEM(out, "CERTIFICATE", cert.Content)
			}
			return appendPEM(out, "PRIVATE KEY", entry.PrivateKey), err
		}
	}
	return out, nil
}

func pkcs12ToPEM(data []byte, password string, withKey bool) ([]byte, error) {
	out := []byte{}
	certs, err := pkcs12.DecodeTrustStore(data, password)
	if withKey || err != nil { // a key store may serve as a trust store too
		key, leaf, chain, keyErr := pkcs12.DecodeChain(data, password)
		if keyErr != nil {
			return nil, keyErr
		}
		der, keyErr := x509.MarshalPKCS8PrivateKey(key)
		if keyErr != nil {
			return nil, keyErr
		}
		out, certs = appendPEM(out, "PRIVATE KEY", der), append([]*x509.Certificate{leaf}, chain...)
	}
	for _, cert := range certs {
		out = appendPEM(out, "CERTIFICATE", cert.Raw)
	}
	return out, nil
}
