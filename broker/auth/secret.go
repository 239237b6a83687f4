package auth

import (
	"context"
	"crypto/hmac"
	"crypto/pbkdf2"
	"crypto/rand"
	"crypto/sha256"
	"crypto/sha512"
	"encoding/base64"
	"errors"
	"fmt"
	"hash"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	"ferry/configs"
)

// A password hash is "scram:ITERATIONS:SALT:KEYS", the last two in base64. The
// keys are SCRAM's stored key and server key for SHA-256, then for SHA-512, so
// that one hash serves every mechanism.
const (
	hashScheme = "scram"
	saltSize   = 16
	// iterations is the least that Kafka's clients accept. Each client pays
	// it at every connection, and many are small.
	iterations    = 4096
	maxIterations = 16384 // the most that they accept
)

// mechanism is one kind of SCRAM.
type mechanism struct {
	name string
	hash func() hash.Hash
	size int
	at   int // where its two keys lie among a hash's keys
}

var mechanisms = [...]mechanism{
	{"SCRAM-SHA-256", sha256.New, sha256.Size, 0},
	{"SCRAM-SHA-512", sha512.New, sha512.Size, 2 * sha256.Size},
}

const keysSize = 2*sha256.Size + 2*sha512.Size

func (m mechanism) mac(key []byte, text string) []byte {
	h := hmac.New(m.hash, key)
	h.Write([]byte(text))
	return h.Sum(nil)
}

func (m mechanism) digest(data []byte) []byte {
	h := m.hash()
	h.Write(data)
	return h.Sum(nil)
}

// derive returns a password's stored key followed by its server key.
func (m mechanism) derive(password string, salt []byte, rounds int) []byte {
	salted, _ := pbkdf2.Key(m.hash, password, salt, rounds, m.size) // fails only for sizes that are not used here
	return append(m.digest(m.mac(salted, "Client Key")), m.mac(salted, "Server Key")...)
}

func deriveAll(password string, salt []byte, rounds int) []byte {
	return slices.Concat(mechanisms[0].derive(password, salt, rounds), mechanisms[1].derive(password, salt, rounds))
}

// HashPassword returns a salted hash for a user's password_hash.
func HashPassword(password string) string {
	salt := make([]byte, saltSize)
	_, _ = rand.Read(salt) // never fails
	encode := base64.RawURLEncoding.EncodeToString
	return fmt.Sprintf("%s:%d:%s:%s", hashScheme, iterations, encode(salt), encode(deriveAll(password, salt, iterations)))
}

// secret is what a user's password is checked against. Each half is worked out
// when first needed, so that neither a long user list nor a storm of
// reconnecting devices costs more than one derivation a user.
type secret struct {
	salt   []byte
	rounds int
	plain  string // if the configuration has it

	keys        atomic.Pointer[[]byte]
	fingerprint atomic.Pointer[[]byte] // of the right password, under the process's key
}

var errBadHash = errors.New("is not a hash that `ferry passwd` makes; run that, and copy its whole line")

// CheckHash reports why text is not a password hash. The error does not repeat the text.
func CheckHash(text string) error {
	_, err := parseHash(text)
	return err
}

func parseHash(text string) (*secret, error) {
	parts := strings.Split(strings.TrimSpace(text), ":")
	if len(parts) != 4 || parts[0] != hashScheme {
		return nil, errBadHash
	}
	rounds, roundsErr := strconv.Atoi(parts[1])
	salt, saltErr := base64.RawURLEncoding.DecodeString(parts[2])
	keys, keysErr := base64.RawURLEncoding.DecodeString(parts[3])
	if errors.Join(roundsErr, saltErr, keysErr) != nil ||
		rounds < iterations || rounds > maxIterations || len(salt) != saltSize || len(keys) != keysSize {
		return nil, errBadHash
	}
	s := &secret{salt: salt, rounds: rounds}
	s.keys.Store(&keys)
	return s, nil
}

func (g *Guard) newSecret(entry configs.User) (*secret, error) {
	switch {
	case entry.PasswordHash != "":
		return parseHash(entry.PasswordHash)
	case entry.Password == "":
		return nil, nil
	}
	s := &secret{salt: g.standInSalt(entry.Name), rounds: iterations, plain: entry.Password}
	fingerprint := g.mac(s.salt, []byte(entry.Password))
	s.fingerprint.Store(&fingerprint)
	return s, nil
}

// standInSalt is the salt of a name without a stored one. It is steady, so that
// asking twice does not tell whether the user exists.
func (g *Guard) standInSalt(name string) []byte {
	return g.mac([]byte("salt"), []byte(name))[:saltSize]
}

// matches checks a password in constant time.
func (g *Guard) matches(ctx context.Context, s *secret, password []byte) (bool, error) {
	given := g.mac(s.salt, password)
	if s.fingerprint.Load() == nil {
		err := g.work.do(ctx, func() {
			m := mechanisms[0]
			if s.fingerprint.Load() == nil && hmac.Equal(m.derive(string(password), s.salt, s.rounds), (*s.keys.Load())[:2*m.size]) &&
				!strings.HasSuffix(string(password), "\x00") { // HMAC pads its key with zeros, so these would pass too
				s.fingerprint.Store(&given)
			}
		})
		if err != nil {
			return false, err
		}
	}
	right := s.fingerprint.Load()
	return right != nil && hmac.Equal(given, *right), nil
}

// scramKeys returns the stored key and the server key for a mechanism.
func (g *Guard) scramKeys(ctx context.Context, s *secret, m mechanism) (stored, server []byte, err error) {
	if s.keys.Load() == nil {
		err := g.work.do(ctx, func() {
			if s.keys.Load() == nil {
				keys := deriveAll(s.plain, s.salt, s.rounds)
				s.keys.Store(&keys)
			}
		})
		if err != nil {
			return nil, nil, err
		}
	}
	keys := (*s.keys.Load())[m.at:]
	return keys[:m.size], keys[m.size : 2*m.size], nil
}
