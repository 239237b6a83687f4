package downlink

import (
	"slices"
	"time"

	"github.com/cespare/xxhash/v2"

	"ferry/bridge/outlet"
	"ferry/internal/clock"
)

const (
	recipientSize = 192 // with its handover
	// moveTime is how long a command waits for its acknowledgement on one node, once its subscriber has shown up on another.
	moveTime = time.Second
)

// recipient is a subscriber that is to get a command.
type recipient struct {
	id uint64 // a hash of the subscriber's

	handover  uint64 // zero while it waits
	path      path   // of the last handover
	handedAt  time.Duration
	withdrawn bool
	spent     bool // desired state went unconfirmed on that path, and waits for another
}

// path is one connection of a subscriber.
type path struct {
	port       int
	connection uint64
}

type withdrawal struct {
	port     int
	handover uint64
}

// sighting is a subscriber, where it has connected last.
type sighting struct {
	outlet.Subscriber
	port int
	age  time.Duration
}

// audience is the subscribers of a topic on all ports.
type audience struct {
	ids  []uint64
	byID map[uint64]sighting
	// out has, for each of them, the unsettled handovers of the commands so far.
	out map[uint64][]*recipient
}

func gather(views []outlet.View, topic int) *audience {
	a := &audience{byID: map[uint64]sighting{}, out: map[uint64][]*recipient{}}
	for port, view := range views {
		if view.Subscribers == nil {
			continue
		}
		for _, s := range view.Subscribers[topic] {
			id, here := xxhash.Sum64String(s.ID), sighting{s, port, view.Now - s.Since}
			other, known := a.byID[id]
			if !known {
				a.ids = append(a.ids, id)
			}
			// A node that a device has left without a word takes it for connected until its keep-alive runs out.
			if other.Connection == 0 || s.Connection != 0 && here.age < other.age {
				a.byID[id] = here
			}
		}
	}
	return a
}

// waits says whether a look could take the command further.
func (c *command) waits() bool {
	return !c.Looked || slices.ContainsFunc(c.recipients, func(r recipient) bool { return r.handover == 0 })
}

// looking is called before the ports are asked, so that a change from then on brings another look.
func (t *table) looking(topics []string) {
	for _, topic := range topics {
		t.idle[topic] = true
	}
}

// plan returns the handovers for each port. They may be made only once the changes that follow are durable.
// now must have been read after the views had come.
func (t *table) plan(topics []string, views []outlet.View, now clock.Bounds) [][]outlet.Handover {
	audiences := make(map[string]*audience, len(topics))
	for i, topic := range topics {
		audiences[topic] = gather(views, i)
	}
	complete := !slices.ContainsFunc(views, func(v outlet.View) bool { return v.Subscribers == nil })
	handovers := make([][]outlet.Handover, len(views))
	for _, c := range t.open {
		if c.message == nil || audiences[c.message.Topic] == nil {
			continue
		}
		topic, standing, left := c.message.Topic, fresh, time.Duration(0)
		if !t.retain {
			standing, left = c.age(now)
		}
		if c.ending == "" && (!c.ready || standing != fresh) { // nothing may overtake it until the next review has judged it
			delete(audiences, topic)
			delete(t.idle, topic)
			continue
		}
		a := audiences[topic]
		if c.ending == "" && !c.Looked {
			t.address(c, a, complete, now)
		}
		for i := range c.recipients {
			r := &c.recipients[i]
			if to := a.byID[r.id]; r.handover == 0 && to.Connection != 0 && t.mayFollow(topic, r, a, now) {
				t.lastHandover++
				*r = recipient{id: r.id, handover: t.lastHandover, path: path{to.port, to.Connection}, handedAt: now.Mono}
				handovers[to.port] = append(handovers[to.port], outlet.Handover{ID: r.handover, Message: c.message, To: to.Subscriber, Until: views[to.port].Now + left})
				t.handovers[r.handover] = c
				t.advanceSerial()
				t.touch(c)
			}
			a.out[r.id] = append(a.out[r.id], r)
		}
	}
	t.sweep(now)
	return handovers
}

// address fixes whom a command is for: those who subscribe when it first has anyone.
func (t *table) address(c *command, a *audience, complete bool, now clock.Bounds) {
	c.sawNobody = len(a.ids) == 0
	switch {
	case !c.sawNobody:
		for _, id := range a.ids {
			c.recipients = append(c.recipients, recipient{id: id})
		}
		c.Looked, c.Subscribers = true, len(a.ids)
		t.charge(c, len(a.ids)*recipientSize)
		t.touch(c)
	case now.Mono < t.settleAt:
		delete(t.idle, c.message.Topic)
	case complete && !t.retain:
		t.end(c, NoSubscriber, "", now)
	}
}

// mayFollow keeps the order: a command goes only behind the same connection as all earlier ones that are unsettled.
func (t *table) mayFollow(topic string, r *recipient, a *audience, now clock.Bounds) bool {
	to := a.byID[r.id]
	way := path{to.port, to.Connection}
	if r.spent && r.path == way {
		return false
	}
	earlier := a.out[r.id]
	if len(earlier) == 0 {
		return true
	}
	if last := earlier[len(earlier)-1]; last.handover == 0 {
		return false
	} else if first := earlier[0]; first.path == way && last.path == way && !first.withdrawn && !last.withdrawn {
		return true
	}
	for _, e := range earlier {
		if e.handover != 0 && e.path.port != to.port && !e.withdrawn && !t.retain {
			if now.Mono-earlier[0].handedAt < moveTime {
				delete(t.idle, topic)
				break
			}
			t.withdraw(e) // or the node that it has left would send it again after this one
		}
	}
	return false
}

func (t *table) withdraw(r *recipient) {
	if !r.withdrawn {
		r.withdrawn, t.withdrawals = true, append(t.withdrawals, withdrawal{r.path.port, r.handover})
	}
}

// takeWithdrawals returns the latest first, so that none slips out between two of them.
func (t *table) takeWithdrawals() []withdrawal {
	list := t.withdrawals
	t.withdrawals = nil
	slices.SortFunc(list, func(a, b withdrawal) int { return int(int64(b.handover - a.handover)) })
	return list
}

// withdrawAll is the first step of a clean stop.
func (t *table) withdrawAll() {
	for _, c := range t.open {
		for i := range c.recipients {
			if c.recipients[i].handover != 0 {
				t.withdraw(&c.recipients[i])
			}
		}
	}
}

// settle takes a handover's fate.
func (t *table) settle(handover uint64, fate outlet.Fate, now clock.Bounds) {
	c := t.handovers[handover]
	if c == nil {
		return
	}
	delete(t.handovers, handover)
	delete(t.idle, c.message.Topic)
	t.touch(c)
	i := slices.IndexFunc(c.recipients, func(r recipient) bool { return r.handover == handover })
	again := fate == outlet.Returned
	switch fate {
	case outlet.Acknowledged:
		c.Acknowledged, t.progressAt = c.Acknowledged+1, now.Mono
	case outlet.Unconfirmed:
		c.Doubtful, again = c.Doubtful+1, t.retain
	case outlet.Rejected:
		c.Rejected++
	case outlet.Unheard:
		c.Unheard++
	}
	if r := &c.recipients[i]; again && c.ending == "" {
		r.handover, r.withdrawn, r.spent = 0, false, fate == outlet.Unconfirmed
	} else {
		c.recipients = slices.Delete(c.recipients, i, i+1)
	}
}
