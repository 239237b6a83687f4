package mqtt

import (
	"sync"

	"ferry/broker"
)

// commitWaiters lists the connections that wait for each open commit. One
// goroutine serves a commit's whole list, so no connection needs a second one.
type commitWaiters struct {
	mu    sync.Mutex
	lists map[*broker.Commit][]waiter
	spare []waiter
}

type waiter struct {
	conn *conn
	// subscriber is set when the commit holds a message for conn, rather than one from it.
	subscriber bool
}

func (s *Server) afterCommit(commit *broker.Commit, w waiter) {
	cw := &s.commits
	cw.mu.Lock()
	defer cw.mu.Unlock()
	list, watched := cw.lists[commit]
	if !watched {
		if cw.lists == nil {
			cw.lists = make(map[*broker.Commit][]waiter)
		}
		list, cw.spare = cw.spare, nil
		go s.serveCommit(commit)
	}
	cw.lists[commit] = append(list, w)
}

func (s *Server) serveCommit(commit *broker.Commit) {
	select {
	case <-commit.Done():
	case <-s.ctx.Done():
	}
	cw := &s.commits
	cw.mu.Lock()
	list := cw.lists[commit]
	delete(cw.lists, commit)
	cw.mu.Unlock()
	for _, w := range list {
		if w.subscriber {
			w.conn.wake()
		} else {
			w.conn.flush()
		}
	}
	clear(list)
	cw.mu.Lock()
	cw.spare = list[:0]
	cw.mu.Unlock()
}
