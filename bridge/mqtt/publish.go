package mqtt

import (
	"context"
	"errors"

	"ferry/bridge/mqtt/packet"
	"ferry/broker"
	"ferry/storage/state"
)

var errTooManyOpen = packet.Errorf(packet.ReceiveMaximumExceeded, "too many QoS 2 messages await their PUBREL")

// publish stages a PUBLISH that ends at end in the worker's data.
func (w *worker) publish(flags byte, body []byte, end int) error {
	c := w.conn
	m := inbound{end: end}
	if err := m.Decode(c.version, flags, body); err != nil {
		return err
	}
	if len(m.Properties) > 0 {
		if err := w.resolveAlias(&m.Publish); err != nil {
			return err
		}
	}
	received := &c.session.received
	if m.repeat = m.QoS == 2 && c.session.isRepeat(&m.Publish); !m.repeat && !c.identity.MayPublish(m.Topic) {
		return w.denyPublish(&m)
	}
	if m.QoS == 2 && !m.repeat {
		if received.tooScattered() || c.version == packet.V5 && received.count >= receiveMaximum {
			return errTooManyOpen
		}
		c.session.noteReceived(&m.Publish)
	}
	if err := w.batch.add(c.client.id, c.session, &m); err != nil {
		w.forgetID(&m)
		if earlier := w.storeStaged(); earlier != nil {
			return earlier
		}
		return w.refuse(&m, err)
	}
	if w.oneByOne || w.batch.full() {
		return w.storeStaged()
	}
	return nil
}

// forgetID undoes what publish noted of a QoS 2 message.
func (w *worker) forgetID(m *inbound) {
	if m.QoS == 2 && !m.repeat {
		w.conn.session.received.remove(m.ID)
	}
}

// storeStaged stores the staged messages with one append and queues their acknowledgements.
// If that fails, they count as unread.
func (w *worker) storeStaged() error {
	b, c := &w.batch, w.conn
	if b.empty() {
		return nil
	}
	var ops []state.Op
	if b.opensHandshake && c.session.stored {
		ops = append(ops, c.session.receivedOp(), c.session.op(openPart, c.session.checksums))
	}
	commit, err := b.store(c.session, ops)
	if err == nil {
		c.in.oneByOne = false
		if commit != nil {
			c.setRefused(false)
		}
		w.acknowledge(commit)
		return nil
	}
	for i := range b.messages {
		w.forgetID(&b.messages[i])
	}
	first, count := b.messages[0], len(b.messages)
	b.reset()
	if count > 1 {
		c.in.oneByOne = true
		return errAgain
	}
	return w.refuse(&first, err)
}

// acknowledge answers the stored batch and empties it.
func (w *worker) acknowledge(commit *broker.Commit) {
	b, c := &w.batch, w.conn
	w.replies = w.replies[:0]
	acks := 0
	for i := range b.messages {
		if m := &b.messages[i]; m.QoS > 0 {
			reason := packet.Success
			if !m.repeat && !m.routed && !m.Retain && len(m.targets(b)) == 0 {
				reason = packet.NoMatchingSubscribers
			}
			w.replies = packet.AppendAck(w.replies, c.version, ackType(m.QoS), m.ID, reason)
			acks++
		}
	}
	w.handled = b.messages[len(b.messages)-1].end
	w.server.counters.received.Add(int64(len(b.messages)))
	b.reset()
	if acks > 0 {
		if commit != nil {
			c.pacer.Sent(commit, acks)
		}
		c.reply(commit, w.replies)
	}
}

func ackType(qos byte) packet.Type {
	if qos == 2 {
		return packet.TypePubrec
	}
	return packet.TypePuback
}

// refuse deals with the connection's next message, which storage did not take.
//
// A passing cause holds the connection. That is so in 5.0 too, where a client
// discards a message on any error code, and a later one might then be stored.
func (w *worker) refuse(m *inbound, cause error) error {
	c, s := w.conn, w.server
	if isClosed(cause) {
		return errShuttingDown
	}
	final := errors.Is(cause, broker.ErrTooLarge) || errors.Is(cause, broker.ErrInvalidRecord)
	if !final {
		c.in.oneByOne = true
		if c.setRefused(true); m.QoS > 0 || s.clock.Mono()-c.in.refusedAt < shedAfter {
			s.log.warn("holding MQTT publishers until storage takes their messages", "client", c.client.id, "cause", cause)
			return errHeld
		}
	}
	if m.QoS == 0 {
		commit, err := w.batch.storeWithoutRecord(c.client.id, c.session, m, nil, cause)
		if err != nil {
			w.batch.reset()
			return err
		}
		w.acknowledge(commit)
		return nil
	}
	s.counters.refused.Add(1)
	if c.passesOver(len(m.Topic) + len(m.Payload)) {
		w.handled = m.end
		return nil
	}
	if c.version != packet.V5 { // which has no other way to say no
		return packet.Errorf(packet.ImplementationSpecific, "cannot store a message to %q: %v", excerpt(m.Topic), cause)
	}
	s.log.warn("refused an MQTT message that cannot be stored", "client", c.client.id, "topic", excerpt(m.Topic), "cause", cause)
	w.reject(m, packet.ImplementationSpecific)
	return nil
}

// reject passes over the connection's next message. Above QoS 0 that is for 5.0 only.
func (w *worker) reject(m *inbound, reason packet.Reason) {
	if w.handled = m.end; m.QoS > 0 {
		w.replies = packet.AppendAck(w.replies[:0], packet.V5, ackType(m.QoS), m.ID, reason)
		w.conn.reply(nil, w.replies)
	}
}

func isClosed(err error) bool {
	return errors.Is(err, broker.ErrClosed) || errors.Is(err, context.Canceled)
}
