package downlink

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"time"

	"ferry/bridge/outlet"
	"ferry/broker"
	"ferry/internal/clock"
	"ferry/internal/mustjson"
	"ferry/internal/varint"
	"ferry/internal/wake"
)

// frame is one step of a port's use over a stream between nodes. Its message's payload follows it as it is.
type frame struct {
	// From the runner. A Look and an Expect are answered in turn.
	Look     []string          `json:"look,omitempty"`
	Message  *outlet.Message   `json:"message,omitempty"` // to expect, unless there are handovers
	Expect   bool              `json:"expect,omitempty"`
	Hand     []outlet.Handover `json:"hand,omitempty"`
	Withdraw uint64            `json:"withdraw,omitempty"`

	// From the outlet.
	Answer  *outlet.View `json:"answer,omitempty"`
	Error   string       `json:"error,omitempty"`
	Changed bool         `json:"changed,omitempty"`
	Settled uint64       `json:"settled,omitempty"`
	Fate    outlet.Fate  `json:"fate,omitempty"`

	// From both, in their first frames.
	Seniority *time.Duration `json:"seniority,omitempty"`
}

// wire sends frames in order without making anyone wait. The table bounds what it holds.
type wire struct {
	stream broker.Stream
	work   chan struct{}

	mu      sync.Mutex
	queue   []frame
	changed bool
}

func newWire(stream broker.Stream) *wire { return &wire{stream: stream, work: make(chan struct{}, 1)} }

func (w *wire) send(f frame) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !f.Changed || !w.changed {
		w.queue, w.changed = append(w.queue, f), w.changed || f.Changed
	}
	wake.Signal(w.work)
}

// Changed implements outlet.Listener.
func (w *wire) Changed() { w.send(frame{Changed: true}) }

// Settled implements outlet.Listener.
func (w *wire) Settled(id uint64, fate outlet.Fate) { w.send(frame{Settled: id, Fate: fate}) }

// run gives each frame that comes to handle, until the stream or ctx ends.
func (w *wire) run(ctx context.Context, handle func(frame)) {
	ctx, cancel := context.WithCancel(ctx)
	var writing sync.WaitGroup
	defer writing.Wait()
	defer cancel()
	context.AfterFunc(ctx, w.stream.Close)
	writing.Go(func() {
		defer cancel()
		w.write(ctx)
	})
	for {
		data, err := w.stream.Recv(nil)
		var f frame
		fields := varint.NewReader(data)
		if err != nil || json.Unmarshal(fields.Bytes(), &f) != nil {
			return
		}
		if f.Message != nil {
			f.Message.Payload = fields.Rest()
		}
		handle(f)
	}
}

func (w *wire) write(ctx context.Context) {
	for {
		select {
		case <-w.work:
		case <-ctx.Done():
			return
		}
		w.mu.Lock()
		queue := w.queue
		w.queue, w.changed = nil, false
		w.mu.Unlock()
		for _, f := range queue {
			var payload []byte
			if f.Message != nil {
				f.Message = new(*f.Message)
				payload, f.Message.Payload = f.Message.Payload, nil
			}
			if w.stream.Send(varint.AppendBytes(nil, mustjson.Marshal(f)), payload) != nil {
				return
			}
		}
	}
}

// serveOutlet lets another node's runner use this node's outlet. What is unsettled when the stream ends is withdrawn.
func serveOutlet(running, streaming context.Context, stream broker.Stream, o outlet.Outlet, senior *seniority) {
	ctx, cancel := context.WithCancel(streaming)
	defer cancel()
	defer context.AfterFunc(running, cancel)()
	if running.Err() != nil {
		return
	}
	w := newWire(stream)
	w.send(senior.frame())
	port := o.Open(w)
	defer port.Close()
	var expected []*outlet.Message
	answer := func(view outlet.View, err error) {
		f := frame{Answer: &view}
		if err != nil {
			f.Error = err.Error()
		}
		w.send(f)
	}
	w.Changed() // tells the runner that this node is ready
	w.run(ctx, func(f frame) {
		switch {
		case f.Seniority != nil:
			senior.inherit(*f.Seniority)
		case f.Look != nil:
			answer(port.Look(ctx, f.Look))
		case f.Expect:
			answer(outlet.View{}, port.Expect(ctx, expected))
			expected = nil
		case f.Hand != nil && f.Message != nil:
			for i := range f.Hand {
				f.Hand[i].Message = f.Message
			}
			port.Hand(f.Hand)
		case f.Message != nil:
			expected = append(expected, f.Message)
		default:
			port.Withdraw(f.Withdraw)
		}
	})
}

