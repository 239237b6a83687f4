package mqtt

import (
	"encoding/binary"
	"time"

	"ferry/bridge/mqtt/packet"
	"ferry/broker/auth"
	"ferry/storage/state"
)

const willOverhead = 384

// will is stored from CONNECT on, so that a device which fails along with the gateway is still reported.
type will struct {
	user    *auth.Identity
	encoded []byte // by appendMessage, with the properties as they came
	delay   time.Duration
	dueAt   time.Duration // never while its client is connected
	// presumed says that the client was connected when the last run ended, and may well be alive.
	presumed bool
}

// newWill returns nil if there is no memory for one.
func (s *Server) newWill(user *auth.Identity, p *packet.Publish) *will {
	encoded := appendMessage(nil, content{Topic: p.Topic, Payload: p.Payload, Properties: p.Properties, QoS: p.QoS, Retain: p.Retain})
	if !s.tables.take(len(encoded) + willOverhead) {
		return nil
	}
	delay, _ := p.Properties.Number(packet.WillDelay)
	return &will{user: user, encoded: encoded, delay: seconds(delay), dueAt: never}
}

func willKey(clientID string) string { return willPrefix + digest(clientID) }

// willOps store the client's will, unless there is no room. It then lasts only as long as this run.
func (s *Server) willOps(cl *client) []state.Op {
	if s.broker.State().Overdrawn() {
		return nil
	}
	value := binary.AppendUvarint([]byte{formatVersion}, uint64(storedTime(cl.will.dueAt)))
	value = appendField(appendField(value, []byte(cl.id)), []byte(cl.will.user.Name()))
	return []state.Op{{Key: willKey(cl.id), Value: append(value, cl.will.encoded...)}}
}

// restoreWill reads what willOps wrote.
func (s *Server) restoreWill(value []byte, now time.Duration) bool {
	f := fields{rest: value}
	version, dueAt, id, user := f.byte(), restoredTime(int64(f.number())), string(f.bytes()), string(f.bytes())
	m, ok := decodeMessage(f.rest)
	if !ok || version != formatVersion {
		return false
	}
	w := &will{user: s.guard.Identity(user), encoded: append([]byte(nil), f.rest...), dueAt: dueAt, presumed: dueAt == never}
	cl := s.restoredClient(id)
	if w.presumed {
		delay, _ := m.Properties.Number(packet.WillDelay)
		if w.dueAt = now; cl.session != nil {
			w.dueAt = min(now+seconds(delay), cl.session.endsAt)
		}
		w.dueAt = max(w.dueAt, now+willGrace)
	}
	s.tables.force(len(w.encoded) + willOverhead)
	cl.will = w
	return true
}

// dropWill forgets the client's will, and returns the op that deletes it from storage.
func (s *Server) dropWill(cl *client) state.Op {
	s.tables.release(len(cl.will.encoded) + willOverhead)
	cl.will = nil
	return state.Op{Key: willKey(cl.id)}
}

// publishWill stores the will like any message, in one step with its deletion. It does not
// wait for room in storage, as subscribers should hear of a failure while it is news.
func (w *worker) publishWill(cl *client) error {
	s, b := w.server, &w.batch
	defer b.reset()
	stored, _ := decodeMessage(cl.will.encoded)
	if user := cl.will.user; !user.MayPublish(stored.Topic) {
		user.Denied("will", excerpt(stored.Topic))
		_, err := s.write(s.dropWill(cl))
		return err
	}
	m := inbound{Publish: packet.Publish{
		Topic: stored.Topic, Payload: stored.Payload, Properties: stored.Properties, QoS: stored.QoS, Retain: stored.Retain,
	}}
	deletion := state.Op{Key: willKey(cl.id)}
	err := b.add(cl.id, cl.session, &m)
	if err == nil {
		_, err = b.store(cl.session, []state.Op{deletion})
	}
	if err != nil && !isClosed(err) {
		b.reset()
		_, err = b.storeWithoutRecord(cl.id, cl.session, &m, []state.Op{deletion}, err)
	}
	if err != nil {
		return err
	}
	s.counters.wills.Add(1)
	s.dropWill(cl)
	return nil
}
