package source

import "sync"

const (
	// windowBytes bounds what a source holds between its socket and its
	// acknowledgements. A message that is larger is let in alone.
	windowBytes = 1 << 20
	// messageOverhead is roughly what paho allocates for a message beyond its bytes.
	messageOverhead = 448
	windowMessages  = windowBytes / messageOverhead
)

// admission describes a message that is on its way through paho.
type admission struct {
	cost    int
	skipped int // the size of an oversized payload that was left out
}

// window admits messages before paho allocates them. While it is full the
// socket goes unread, which pushes back on the broker.
type window struct {
	// admitted runs beside the messages, in the same order.
	admitted chan admission

	mu      sync.Mutex
	changed sync.Cond
	used    int
	closed  bool
	empty   chan struct{} // closed once the window is closed and empty
}

func newWindow() *window {
	w := &window{admitted: make(chan admission, windowMessages), empty: make(chan struct{})}
	w.changed.L = &w.mu
	return w
}

// admit waits for room, and returns false if the window has closed.
func (w *window) admit(size, skipped int) bool {
	cost := size + messageOverhead
	w.mu.Lock()
	defer w.mu.Unlock()
	for !w.closed && w.used > 0 && w.used+cost > windowBytes {
		w.changed.Wait()
	}
	if !w.closed {
		w.used += cost
		w.admitted <- admission{cost, skipped}
	}
	return !w.closed
}

func (w *window) release(cost int) {
	if cost == 0 {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.used -= cost; w.closed && w.used == 0 {
		close(w.empty)
	}
	w.changed.Signal()
}

func (w *window) close() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.closed && w.used == 0 {
		close(w.empty)
	}
	w.closed = true
	w.changed.Signal()
}
