package mqtt

import (
	"slices"

	"ferry/bridge/mqtt/packet"
	"ferry/bridge/route"
	"ferry/broker"
	"ferry/storage"
	"ferry/storage/batch"
	"ferry/storage/state"
)

const (
	maxBatchMessages = 256
	maxBatchTargets  = 1024
)

// inbound is a message from a client. Its bytes are still those that were read.
type inbound struct {
	packet.Publish
	end    int  // of its packet in the worker's data
	repeat bool // a QoS 2 message that is stored already
	routed bool
	// Its subscribers are batch.targets[firstTarget:lastTarget].
	firstTarget, lastTarget int
	// queueIndex is its copy's place in the append, if a target is logged.
	queueIndex int
}

func (m *inbound) targets(b *publishBatch) []target { return b.targets[m.firstTarget:m.lastTarget] }

// publishBatch gathers messages of one client and stores them, with all that they change, in one append.
type publishBatch struct {
	server   *Server
	records  *route.Batch
	messages []inbound
	targets  []target
	// retains says that the last message is retained. Such a message ends its batch.
	retains        bool
	opensHandshake bool // a message has QoS 2

	matcher matcher
	routing route.Message
	encoded []byte // the copies for the queue log
	logged  int    // at most what they take there
}

func (b *publishBatch) empty() bool { return len(b.messages) == 0 }

func (b *publishBatch) full() bool {
	return b.retains || len(b.messages) >= maxBatchMessages || len(b.targets) >= maxBatchTargets
}

func (b *publishBatch) reset() {
	b.records.Reset()
	clear(b.messages)
	clear(b.targets)
	b.messages, b.targets, b.retains, b.opensHandshake = b.messages[:0], b.targets[:0], false, false
	if b.encoded, b.logged = b.encoded[:0], 0; cap(b.encoded) > 2*readBufferSize {
		b.encoded = nil
	}
}

// add routes m and stages it. After an error the batch is as it was.
func (b *publishBatch) add(clientID string, from *session, m *inbound) error {
	if m.repeat {
		b.messages = append(b.messages, *m)
		return nil
	}
	r := &b.routing
	r.Topic, r.Payload, r.ClientID = m.Topic, m.Payload, clientID
	for p := range m.Properties.All() {
		if p.ID == packet.UserProperty {
			r.Properties = append(r.Properties, batch.Header{Key: p.Key, Value: p.Value})
		}
	}
	var err error
	m.routed, err = b.records.Add(b.server.ctx, r)
	clear(r.Properties)
	if *r = (route.Message{Properties: r.Properties[:0]}); cap(r.Properties) > maxBatchMessages {
		r.Properties = nil
	}
	if err == nil {
		b.stage(from, m)
	}
	return err
}

func (b *publishBatch) stage(from *session, m *inbound) {
	b.opensHandshake = b.opensHandshake || m.QoS == 2
	if b.retains = m.Retain; !m.Retain {
		b.match(from, m)
	}
	b.messages = append(b.messages, *m)
}

func (b *publishBatch) match(from *session, m *inbound) {
	m.firstTarget = len(b.targets)
	b.targets = b.matcher.appendTargets(b.targets, &b.server.subscriptions, from, &m.Publish)
	m.lastTarget = len(b.targets)
}

// store appends the batch and ops, then passes the messages on to subscribers.
// The commit is nil if there was nothing to write. The caller resets the batch.
func (b *publishBatch) store(from *session, ops []state.Op) (*broker.Commit, error) {
	return b.storeAs(from, ops, true)
}

// storeWithoutRecord is for a message that nobody waits to have acknowledged and that
// storage has refused: connected subscribers still get it, and it is still retained.
// The batch must be empty.
func (b *publishBatch) storeWithoutRecord(clientID string, from *session, m *inbound, ops []state.Op, cause error) (*broker.Commit, error) {
	b.server.counters.notStored.Add(1)
	b.server.log.warn("a QoS 0 message or will was not stored", "client", clientID, "topic", excerpt(m.Topic), "cause", cause)
	m.routed = false
	b.stage(from, m)
	return b.storeAs(from, ops, false)
}

func (b *publishBatch) storeAs(from *session, ops []state.Op, mayLog bool) (*broker.Commit, error) {
	s := b.server
	if len(ops) == 0 && !b.retains && !slices.ContainsFunc(b.targets, target.isLogged) {
		commit, err := b.records.Append(s.ctx)
		if err == nil && len(b.targets) > 0 {
			b.distribute(nil)
		}
		return commit, err
	}

	s.writes.Lock()
	defer s.writes.Unlock()
	var change retainedChange
	if b.retains {
		// Matched under the lock, so that a new subscriber gets either this or the retained copy.
		last := &b.messages[len(b.messages)-1]
		b.match(from, last)
		var err error
		if change, ops, err = s.prepareRetained(&last.Publish, ops); err != nil {
			return nil, err
		}
	}
	b.includeQueueCopies(mayLog)
	order := broker.OpsAtOnce
	if b.opensHandshake && from != nil && from.stored {
		order = broker.OpsAfter // or a resend would be taken for a repeat of what no replica has
	}
	commit, err := b.records.AppendWith(s.ctx, ops, order)
	if err != nil {
		for _, t := range b.targets {
			if t.logged {
				t.session.unassign()
			}
		}
		s.abandonRetained(change)
		return nil, err
	}
	s.loggedBytes.Add(int64(b.logged))
	s.applyRetained(change)
	b.distribute(commit)
	return commit, nil
}

// includeQueueCopies adds one record to the append for each message that stored sessions are owed.
func (b *publishBatch) includeQueueCopies(mayLog bool) {
	s := b.server
	for i := range b.messages {
		m := &b.messages[i]
		start := len(b.encoded)
		b.encoded = append(b.encoded, formatVersion)
		for j := m.firstTarget; j < m.lastTarget; j++ {
			switch t := &b.targets[j]; {
			case !t.logged:
			case !mayLog:
				t.logged, t.qos, t.owed = false, 0, true
			case t.session.assign(s, t):
				b.encoded = appendTarget(b.encoded, t)
			}
		}
		split := len(b.encoded)
		if split == start+1 {
			continue
		}
		b.encoded = appendMessage(b.encoded, s.forwardable(&m.Publish))
		record := batch.Record{Timestamp: s.clock.Now().UnixMilli(), Key: b.encoded[start:split], Value: b.encoded[split:]}
		b.logged += record.MaxSize() + storage.BatchOverhead
		m.queueIndex = b.records.Include(broker.Message{Partition: s.queueLog, Record: record})
	}
}

// distribute tells each subscriber of its messages.
func (b *publishBatch) distribute(commit *broker.Commit) {
	s := b.server
	for i := range b.messages {
		m := &b.messages[i]
		var shared *message
		copied := false
		for _, t := range m.targets(b) {
			switch {
			case t.overflowed:
				s.missed(t.session, 1, "its offline queue is full; see mqtt.max_queued_messages")
			case t.logged:
				t.session.noteLogged(s, t.sequence, b.records.Offset(m.queueIndex), commit)
			case t.owed || t.session.online.Load():
				if !copied {
					shared, copied = newMessage(&s.queued, s.forwardable(&m.Publish)), true
				}
				t.session.enqueue(s, t, shared)
			}
		}
		if shared != nil {
			shared.release(&s.queued)
		}
	}
}
