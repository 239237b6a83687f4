package link

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"sync"

	"golang.org/x/sync/semaphore"
)

const (
	// A request or reply starts with the call's number and a byte that is 1 for an error.
	callHeaderBytes = 9

	// One peer's calls to one service may hold this much at once. Each counts
	// as at least callCharge, which bounds their number too.
	maxCallBytes = 4 << 20
	callCharge   = maxCallBytes / 128
)

// RemoteError is the text of the error that a call's handler returned.
type RemoteError struct{ Text string }

func (e *RemoteError) Error() string { return e.Text }

type callFrame struct {
	number uint64
	failed bool
	body   []byte
}

func (f callFrame) send(s *Stream) error {
	var header [callHeaderBytes]byte
	binary.BigEndian.PutUint64(header[:], f.number)
	if f.failed {
		header[8] = 1
	}
	return s.Send(header[:], f.body)
}

func parseCallFrame(data []byte) (callFrame, error) {
	if len(data) < callHeaderBytes || data[8] > 1 {
		return callFrame{}, errors.New("malformed call")
	}
	return callFrame{binary.BigEndian.Uint64(data), data[8] == 1, data[callHeaderBytes:]}, nil
}

func receiveCallFrame(s *Stream) (callFrame, error) {
	data, err := s.Recv(nil)
	if err != nil {
		return callFrame{}, err
	}
	return parseCallFrame(data)
}

// HandleCalls has handler answer each call to the service, in a goroutine of
// its own. The handler owns the request, and its context ends with the connection.
func (l *Link) HandleCalls(service string, handler func(ctx context.Context, from int32, request []byte) ([]byte, error)) {
	l.Handle(service, func(ctx context.Context, s *Stream) {
		var answering sync.WaitGroup
		defer answering.Wait()
		defer s.Close()
		room := semaphore.NewWeighted(maxCallBytes)
		for {
			request, err := receiveCallFrame(s)
			charge := int64(min(max(len(request.body), callCharge), maxCallBytes))
			if err != nil || room.Acquire(ctx, charge) != nil {
				return
			}
			answering.Go(func() {
				defer room.Release(charge)
				body, err := handler(ctx, s.peer, request.body)
				if err != nil {
					body = []byte(err.Error())
				}
				if (callFrame{request.number, err != nil, body}).send(s) != nil {
					s.Close()
				}
			})
		}
	})
}

type callee struct {
	node    int32
	service string
}

// caller is the stream that the calls to one callee share.
type caller struct {
	stream *Stream
	turn   chan struct{} // holds a token while the stream is open and nobody sends
	ended  chan struct{} // closed once err is set
	err    error

	mu      sync.Mutex
	last    uint64
	waiting map[uint64]chan<- callFrame
}

// Call sends a request to a node's service and waits for the reply. Calls made
// at the same time have no order. After any error but a RemoteError, the
// handler may or may not have run.
func (l *Link) Call(ctx context.Context, node int32, service string, request []byte) ([]byte, error) {
	c, err := l.callerOf(callee{node, service})
	if err != nil {
		return nil, err
	}
	replied := make(chan callFrame, 1)
	number := c.expect(replied)
	defer c.forget(number)
	if err := c.send(ctx, callFrame{number: number, body: request}); err != nil {
		return nil, err
	}
	select {
	case reply := <-replied:
		if reply.failed {
			return nil, &RemoteError{string(reply.body)}
		}
		return reply.body, nil
	case <-c.ended:
		return nil, c.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (l *Link) callerOf(to callee) (*caller, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ctx.Err() != nil {
		return nil, net.ErrClosed
	}
	if c := l.callers[to]; c != nil {
		return c, nil
	}
	c := &caller{turn: make(chan struct{}, 1), ended: make(chan struct{}), waiting: make(map[uint64]chan<- callFrame)}
	l.callers[to] = c
	l.running.Go(func() {
		if c.stream, c.err = l.Open(l.ctx, to.node, to.service); c.err == nil {
			c.turn <- struct{}{}
			c.err = fmt.Errorf("node %d: %w", to.node, c.deliverReplies())
		}
		l.mu.Lock()
		delete(l.callers, to)
		l.mu.Unlock()
		close(c.ended)
	})
	return c, nil
}

func (c *caller) send(ctx context.Context, request callFrame) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case <-c.turn:
		defer func() { c.turn <- struct{}{} }()
	case <-c.ended:
		return c.err
	case <-ctx.Done():
		return ctx.Err()
	}
	// A write can only be interrupted by giving up the connection.
	defer context.AfterFunc(ctx, c.stream.Close)()
	return request.send(c.stream)
}

func (c *caller) expect(replied chan<- callFrame) uint64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.last++
	c.waiting[c.last] = replied
	return c.last
}

func (c *caller) forget(number uint64) chan<- callFrame {
	c.mu.Lock()
	defer c.mu.Unlock()
	replied := c.waiting[number]
	delete(c.waiting, number)
	return replied
}

func (c *caller) deliverReplies() error {
	defer c.stream.Close()
	for {
		reply, err := receiveCallFrame(c.stream)
		if err != nil {
			return err
		}
		if replied := c.forget(reply.number); replied != nil {
			replied <- reply
		}
	}
}
