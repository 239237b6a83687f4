package downlink

import (
	"slices"
	"time"

	"ferry/internal/clock"
)

// isVouchedFor says that the ledger cannot be an image of a run that went on to deliver more. Without a boot mark, only
// a clean stop shows that. Such an image looks exactly like a power cut, since a delivery waits for no write to the centre.
func (t *table) isVouchedFor() bool { return t.retain || t.continuous || t.start.Stopped }

// noteStop vouches for the ledger of an upstream topic, unless this run has yet to store the doubts that it was left.
// Whichever run comes next notes its start at the centre before it delivers, and so exposes an image from now.
func (t *table) noteStop() {
	if !t.local && !t.retain && (t.begun || t.continuous) {
		t.start.Stopped, t.unsavedStart = true, true
	}
}

// trustsInherited says whether any command from before this run has yet to be read, and is not in doubt.
func (t *table) trustsInherited() bool {
	for _, p := range t.parts {
		if max(p.read, p.DoubtEnd) < p.inherited {
			return true
		}
	}
	return false
}

// doubtInherited is for a card that has gone back in time.
func (t *table) doubtInherited() {
	for _, p := range t.parts {
		p.DoubtEnd, p.changed, t.unsavedDoubt = max(p.DoubtEnd, p.inherited), true, true
	}
}

// inherits says whether a record was in the log before this run.
func (t *table) inherits(id identity) bool { return id.Offset < t.parts[id.Partition].inherited }

// audit compares the centre's receipts with the ledger. One that the ledger does not know of shows that the card has gone back in time.
func (t *table) audit(receipts map[identity]struct{}) {
	for id := range receipts {
		if p := t.parts[id.Partition]; p != nil && (t.unread[id] != nil || p.Next <= id.Offset && id.Offset < p.inherited) {
			t.doubtInherited()
			return
		}
	}
}

// suspects says whether an earlier life of this gateway, which the ledger does not know of, may have delivered c.
func (t *table) suspects(c *command) bool {
	p := t.parts[c.Partition]
	return !c.cleared && (c.unaudited || t.doubts(c.identity) || p != nil && c.Offset < p.UnprovenEnd)
}

// doubts says whether the ledger is known to miss the life in which a command came.
func (t *table) doubts(id identity) bool {
	p := t.parts[id.Partition]
	return p != nil && id.Offset < p.DoubtEnd
}

// liftDoubts ends a partition's doubts once each command in them is decided or cleared, or the next run would suspect the cleared ones again.
func (t *table) liftDoubts() {
	for partition, p := range t.parts {
		end := max(p.DoubtEnd, p.UnprovenEnd)
		if end > 0 && p.opened && p.read >= end && !slices.ContainsFunc(t.open, func(c *command) bool { return c.Partition == partition && t.suspects(c) }) {
			p.DoubtEnd, p.UnprovenEnd, p.changed, t.unsavedDoubt = 0, 0, true, true
		}
	}
}

// blindFor returns the moment after which a suspect must have been produced in order to be cleared, or never if it cannot be.
func (t *table) blindFor(c *command) time.Duration {
	switch {
	case t.joinedAt != never && !c.unaudited && !t.doubts(c.identity) && !c.Misdated:
		return t.joinedAt
	case c.restored:
		return never
	}
	return t.blindAt
}

// bornSinceBlind rules out an earlier delivery even if the producer's clock is fast, since no life sends a command more than skew before its timestamp.
func (t *table) bornSinceBlind(c *command, now clock.Bounds) bool {
	age, blind := since(c.Timestamp, now.Latest), t.blindFor(c)
	return now.Known && blind != never && age+c.Lead < now.Mono-blind && age >= now.Mono-c.seen-skew
}
