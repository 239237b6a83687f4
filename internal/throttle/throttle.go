// Package throttle keeps a repeated log line from flooding the log.
package throttle

import (
	"sync/atomic"
	"time"
)

// Gate opens at most once an interval. The zero value is ready, and it is safe
// for concurrent use.
type Gate struct{ opens atomic.Int64 }

// Allow reports whether to log at now, a monotonic time that is not negative.
func (g *Gate) Allow(now, interval time.Duration) bool {
	opens := g.opens.Load()
	return int64(now) >= opens && g.opens.CompareAndSwap(opens, int64(now+interval))
}
