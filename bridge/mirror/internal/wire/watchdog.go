package wire

import (
	"fmt"
	"time"
)

const (
	checksPerTimeout = 4
	// maxThrottle bounds the silence that upstream's quota can excuse.
	maxThrottle = 10 * time.Minute
)

// watchdog closes a connection that is idle, or whose oldest request makes no progress.
// Conn.mu guards it.
type watchdog struct {
	timer    *time.Timer
	since    time.Time // the last progress, or when the connection fell idle
	progress int64
	excused  time.Time
}

// restartWatch is called, with mu held, whenever the oldest request changes.
func (c *Conn) restartWatch() {
	c.watch.since, c.watch.progress = time.Now(), -1
	switch {
	case c.err != nil:
	case len(c.pending) == 0:
		c.watch.timer.Reset(c.pool.options.IdleTimeout)
	default:
		c.watch.timer.Reset(c.pool.options.StallTimeout / checksPerTimeout)
	}
}

// excuse allows for the time that upstream says it will ignore the connection.
func (c *Conn) excuse(throttle time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.watch.excused = time.Now().Add(min(throttle, maxThrottle))
}

func (c *Conn) check() {
	err := c.verdict()
	if err == nil {
		return
	}
	c.close(err)
	if err != errIdle { //nolint:errorlint // never wrapped
		c.pool.stalled()
	}
}

func (c *Conn) verdict() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	w, now := &c.watch, time.Now()
	if c.err != nil {
		return nil
	}
	if len(c.pending) == 0 {
		if now.Sub(w.since) >= c.pool.options.IdleTimeout {
			return errIdle
		}
		return nil // restartWatch has just set the timer
	}
	// Bytes of later requests prove nothing: a proxy may be swallowing them.
	delivered := c.socket.delivered()
	if end := c.pending[0].end; end > 0 {
		delivered = min(delivered, end)
	}
	progress := delivered + c.socket.read.Load()
	heldByUs := c.pending[0].end == 0 && c.socket.pacing.Load() > 0
	if progress > w.progress || heldByUs || now.Before(w.excused) {
		w.since, w.progress = now, progress
	}
	if patience := c.pool.patience(); now.Sub(w.since) >= patience {
		return fmt.Errorf("%w for %v", errStalled, patience)
	}
	w.timer.Reset(c.pool.options.StallTimeout / checksPerTimeout)
	return nil
}
