package mqtt

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"ferry/bridge/mqtt/packet"
	"ferry/internal/headroom"
)

const (
	// maxLargeWaiting bounds the line for the memory of large packets, as each in it keeps a goroutine.
	maxLargeWaiting = 1024
	// While others wait for that memory, a client that holds some may fall this many paceSteps
	// behind slowestLink: the longer the line, the fewer.
	paceStep              = 50 * time.Millisecond
	leastSlack, mostSlack = 5, 40
)

var (
	errLongLine = packet.Errorf(packet.ServerBusy, "too many clients are waiting to send a large packet")
	errDawdled  = packet.Errorf(packet.QuotaExceeded, "the client sent a large packet too slowly while others waited for memory")
)

// readLarge reserves memory for a whole packet and reads the rest of it into the carry.
func (c *conn) readLarge(size int) error {
	if c.session == nil {
		return packet.Errorf(packet.ServerBusy, "too many large CONNECTs are under way")
	}
	weight, err := c.reserve(size)
	if err != nil {
		return err
	}
	whole := make([]byte, size)
	filled := copy(whole, c.in.carry)
	c.keep(nil)
	c.in.carry, c.in.reserved, c.in.weight = whole, size, int32(weight)
	c.deadline.Store(int64(c.server.clock.Mono() + packetTimeout + time.Duration(size/slowestLink)*time.Second))
	pace := c.watchPace()
	defer pace.stop()
	for filled < size {
		if err := c.beforeRead(); err != nil {
			return err
		}
		n, err := c.stream.Read(whole[filled:])
		pace.received.Add(int64(n))
		if filled += n; err != nil && filled < size {
			return err
		}
	}
	c.markBusy()
	return nil
}

func (c *conn) reserve(size int) (weight int, err error) {
	weight = headroom.Weigh(size, c.server.largeSize)
	large, budget := c.server.large, c.server.broker.Budget()
	ctx, cancel := c.waitContext()
	defer cancel()
	if !large.TryAcquire(int64(weight)) {
		if err := c.server.awaitLarge(ctx, weight); err != nil {
			return 0, err
		}
		weight = headroom.Reweigh(large, weight, size, c.server.largeSize)
	}
	if !budget.TryReserve(size) {
		if err := budget.Reserve(ctx, size); err != nil {
			large.Release(int64(weight))
			return 0, err
		}
	}
	return weight, nil
}

func (s *Server) awaitLarge(ctx context.Context, size int) error {
	defer s.largeWaiting.Add(-1)
	if s.largeWaiting.Add(1) > maxLargeWaiting {
		return errLongLine
	}
	return s.large.Acquire(ctx, int64(size))
}

// pace ends a connection that dawdles in a large packet while others wait. It counts
// steps instead of time, so that a pause of the gateway's own is held against nobody.
type pace struct {
	conn     *conn
	received atomic.Int64 // since the last step

	mu     sync.Mutex
	timer  *time.Timer // nil once stopped
	behind int64       // in bytes
}

func (c *conn) watchPace() *pace {
	p := &pace{conn: c}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.timer = time.AfterFunc(paceStep, p.step)
	return p
}

func (p *pace) step() {
	const due = slowestLink / int64(time.Second/paceStep)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.timer == nil {
		return
	}
	p.behind = max(0, p.behind+due-p.received.Swap(0))
	waiting := int64(p.conn.server.largeWaiting.Load())
	if waiting > 0 && p.behind >= due*max(leastSlack, mostSlack*4/(4+waiting)) {
		p.conn.stop(errDawdled)
		return
	}
	p.timer.Reset(paceStep)
}

func (p *pace) stop() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.timer.Stop()
	p.timer = nil
}