// remotePort is a port of another node's outlet.
type remotePort struct {
	listener  outlet.Listener
	stop      func()
	running   sync.WaitGroup
	looked    *visit // where the latest Look was answered
	seniority *seniority

	mu    sync.Mutex
	visit *visit // nil while the node is out of reach
}

// visit is one stream. remotePort.mu guards out.
type visit struct {
	*wire
	answers chan frame
	ended   chan struct{}
	out     map[uint64]bool // the handovers that are unsettled; nil once the stream has ended
}

func openRemote(peers broker.Peers, node int32, service string, listener outlet.Listener, senior *seniority) outlet.Port {
	ctx, stop := context.WithCancel(context.Background())
	p := &remotePort{listener: listener, stop: stop, seniority: senior}
	p.running.Go(func() {
		for ctx.Err() == nil {
			opening, cancel := context.WithTimeout(ctx, 5*answerTime)
			stream, err := peers.Open(opening, node, service)
			cancel()
			if err == nil {
				p.serve(ctx, stream)
			}
			clock.Sleep(ctx, 250*time.Millisecond)
		}
	})
	return p
}

func (p *remotePort) serve(ctx context.Context, stream broker.Stream) {
	v := &visit{wire: newWire(stream), answers: make(chan frame, 1), ended: make(chan struct{}), out: map[uint64]bool{}}
	v.send(p.seniority.frame())
	v.run(ctx, func(f frame) {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.visit = v
		switch {
		case f.Seniority != nil:
			p.seniority.inherit(*f.Seniority)
		case f.Answer != nil && len(v.answers) == 0:
			v.answers <- f
		case f.Changed:
			p.listener.Changed()
		case v.out[f.Settled]:
			delete(v.out, f.Settled)
			p.listener.Settled(f.Settled, f.Fate)
		}
	})
	p.mu.Lock()
	defer p.mu.Unlock()
	for id := range v.out {
		p.listener.Settled(id, outlet.Unconfirmed)
	}
	p.visit, v.out = nil, nil
	close(v.ended)
}

// call ends the stream of a node that does not answer in time, so that it holds up no later command.
func (p *remotePort) call(ctx context.Context, frames ...frame) (*visit, frame) {
	p.mu.Lock()
	v := p.visit
	p.mu.Unlock()
	if v == nil {
		return nil, frame{}
	}
	for _, f := range frames {
		v.send(f)
	}
	select {
	case f := <-v.answers:
		return v, f
	case <-ctx.Done():
		v.stream.Close()
		<-v.ended
	case <-v.ended:
	}
	return nil, frame{}
}

// Look gives no error for a node that is out of reach, since the cluster reports that itself.
func (p *remotePort) Look(ctx context.Context, topics []string) (outlet.View, error) {
	var f frame
	p.looked, f = p.call(ctx, frame{Look: topics})
	if p.looked == nil || len(f.Answer.Subscribers) != len(topics) {
		return outlet.View{}, nil
	}
	if f.Error != "" {
		return *f.Answer, fmt.Errorf("on node %d, %s", p.looked.stream.Peer(), f.Error)
	}
	return *f.Answer, nil
}

func (p *remotePort) Expect(ctx context.Context, messages []*outlet.Message) error {
	var frames []frame
	for _, m := range messages {
		frames = append(frames, frame{Message: m})
	}
	v, f := p.call(ctx, append(frames, frame{Expect: true})...)
	if v == nil || f.Error != "" {
		p.looked = nil
		return errors.New("the node has not stored the echoes")
	}
	return nil
}

// Hand uses only the stream of the look, since the limits are on the clock of the process that answered it.
func (p *remotePort) Hand(handovers []outlet.Handover) {
	p.mu.Lock()
	defer p.mu.Unlock()
	v := p.looked
	for len(handovers) > 0 {
		f := frame{Message: handovers[0].Message}
		for ; len(handovers) > 0 && handovers[0].Message == f.Message; handovers = handovers[1:] {
			h := handovers[0]
			h.Message = nil
			if v == nil || v.out == nil {
				p.listener.Settled(h.ID, outlet.Returned)
			} else {
				v.out[h.ID], f.Hand = true, append(f.Hand, h)
			}
		}
		if f.Hand != nil {
			v.send(f)
		}
	}
}

func (p *remotePort) Withdraw(id uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if v := p.visit; v != nil && v.out[id] {
		v.send(frame{Withdraw: id})
	}
}

func (p *remotePort) Close() {
	p.stop()
	p.running.Wait()
}
