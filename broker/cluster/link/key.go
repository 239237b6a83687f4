package link

import (
	"crypto/ed25519"
	"crypto/pbkdf2"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"math/big"
)

// keyRounds makes each guess at the secret slow, since whoever connects sees
// the public key. A Pi Zero still derives it in a few seconds.
const keyRounds = 200_000

// errWrongSecret means that the other end could not prove the cluster's secret.
var errWrongSecret = errors.New("the other node has a different cluster.secret")

// Key is what every node of a cluster proves to the others.
type Key struct{ config *tls.Config }

// DeriveKey turns the cluster's secret into its key. It is slow on purpose.
func DeriveKey(secret string) (Key, error) {
	if secret == "" {
		return Key{}, errors.New("cluster.secret is empty")
	}
	seed, err := pbkdf2.Key(sha256.New, secret, []byte("ferry cluster link"), keyRounds, ed25519.SeedSize)
	if err != nil {
		return Key{}, err
	}
	private := ed25519.NewKeyFromSeed(seed)
	public := private.Public().(ed25519.PublicKey)
	template := &x509.Certificate{SerialNumber: big.NewInt(1)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	if err != nil {
		return Key{}, err
	}
	return Key{&tls.Config{
		MinVersion:             tls.VersionTLS13,
		Certificates:           []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: private}},
		ClientAuth:             tls.RequireAnyClientCert,
		SessionTicketsDisabled: true,
		// The handshake proves the key, and VerifyConnection says whose it is.
		// Names and dates play no part, so a wrong clock does no harm.
		InsecureSkipVerify: true,
		VerifyConnection: func(s tls.ConnectionState) error {
			if len(s.PeerCertificates) == 0 || !public.Equal(s.PeerCertificates[0].PublicKey) {
				return errWrongSecret
			}
			return nil
		},
	}}, nil
}
