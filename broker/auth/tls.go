package auth

import (
	"context"
	"crypto"
	"crypto/tls"
	"io"
	"time"
)

// signPatience bounds a handshake's wait for its turn. Its client has given up by then.
const signPatience = 10 * time.Second

// TLS returns the configuration for a listener. Each handshake uses the
// certificates of that moment.
func (g *Guard) TLS() *tls.Config {
	return &tls.Config{
		MinVersion:         tls.VersionTLS12,
		GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return g.tls.Load(), nil },
	}
}

// paced makes handshakes take turns at the private key, their costly part.
func (g *Guard) paced(config *tls.Config) *tls.Config {
	certificate := &config.Certificates[0]
	if signer, ok := certificate.PrivateKey.(crypto.Signer); ok {
		certificate.PrivateKey = pacedSigner{signer, g.work}
	}
	return config
}

type pacedSigner struct {
	crypto.Signer
	work worker
}

func (s pacedSigner) Sign(random io.Reader, digest []byte, opts crypto.SignerOpts) (signature []byte, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), signPatience)
	defer cancel()
	if late := s.work.do(ctx, func() { signature, err = s.Signer.Sign(random, digest, opts) }); late != nil {
		return nil, late
	}
	return signature, err
}
