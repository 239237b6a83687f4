package quorum

import (
	"errors"
	"fmt"
	"slices"

	"go.etcd.io/raft/v3"
)

const (
	// MaxCommandBytes is the size of the largest command, which the smallest journal takes in one write.
	MaxCommandBytes = 256 << 10
	maxPendingBytes = 1 << 20
	// proposalCharge bounds the number of pending proposals too.
	proposalCharge = 256
)

// Errors of a proposal, beside the refusals of package control.
var (
	// ErrBusy and ErrTooLarge mean that the command was not proposed.
	ErrBusy     = errors.New("too many changes are waiting for the cluster's quorum")
	ErrTooLarge = fmt.Errorf("a change of the cluster's state holds at most %d bytes", MaxCommandBytes)
	// ErrUnknown and ErrClosed leave open whether it took effect.
	ErrUnknown = errors.New("the node lost track of a change of the cluster's state")
	ErrClosed  = errors.New("the node is stopping")
)

// session is how far a member's proposals have been applied. Raft may lose a
// proposal, so its sender repeats it. Taking only the next serial then gives
// each member's commands effect once, and in order.
type session struct {
	Process uint64
	Serial  uint64
	Refused uint64 // the serial of the last refusal
}

// proposals are this process's commands that have not been applied yet.
type proposals struct {
	pending  []proposal
	bytes    int
	serial   uint64 // the last given out
	offered  int    // how many of pending the present leader was sent
	progress int64  // when the oldest was last sent, or became the oldest
}

type proposal struct {
	serial uint64
	entry  []byte
	done   func(error)
}

// propose queues a command. Unless it returns an error, done gets the outcome, once.
func (m *member) propose(command []byte, done func(error)) error {
	p := &m.proposals
	if len(command) > MaxCommandBytes {
		return ErrTooLarge
	}
	if p.bytes >= maxPendingBytes {
		return ErrBusy
	}
	p.serial++
	entry := stamp{m.id, m.process, p.serial}.entry(command)
	p.pending, p.bytes = append(p.pending, proposal{p.serial, entry, done}), p.bytes+len(entry)+proposalCharge
	m.advance()
	return nil
}

func (m *member) offerProposals() {
	p := &m.proposals
	if m.leader == raft.None || !m.joined() || m.silent() {
		return
	}
	if p.offered == 0 || m.now-p.progress >= electionTicks {
		p.offered, p.progress = 0, m.now
	}
	for p.offered < len(p.pending) && m.raft.Propose(p.pending[p.offered].entry) == nil {
		p.offered++
	}
}

func (m *member) applyCommand(entry []byte) {
	s, command, ok := parseEntry(entry)
	if !ok {
		return // a new leader's empty entry
	}
	if s.proposer == raft.None {
		_ = m.Machine.Apply(command) // the leader looks at the result, and decides again
		return
	}
	last := m.sessions[s.proposer]
	if s.process > last.Process {
		last = session{Process: s.process}
	}
	if s.process != last.Process || s.serial != last.Serial+1 || !slices.Contains(m.members(), s.proposer) {
		return
	}
	err := m.Machine.Apply(command)
	if last.Serial++; err != nil {
		last.Refused = last.Serial
	}
	m.sessions[s.proposer] = last
	if p := &m.proposals; s.proposer == m.id && s.process == m.process && len(p.pending) > 0 {
		p.progress = m.now
		p.finishOldest(err)
	}
}

func (p *proposals) finishOldest(err error) {
	oldest := p.pending[0]
	p.pending[0] = proposal{}
	p.pending, p.bytes, p.offered = p.pending[1:], p.bytes-len(oldest.entry)-proposalCharge, max(p.offered-1, 0)
	oldest.done(err)
}

// skipTo finishes the proposals that a snapshot has applied.
func (p *proposals) skipTo(s session, process uint64) {
	for s.Process == process && len(p.pending) > 0 && p.pending[0].serial <= s.Serial {
		if p.pending[0].serial <= s.Refused {
			p.finishOldest(ErrUnknown)
		} else {
			p.finishOldest(nil)
		}
	}
}

func (p *proposals) failAll(err error) {
	for len(p.pending) > 0 {
		p.finishOldest(err)
	}
}
