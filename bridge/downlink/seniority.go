package downlink

import (
	"context"
	"sync"
	"time"

	"ferry/internal/clock"
)

// seniority is how long a cluster has run without all its gateways being down at once. Only before then can
// its ledgers have been put back. Nodes pass it on, so that it outlasts a rolling restart.
type seniority struct {
	clock clock.Clock
	heard chan struct{} // closed once another node has told its own
	first sync.Once

	mu    sync.Mutex
	since time.Duration // monotonic, and negative if it is before this process
}

func newSeniority(c clock.Clock) *seniority {
	return &seniority{clock: c, heard: make(chan struct{}), since: c.Mono()}
}

func (s *seniority) began() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.since
}

// frame tells it to another node.
func (s *seniority) frame() frame { return frame{Seniority: new(s.clock.Mono() - s.began())} }

// inherit takes another node's, if that is longer.
func (s *seniority) inherit(length time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.since = min(s.since, s.clock.Mono()-length)
	s.first.Do(func() { close(s.heard) })
}

// await gives a node that has just started a moment to hear from another.
func (s *seniority) await(ctx context.Context) {
	select {
	case <-s.heard:
	case <-time.After(answerTime):
	case <-ctx.Done():
	}
}
