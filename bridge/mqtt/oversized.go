package mqtt

import (
	"hash/crc32"
	"slices"
	"sync"

	"ferry/bridge/mqtt/packet"
)

// refusals remembers the latest messages that cost a client its connection.
//
// Before 5.0 a disconnection is the only way to refuse a message, but most clients take it for
// a fault of the network and send the message again first, so that nothing behind it ever
// arrives. Such a resend is passed over, unacknowledged. Not all clients mark it with DUP.
type refusals struct {
	mu     sync.Mutex
	latest [256]refusal
	next   int
}

type refusal struct {
	client uint32
	size   int
}

// isRepeat notes a refusal, and says whether the client has had one for a message of that size.
func (r *refusals) isRepeat(clientID string, size int) bool {
	this := refusal{crc32.ChecksumIEEE([]byte(clientID)), size}
	r.mu.Lock()
	defer r.mu.Unlock()
	if slices.Contains(r.latest[:], this) {
		return true
	}
	r.latest[r.next], r.next = this, (r.next+1)%len(r.latest)
	return false
}

// passesOver says whether a message that can never be stored is a resend, which leaves the connection up.
func (c *conn) passesOver(size int) bool {
	s := c.server
	if c.version == packet.V5 || !s.refusals.isRepeat(c.client.id, size) {
		return false
	}
	s.log.warn("an MQTT client resends a message that can never be stored; it stays unacknowledged", "client", c.client.id, "bytes", size)
	return true
}
