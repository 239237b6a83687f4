package sockets

import (
	"cmp"
	"os"
	"slices"
	"time"

	"ferry/internal/headroom"
)

const (
	// mostUnsent is what a client that does not read can leave waiting: the kernel finishes
	// a packet of up to 64 KiB that it has begun, whatever the buffer's size.
	mostUnsent = smallestBuffer + 64<<10

	checkInterval = 25 * time.Millisecond
	// After a sweep, the next waits so many times as long as it took: far from the limit, and near it.
	calmPause, tensePause = 50, 3

	// headStart is how long bytes count as stuck when they are first seen.
	headStart = 10 * time.Second

	warningInterval = 10 * time.Second
)

var pageSize = os.Getpagesize()

// held is the memory of a socket's queues.
type held struct{ received, unsent int }

// charge rounds up as the kernel does, and leaves out the page that socketCost pays for.
func (h held) charge() int { return max(h.received+h.unsent-1, 0) / pageSize * pageSize }

// expect notes memory that the kernel is about to take. Writes can fill the limit between two ticks, so it may check at once.
func (p *Pool) expect(bytes int) {
	step := int64(p.limit.Load() / 8)
	if p.unmeasured.Add(int64(bytes)) < step {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.unmeasured.Load() >= step {
		p.check(machineHolds())
	}
}

// watch and the methods below it need p.mu. A gateway with few connections has no timer to wake it.
func (p *Pool) watch() {
	if p.timer == nil && p.needsWatching() {
		p.timer = time.AfterFunc(checkInterval, p.tick)
	}
}

// needsWatching leaves out what may be written, which expect sees to.
func (p *Pool) needsWatching() bool {
	return p.closing > 0 || p.held > 0 || p.couldExceed(smallestBuffer)
}

func (p *Pool) couldExceed(each int64) bool {
	return int64(len(p.conns))*each+int64(p.granted) > p.mostHeld()
}

func (p *Pool) tick() {
	p.mu.Lock()
	defer p.mu.Unlock()
	// The kernel tells cheaply what all the machine's sockets hold. While that does not rise, a sweep can wait.
	machine := machineHolds()
	if p.lowest = min(p.lowest, machine); p.now() >= p.nextSweep || machine-p.lowest > int64(p.limit.Load()/8) {
		p.check(machine)
	}
	if p.needsWatching() {
		p.timer.Reset(checkInterval)
	} else {
		p.timer = nil
	}
}

// check asks each socket only if the machine's hold enough to matter.
func (p *Pool) check(machine int64) {
	p.unmeasured.Store(0)
	p.checks.Add(1)
	if p.closing > 0 {
		p.finishClosing()
	}
	began, limit := p.now(), p.mostHeld()
	p.held, p.lowest = 0, machine
	if machine <= limit/2 || !p.couldExceed(smallestBuffer+mostUnsent) {
		return
	}
	p.sweep(began, limit)
	pause := calmPause
	if p.held > limit/2 {
		pause = tensePause
	}
	p.nextSweep = began + (p.now()-began)*time.Duration(pause)
	p.watch()
}

// holder is a connection with bytes waiting in the kernel.
type holder struct {
	conn  *Conn
	bytes int
	blame float64
}

func byBlame(a, b holder) int {
	return cmp.Or(cmp.Compare(b.blame, a.blame), cmp.Compare(b.conn.number, a.conn.number))
}

// blame multiplies bytes by how long they have been stuck. Received ones count a quarter, since they wait for the gateway.
func (c *Conn) blame(now time.Duration, h held) (blame float64) {
	in, out := now-c.in.stuckSince(now, h.received), now-c.out.stuckSince(now, h.unsent)
	// A larger buffer was granted to be filled. That is the client's fault only once it stops reading.
	if c.in.grant() == 0 {
		blame += float64(h.received) / 4 * (in + headStart).Seconds()
	}
	if c.out.grant() == 0 || out > 0 {
		blame += float64(h.unsent) * (out + headStart).Seconds()
	}
	return blame
}

// sweep measures the connections, and brings them within the limit.
func (p *Pool) sweep(now time.Duration, limit int64) {
	var holders []holder
	p.held = 0
	for _, c := range p.conns {
		h := measure(int(c.fd))
		blame := c.blame(now, h)
		if bytes := h.charge(); bytes > 0 {
			p.held += int64(bytes)
			holders = append(holders, holder{c, bytes, blame})
		}
	}
	if p.held > limit {
		slices.SortFunc(holders, byBlame)
	}
	for ; p.held > limit; holders = holders[1:] {
		p.resetStuck(holders[0].conn)
		p.held -= int64(holders[0].bytes)
	}
}

// stuckSince returns since when sweeps have found bytes waiting and none moved.
func (d *direction) stuckSince(now time.Duration, waiting int) time.Duration {
	if moved := d.moved.Load(); waiting == 0 || !d.waiting || moved != d.seen {
		d.seen, d.stuckAt = moved, now
	}
	d.waiting = waiting > 0
	return d.stuckAt
}

func (p *Pool) resetStuck(c *Conn) {
	if c.TCPConn != nil && p.resetWarning.Allow(p.now(), warningInterval) {
		p.log.Warn("reset a connection whose bytes were waiting while memory was short; raise memory_limit, and MemoryMax with it",
			"remote", c.RemoteAddr().String(), "local", c.LocalAddr().String())
	}
	p.resets++
	p.reset(c, errStuck)
	if int(p.limit.Load()) < p.largestLimit {
		headroom.Recount()
	}
}
