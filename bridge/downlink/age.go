package downlink

import (
	"slices"
	"time"

	"ferry/bridge/outlet"
	"ferry/internal/clock"
)

const (
	// margin is how long before its expiry a command is last sent.
	margin = outlet.Transit + 50*time.Millisecond
	// skew is how far a producer's clock may be ahead and still count as right.
	skew = 2 * time.Second
)

// standing is what a command's age allows.
type standing int

const (
	undated standing = iota // it may be too old, or may not
	fresh
	stale
	misdated // its timestamp is wrong, and nothing else tells its age
)

// since returns how long before a moment a timestamp was. No timestamp can overflow it.
func since(timestamp int64, moment time.Time) time.Duration {
	const farthest = 100 * 365 * 24 * time.Hour
	return min(max(moment.Sub(time.UnixMilli(min(max(timestamp, 0), 1<<50))), -farthest), farthest)
}

// age returns how a command stands, and for a fresh one how much longer it may be sent.
func (c *command) age(now clock.Bounds) (standing, time.Duration) {
	held := now.Mono - c.seen
	left := c.expiry - held
	if left <= 0 {
		return stale, 0
	}
	if now.Known && (c.Timestamp < 0 || since(c.Timestamp, now.Latest)-held < -skew) {
		c.Misdated = true
	}
	switch {
	case c.Misdated && (c.after == never || c.after+c.expiry-now.Mono <= margin):
		return misdated, 0
	case c.Misdated:
		left = c.after + c.expiry - now.Mono
	case now.Known && since(c.Timestamp, now.Earliest)+c.Lead >= c.expiry:
		return stale, 0
	case now.Known:
		left = min(left, c.expiry-since(c.Timestamp, now.Latest)-c.Lead)
	case c.localLimit == never:
		return undated, 0
	case c.localLimit <= now.Mono:
		return stale, 0
	default:
		left = c.localLimit - now.Mono
	}
	if left <= margin {
		return undated, 0
	}
	return fresh, left - margin
}

// untilDue returns how long a command must wait for the centre's time to come near its timestamp. If it went sooner,
// a new card could take it for one that was sent after its start.
func (c *command) untilDue(now clock.Bounds) time.Duration {
	if !now.Known {
		return margin
	}
	return -since(c.Timestamp, now.Latest) - skew
}

// gauge learns from a new command how far its producer's clock is ahead, and returns what to add to its age.
// Such a clock shows only in a command that is read at once. After an outage it would make an old one look new.
func (p *position) gauge(a *arrival, now clock.Bounds) time.Duration {
	least := -since(a.Timestamp, now.Latest)
	switch {
	case now.Known && least > skew && !a.appendTime:
		p.Lead, p.LeadAt = max(p.Lead, least), a.Timestamp
	// That clock cannot have given this time, or the command would be from before the log was seen without it.
	case a.appendTime, a.Timestamp < p.LeadAt, now.Known && a.after != never && since(a.Timestamp, now.Earliest)+p.Lead > now.Mono-a.after:
		p.Lead, p.LeadAt = 0, 0
	}
	if p.Lead == 0 {
		return 0
	}
	return p.Lead + skew
}

// gaugeBacklog gives the commands of a backlog the lead that a later one of them shows. They wait until
// the backlog has been read, or fills the table.
func (t *table) gaugeBacklog(now clock.Bounds) {
	leads := map[int32]time.Duration{}
	for _, c := range slices.Backward(t.open) {
		if !c.ungauged || !now.Known {
			continue
		}
		if lead := leads[c.Partition]; lead > c.Lead {
			c.Lead = lead
			t.touch(c)
		}
		if ahead := now.Mono - c.seen - since(c.Timestamp, now.Latest); ahead > skew {
			leads[c.Partition] = max(leads[c.Partition], ahead+skew)
		}
		if !t.parts[c.Partition].behind || t.pressed {
			c.ungauged, t.progressAt = false, now.Mono // this wait was no device's doing
		}
	}
}

// localLimit is when a command on a local topic expires if nobody vouches for the date. It is known
// only for one that came while the gateway ran, and whose producer's clock agrees with the gateway's.
func localLimit(a *arrival, now clock.Bounds) time.Duration {
	age := since(a.Timestamp, now.System)
	if a.after == never || age.Abs() >= a.expiry {
		return never
	}
	return min(a.after, now.Mono-age) + a.expiry
}
