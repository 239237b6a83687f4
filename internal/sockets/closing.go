package sockets

import (
	"slices"
	"time"
)

const (
	// closingTime is how long a client has to take the last bytes of a closed connection.
	closingTime = 30 * time.Second
	maxClosing  = 256
)

// adoptUnsent lists a stand-in for a connection that is about to be closed with much left to send.
// It and the methods below it need p.mu.
func (p *Pool) adoptUnsent(c *Conn) {
	// With input unread, a close resets the connection and so frees it all.
	if h := measure(int(c.fd)); h.unsent <= pageSize || h.received > 0 {
		return
	}
	if p.closing < maxClosing {
		if fd, ok := outlive(int(c.fd)); ok {
			p.add(&Conn{pool: p, fd: int32(fd)})
			return
		}
	}
	disconnect(int(c.fd))
}

// finishClosing lets go of the stand-ins whose bytes have been taken, or whose time is up.
func (p *Pool) finishClosing() {
	for _, c := range slices.Backward(p.conns) { // a removal moves only those that have been seen
		if c.TCPConn != nil {
			continue
		}
		if measure(int(c.fd)).unsent == 0 {
			p.remove(c)
		} else if p.now()-c.out.at >= closingTime {
			p.reset(c, errStuck)
		}
	}
}
