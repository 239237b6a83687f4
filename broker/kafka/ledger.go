package kafka

import (
	"errors"
	"sync"
)

var errUnread = errors.New("the client left its responses unread while memory was short")

// ledger bounds the memory of responses that are built but not yet written.
// Waiting for room could deadlock, as a response cannot be put off. So when the
// total is over the limit, the connection that has gone longest without taking
// a response is closed.
type ledger struct {
	limit int

	mu       sync.Mutex
	total    int
	turn     uint64
	accounts map[*socket]account
}

type account struct {
	bytes int
	// active is the ledger's turn when the account was opened or last settled.
	active uint64
}

func newLedger(limit int) *ledger {
	return &ledger{limit: limit, accounts: make(map[*socket]account)}
}

func (l *ledger) add(s *socket, bytes int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a, open := l.accounts[s]
	if !open {
		l.turn++
		a.active = l.turn
	}
	a.bytes += bytes
	l.accounts[s] = a
	l.total += bytes
	for l.total > l.limit && len(l.accounts) > 1 {
		stalest := l.stalest()
		l.close(stalest)
		_ = stalest.cut(errUnread)
	}
}

func (l *ledger) settle(s *socket, bytes int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := l.accounts[s]
	if a.bytes <= bytes {
		l.close(s)
		return
	}
	l.turn++
	l.accounts[s] = account{a.bytes - bytes, l.turn}
	l.total -= bytes
}

// forget writes off whatever a closed connection still had.
func (l *ledger) forget(s *socket) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.close(s)
}

func (l *ledger) close(s *socket) {
	l.total -= l.accounts[s].bytes
	delete(l.accounts, s)
}

func (l *ledger) stalest() (stalest *socket) {
	for s, a := range l.accounts {
		if stalest == nil || a.active < l.accounts[stalest].active {
			stalest = s
		}
	}
	return stalest
}
