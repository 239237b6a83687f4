package auth

import (
	"context"
	"crypto"
	"crypto/tls"
	"errors"
	"io"
	"time"
)

// signPatience bounds a handshake's wait for its turn. Its client has given up by then.
const signPatience = 10 * time.Second

// TLS returns the configuration for a listener. Each handshake uses the certificates
// of that moment, and takes turns with the others at the private key, its costly part.
// It gives up its turn when the context of HandshakeContext ends.
func (g *Guard) TLS() *tls.Config {
	return &tls.Config{MinVersion: tls.VersionTLS12, GetConfigForClient: g.configFor}
}

func (g *Guard) configFor(hello *tls.ClientHelloInfo) (*tls.Config, error) {
	config := g.tls.Load().Clone()
	if config == nil {
		return nil, errors.New("the gateway has no certificate")
	}
	certificate := config.Certificates[0]
	if signer, ok := certificate.PrivateKey.(crypto.Signer); ok {
		certificate.PrivateKey = pacedSigner{signer, g.work, hello.Context()}
	}
	config.Certificates = []tls.Certificate{certificate}
	return config, nil
}

type pacedSigner struct {
	crypto.Signer
	work      worker
	handshake context.Context
}

func (s pacedSigner) Sign(random io.Reader, digest []byte, opts crypto.SignerOpts) (signature []byte, err error) {
	ctx, cancel := context.WithTimeout(s.handshake, signPatience)
	defer cancel()
	if late := s.work.do(ctx, func() { signature, err = s.Signer.Sign(random, digest, opts) }); late != nil {
		return nil, late
	}
	return signature, err
}
