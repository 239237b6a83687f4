package mqtt

import (
	"sync/atomic"
	"time"
)

// What a client may ask of the server.
const (
	// packetSlack is what a topic and properties may add to the largest payload.
	packetSlack     = 64 << 10
	maxConnectSize  = readBufferSize
	maxClientID     = 256
	maxFilterSize   = 4096
	maxFilterLevels = 64
	maxTopicAliases = 64
	// receiveMaximum is the window offered to 5.0 publishers.
	receiveMaximum = 1024
	// sendWindow is how many messages a subscriber may have unacknowledged.
	sendWindow = 64
	// The memory of a connection with TLS or WebSocket, and with both, in plain connections.
	oneLayerWeight, twoLayerWeight = 6, 8
	// maxHandshakes is how many TLS and WebSocket handshakes run at once, each reading at most maxHandshakeSize.
	maxHandshakes, maxHandshakeSize = 64, 32 << 10
	// handshakePatience is how many ticks a handshake may wait for its client while others wait for a turn.
	handshakePatience = 2
)

// Buffers, and those who own them.
const (
	minWorkers, maxWorkers = 8, 32
	senders                = 2
	readBufferSize         = 32 << 10
	writeBufferSize        = 32 << 10
	// smallShare is the memory that any connection may use however short it is.
	smallShare = 1 << 10
	// tlsWriteSize is the plaintext of one TLS record, whose buffer a blocked write keeps.
	tlsWriteSize = 4 << 10
	// maxLingering is how many closing connections may wait for their clients to hang up.
	maxLingering = 256
	// maxReplyBacklog is how many bytes of replies may wait before reading stops.
	maxReplyBacklog = 4 << 10
)

const (
	connectTimeout = 10 * time.Second
	// passwordTimeout bounds the wait for a turn at checking a password.
	passwordTimeout = 30 * time.Second
	// A packet must be complete after packetTimeout, plus a second for each slowestLink bytes.
	packetTimeout = 30 * time.Second
	slowestLink   = 16 << 10
	// stallTimeout ends a client that takes no bytes, or acknowledges nothing while its queue overflows.
	stallTimeout = 60 * time.Second
	// A stopped connection is read until it is quiet for drainQuiet, or for drainLimit in all.
	drainQuiet, drainLimit = 20 * time.Millisecond, 500 * time.Millisecond
	// closeTimeout bounds the wait for a closing connection's last replies.
	closeTimeout = 5 * time.Second
	acceptPause  = 100 * time.Millisecond
	// shedAfter is how long a QoS 0 message waits for storage.
	shedAfter = 2 * time.Second
	// maxHeartbeat is the longest that a client which is not being read goes without a sign of life.
	maxHeartbeat = 5 * time.Second
	// willGrace is how long a client has to come back after a restart.
	willGrace = 60 * time.Second
)

// Tests lower these.
var (
	// tick is the precision of keep-alives, expiries and will delays.
	tick = 500 * time.Millisecond
	// lingerTime is how long a client has to hang up after the server's last packet.
	lingerTime = time.Second
	// parkAbove is how many connections may each keep a goroutine while idle.
	parkAbove int32 = 512
)

// quota counts bytes against a limit. It never makes anyone wait.
type quota struct {
	limit int64
	used  atomic.Int64
}

func (q *quota) take(n int) bool {
	if q.used.Add(int64(n)) > q.limit && n > 0 {
		q.release(n)
		return false
	}
	return true
}

// force counts bytes that are in use already.
func (q *quota) force(n int) { q.used.Add(int64(n)) }

func (q *quota) release(n int) { q.used.Add(-int64(n)) }

// crowded says that what is left is for those who use little.
func (q *quota) crowded() bool { return q.used.Load() > q.limit/2 }
