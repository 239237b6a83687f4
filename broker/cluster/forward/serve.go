package forward

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"

	"ferry/broker"
)

// A reply is one of these, and after a failure its cause as text.
const (
	replyStored byte = iota
	replyRetry
	replyRefused
)

// finalError is a refusal that sending again cannot cure.
type finalError struct{ error }

// maxEarly bounds the hurries that came when no request was there.
const maxEarly = 1024

// partitionKey is how a request names its partition.
type partitionKey [atHurried]byte

// serving is the commit that each partition's latest request waits for.
type serving struct {
	mu      sync.Mutex
	commits map[partitionKey]*broker.Commit
	// early is for the next request: calls keep no order, so a hurry can overtake its own.
	early map[partitionKey]int
}

// send returns nil once the in-sync replicas have the request's records.
func (f *Forwarder) send(ctx context.Context, leader int32, request []byte) error {
	if leader == f.broker.NodeID() {
		return f.store(ctx, request)
	}
	reply, err := f.call(ctx, leader, request)
	switch {
	case err != nil:
		return err // the link names the node
	case len(reply) == 0:
		return fmt.Errorf("node %d sent an empty reply", leader)
	case reply[0] == replyStored:
		return nil
	}
	if err = fmt.Errorf("node %d: %s", leader, reply[1:]); reply[0] == replyRefused {
		return finalError{err}
	}
	return err
}

// Serve stores another node's records, and replies once the in-sync replicas have them.
func (f *Forwarder) Serve(ctx context.Context, request []byte) []byte {
	err := f.store(ctx, request)
	if err == nil {
		return []byte{replyStored}
	}
	outcome := replyRetry
	if _, final := errors.AsType[finalError](err); final {
		outcome = replyRefused
	}
	return append([]byte{outcome}, err.Error()...)
}

func (f *Forwarder) store(ctx context.Context, request []byte) error {
	if len(request) < headerSize {
		return finalError{fmt.Errorf("a request of only %d bytes", len(request))}
	}
	var p *broker.Partition
	if topic := f.broker.TopicByID([16]byte(request)); topic != nil {
		p = topic.Partition(int32(binary.BigEndian.Uint32(request[atPartition:])))
	}
	if p == nil || p.Internal() {
		return broker.ErrUnknownTopic // or not known here yet
	}
	hurried := int(binary.BigEndian.Uint16(request[atHurried:]))
	if len(request) == headerSize {
		f.serving.hurry(partitionKey(request), max(hurried, 1))
		return nil
	}
	msgs, err := decodeRecords(p, request[headerSize:])
	if err != nil {
		return finalError{err}
	}
	commit, err := f.broker.AppendLocal(ctx, msgs)
	if errors.Is(err, broker.ErrTooLarge) || errors.Is(err, broker.ErrInvalidRecord) {
		return finalError{err}
	} else if err != nil {
		return err
	}
	hurried = max(hurried, f.serving.begin(partitionKey(request), commit))
	defer f.serving.end(partitionKey(request), commit)
	if hurried > 0 {
		commit.Hurry(hurried)
	}
	return commit.Wait(ctx)
}

// begin returns the hurry that came early, if any.
func (s *serving) begin(key partitionKey, commit *broker.Commit) (hurried int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.commits[key], hurried = commit, s.early[key]
	delete(s.early, key)
	return hurried
}

func (s *serving) end(key partitionKey, commit *broker.Commit) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.commits[key] == commit {
		delete(s.commits, key)
	}
}

func (s *serving) hurry(key partitionKey, messages int) {
	s.mu.Lock()
	commit := s.commits[key]
	if commit == nil {
		if len(s.early) >= maxEarly {
			clear(s.early)
		}
		s.early[key] = messages
	}
	s.mu.Unlock()
	if commit != nil {
		commit.Hurry(messages)
	}
}
