package quorum

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"sync"
	"time"

	"ferry/broker/cluster/link"
	"ferry/internal/wake"
)

const (
	service = "quorum"
	// A frame goes in pieces, each after a byte that is 1 if more follow.
	pieceBytes = 128 << 10
	// maxFrameBytes is well above the largest snapshot.
	maxFrameBytes = 16 << 20
	// maxQueuedBytes may wait for one node. Raft makes up for what is dropped beyond it.
	maxQueuedBytes = 2 << 20
)

// transport keeps a stream open to each other node. The receiver answers now
// and then, so that a connection which leads nowhere is given up in seconds.
type transport struct {
	link    *link.Link
	log     *slog.Logger
	tick    time.Duration
	receive func(from int32, frame []byte) error
	remotes map[int32]*remote
}

// remote is the traffic with one node.
type remote struct {
	kick chan struct{}

	mu     sync.Mutex
	queue  [][]byte
	queued int

	receiving sync.Mutex   // held while a frame is delivered
	incoming  *link.Stream // the newest: frames of an older one would be out of order
}

func newTransport(opts Options, receive func(int32, []byte) error) *transport {
	t := &transport{link: opts.Link, log: opts.Logger, tick: opts.Tick, receive: receive, remotes: make(map[int32]*remote)}
	for _, node := range opts.Nodes {
		if node.ID != opts.Self {
			t.remotes[node.ID] = &remote{kick: make(chan struct{}, 1)}
		}
	}
	t.link.Handle(service, t.serve)
	return t
}

func (t *transport) timeout() time.Duration { return adriftTicks * t.tick }

func (t *transport) send(to int32, frame []byte) {
	r := t.remotes[to]
	if r == nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.queued < maxQueuedBytes {
		r.queue, r.queued = append(r.queue, frame), r.queued+len(frame)
		wake.Signal(r.kick)
	}
}

func (r *remote) take() (frames [][]byte) {
	r.mu.Lock()
	defer r.mu.Unlock()
	frames, r.queue, r.queued = r.queue, nil, 0
	return frames
}

func (t *transport) run(ctx context.Context) {
	var running sync.WaitGroup
	for node, r := range t.remotes {
		running.Go(func() { t.keepConnected(ctx, node, r) })
	}
	running.Wait()
}

func (t *transport) keepConnected(ctx context.Context, node int32, r *remote) {
	var reported string
	for failures := 0; ; failures++ {
		s, err := t.link.Open(ctx, node, service)
		if err == nil {
			failures, reported = 0, ""
			t.pump(ctx, s, r)
		}
		r.take() // stale by now
		if !pause(ctx, time.Duration(min(failures+1, helloTicks))*t.tick) {
			return
		}
		// Each cause is logged once, and none at first, since nodes start at different times.
		if cause := causeOf(err); failures >= helloTicks && cause != reported {
			reported = cause
			t.log.Warn("cannot reach a node of the cluster; trying on", "node", node, "error", err)
		}
	}
}

// causeOf tells refusals apart, and takes all failures of the network for one.
func causeOf(err error) string {
	if _, network := errors.AsType[net.Error](err); network || err == nil || errors.Is(err, io.EOF) {
		return "network"
	}
	return err.Error()
}

// pump sends what is queued until the stream fails.
func (t *transport) pump(ctx context.Context, s *link.Stream, r *remote) {
	defer context.AfterFunc(ctx, s.Close)()
	broken := make(chan struct{})
	go func() {
		defer close(broken)
		defer s.Close()
		for err := error(nil); err == nil; _, err = s.Recv(nil) {
			s.SetDeadline(time.Now().Add(t.timeout()))
		}
	}()
	for {
		select {
		case <-broken:
			return
		case <-r.kick:
		}
		for _, frame := range r.take() {
			if sendPieces(s, frame) != nil {
				s.Close()
				break
			}
		}
	}
}

func sendPieces(s *link.Stream, frame []byte) error {
	for ; len(frame) > pieceBytes; frame = frame[pieceBytes:] {
		if err := s.Send([]byte{1}, frame[:pieceBytes]); err != nil {
			return err
		}
	}
	return s.Send([]byte{0}, frame)
}

// addPiece extends a frame, and reports whether that completes it.
func addPiece(frame, piece []byte) (extended []byte, whole bool, err error) {
	if len(piece) == 0 || piece[0] > 1 || len(frame)+len(piece) > maxFrameBytes {
		return nil, false, errMalformed
	}
	if frame == nil {
		return piece[1:], piece[0] == 0, nil
	}
	return append(frame, piece[1:]...), piece[0] == 0, nil
}

var errSuperseded = errors.New("the node has connected again")

func (t *transport) serve(_ context.Context, s *link.Stream) {
	r := t.remotes[s.Peer()]
	r.receiving.Lock()
	r.incoming = s
	r.receiving.Unlock()
	var frame []byte
	var answered time.Time
	for {
		s.SetDeadline(time.Now().Add(t.timeout()))
		piece, err := s.Recv(nil)
		if err != nil {
			return
		}
		var whole bool
		if frame, whole, err = addPiece(frame, piece); whole {
			frame, err = nil, t.deliver(s, r, frame)
		}
		if err != nil {
			t.log.Debug("closing a stream of the quorum", "node", s.Peer(), "error", err)
			return
		}
		if time.Since(answered) >= electionTicks*t.tick {
			if answered = time.Now(); s.Send() != nil {
				return
			}
		}
	}
}

func (t *transport) deliver(s *link.Stream, r *remote, frame []byte) error {
	r.receiving.Lock()
	defer r.receiving.Unlock()
	if r.incoming != s {
		return errSuperseded
	}
	return t.receive(s.Peer(), frame)
}
