package auth

import "errors"

const (
	// ordinaryBuffers covers a handshake with a chain of client certificates, and signing in.
	ordinaryBuffers = 16 << 10
	// maxStrangerBuffers is for all strangers who take more than that.
	maxStrangerBuffers = 2 << 20
)

var errStrangerBuffers = errors.New("too many clients are sending large TLS records before signing in")

// Buffers bounds what crypto/tls holds for a client that has not signed in. It allocates the announced
// length of a record, and keeps its buffers for the life of the connection. The zero value bounds nothing.
type Buffers struct {
	guard                    *Guard
	room, handshake, charged int
}

// Buffers starts the account of one connection, which its reader must Release.
func (g *Guard) Buffers() Buffers { return Buffers{guard: g} }

// Note takes the size of the buffer that TLS is about to read into, and the length of the handshake so far.
func (b *Buffers) Note(room, handshake int) error {
	b.room, b.handshake = max(b.room, room), max(b.handshake, handshake)
	held := b.room + 2*b.handshake // a handshake message is copied to a buffer that grows by doubling
	if b.guard == nil || held <= max(ordinaryBuffers, b.charged) {
		return nil
	}
	total := b.guard.strangerBuffers.Add(int64(held - b.charged))
	if b.charged = held; total > maxStrangerBuffers {
		b.guard.strangerBuffers.Add(-int64(b.charged)) // its connection is about to end
		b.charged = 0
		return errStrangerBuffers
	}
	return nil
}

// Release closes the account, when the client has signed in or gone. It may be called more than once.
func (b *Buffers) Release() {
	if b.guard != nil {
		b.guard.strangerBuffers.Add(-int64(b.charged))
		b.guard = nil
	}
}
