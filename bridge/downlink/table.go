package downlink

import (
	"cmp"
	"slices"
	"time"

	"ferry/bridge/outlet"
	"ferry/internal/clock"
)

const (
	// maxCommands bounds those that have been read and have no receipt yet.
	maxCommands = 1024
	// maxStandstill is how long a full table may stand still before commands give way to newer ones.
	maxStandstill = 2 * time.Second
	// settleTime is how long after a restart devices get to come back, before a command has no subscriber.
	settleTime = 10 * time.Second
	// giveUpAfter is how long an outlet gets to say what became of a command that has been ended.
	giveUpAfter = outlet.Grace + time.Second

	replaced = "a later value has replaced it"
)

// table makes every decision of one runner. It does no I/O and reads no clock.
type table struct {
	topic         string
	retain, local bool
	maxBytes      int
	// folder differs in a copy of the data folder, and forgetful says that this one may have lost its last commits.
	folder    uint64
	forgetful bool
	// continuous says that the boot mark rules out an old image of the card.
	continuous, unsavedSerial bool
	serial                    serial
	begun                     bool // this run has seen where its topic ends

	parts   map[int32]*part
	guids   guids
	open    []*command            // in the order in which they were read
	unread  map[identity]*command // known from the ledger, and to be read again
	decided []*command            // oldest first; each waits for its receipt
	durable int                   // how many of those have their outcome on flash
	changed []*command
	bytes   int
	counts  Counts
	undated int
	// unsavedDoubt says that a position has begun or come into doubt, which is stored at once.
	unsavedDoubt bool
	start        start // the latest that the ledger knows of
	unsavedStart bool
	survey       *survey       // nil unless desired state has filled the table
	blindAt      time.Duration // from then on, no earlier life of this gateway can have delivered anything
	joinedAt     time.Duration // when the cluster's seniority began, if that vouches for the ledger; otherwise never
	settleAt     time.Duration

	handovers    map[uint64]*command
	lastHandover uint64
	withdrawals  []withdrawal
	idle         map[string]bool // the topics for which another look would find nothing to do
	pressed      bool            // a feed waits for room
	progressAt   time.Duration
}

// part is the table's place in one partition.
type part struct {
	position
	read      int64         // is below Next while commands are read again
	inherited int64         // what lies below was there before this run
	tookAt    time.Duration // when its last command was read
	opened    bool
	behind    bool // the log may have more, which would outdate desired state or date a backlog
	changed   bool
}

// command is a record for this gateway, from its reading to its receipt.
type command struct {
	arrival
	entry
	seen, localLimit time.Duration
	recipients       []recipient // those who have not settled
	cost             int
	restored         bool // an earlier run read it
	cleared          bool // no earlier life can have delivered it
	ungauged         bool // a later command of its backlog may yet show that its producer's clock is ahead
	ready            bool
	early            bool // it waits for its timestamp
	sawNobody        bool
	changed          bool

	// ending is its outcome if nobody turns out to have it.
	ending  Outcome
	endedAt time.Duration
}

// extent is what a feed knows of a partition when it connects.
type extent struct {
	partition  int32
	log        uint64 // differs when the topic has been made again
	start, end int64
	// first is where to begin without a ledger, and unused says that nobody can have delivered from there on.
	first  int64
	unused bool
	// endAtStart is where the partition ended when it was first seen: a local one by this process, and otherwise by this feed.
	endAtStart int64
}

// begin returns where to read each partition from.
func (t *table) begin(extents []extent) (from []int64) {
	// A partition that has been added to a topic which the ledger knows was read by nobody.
	grown := slices.ContainsFunc(extents, func(e extent) bool {
		p := t.parts[e.partition]
		return p != nil && p.Log == e.log && p.Folder == t.folder
	})
	for _, e := range extents {
		p := t.parts[e.partition]
		if !t.knows(e) {
			t.survey = nil
			unused := e.unused || grown && p == nil
			if p != nil && p.opened { // a new log may hold copies of what this run has delivered
				t.blindAt = max(t.blindAt, p.tookAt)
			}
			p = &part{position: position{Log: e.log, Next: e.first, Folder: t.folder}, read: e.first, changed: true}
			if unused {
				p.Next, p.read = e.start, e.start
			} else {
				p.DoubtEnd = e.end
			}
			t.parts[e.partition], t.unsavedDoubt = p, true
		} else if p.Folder != t.folder {
			p.DoubtEnd, p.Folder, p.changed, t.unsavedDoubt = e.end, t.folder, true, true
		}
		if !p.opened {
			p.opened, p.inherited = true, e.end
			if unproven := min(e.endAtStart, e.end); !t.begun && !t.isVouchedFor() && !e.unused && unproven > max(p.read, p.UnprovenEnd) {
				p.UnprovenEnd, p.changed, t.unsavedDoubt = unproven, true, true
			}
			t.advanceSerial()
			t.loseUnread(e.partition, func(offset int64) bool { return offset >= e.end })
		}
		t.counts.Missed += max(e.start-p.Next, 0)
		t.reach(e.partition, e.start)
		p.behind, from = true, append(from, p.read)
	}
	t.begun = true
	if t.start.Stopped {
		t.start.Stopped, t.unsavedStart = false, true
	}
	t.lapseSurvey()
	return from
}

// knows says whether the ledger has a position in that log.
func (t *table) knows(e extent) bool {
	p := t.parts[e.partition]
	return p != nil && p.Log == e.log && p.Next <= e.end
}

// reach notes that a partition has been read up to an offset.
func (t *table) reach(partition int32, offset int64) {
	p := t.parts[partition]
	p.read = max(p.read, offset)
	if offset > p.Next {
		p.Next, p.changed = offset, true
	}
	t.loseUnread(partition, func(at int64) bool { return at < offset })
}

// loseUnread settles the commands that the log no longer has.
func (t *table) loseUnread(partition int32, gone func(offset int64) bool) {
	var lost []*command
	for id, c := range t.unread {
		if id.Partition == partition && gone(id.Offset) {
			lost = append(lost, c)
		}
	}
	slices.SortFunc(lost, func(a, b *command) int { return cmp.Compare(a.Offset, b.Offset) })
	for _, c := range lost {
		delete(t.unread, c.identity)
		if c.ending == "" {
			c.ending, c.Reason = Expired, "its topic no longer has it"
		}
		// The centre's starts may have yet to expose an old image.
		if (t.suspects(c) || !t.retain && !t.continuous) && c.ending == Expired {
			c.ending = Unknown
		}
		t.decide(c)
	}
}

// take reads a record. It reports false if there is no room, and must then be given the same one again.
func (t *table) take(a arrival, now clock.Bounds) bool {
	p, c := t.parts[a.Partition], t.unread[a.identity]
	if c == nil && a.Offset < p.Next {
		p.read = max(p.read, a.Offset+1)
		return true
	}
	held := len(t.open) + len(t.decided)
	t.pressed = held > 0 && (held >= maxCommands || t.bytes+a.size() > t.maxBytes)
	if t.pressed {
		return false
	}
	delete(t.unread, a.identity)
	p.read, p.Next, p.changed = a.Offset+1, max(p.Next, a.Offset+1), true
	p.tookAt = now.Mono
	repeat := a.guid != 0 && !t.guids.add(a.guid)
	// Earlier values have given way to the one that a survey found, so that one must go.
	if latest, found := t.surveyed(&a); repeat && c == nil && (!found || latest != a.identity) {
		t.counts.Repeats++
		return true
	}
	if c == nil {
		c = &command{entry: entry{Topic: t.topic, MQTTTopic: a.topic, GUID: a.guidText, Lead: p.gauge(&a, now)}}
	}
	c.arrival, c.seen, c.localLimit, c.cleared = a, now.Mono, never, a.Offset >= p.inherited
	if t.local {
		c.localLimit = localLimit(&a, now)
	}
	c.ungauged = p.behind && !t.local && !t.retain && !a.appendTime && !c.Looked
	c.Quiet = c.Quiet || a.receipted
	t.open = append(t.open, c)
	t.charge(c, a.size())
	t.touch(c)
	if a.message != nil {
		delete(t.idle, a.message.Topic)
	}
	if t.retain {
		t.takeDesired(c, now)
	} else if a.receipted {
		t.end(c, Unknown, "", now)
	}
	return true
}

// takeDesired lets a value outdate the earlier ones of its topic.
func (t *table) takeDesired(c *command, now clock.Bounds) {
	c.Quiet = c.Quiet || c.untraceable && t.suspects(c) && !c.restored && !t.bornSinceBlind(c, now)
	if c.message == nil {
		return
	}
	c.message.Again = t.inherits(c.identity)
	for _, other := range t.open {
		if other == c || other.ending != "" || other.message == nil || other.message.Topic != c.message.Topic {
			continue
		}
		if other.Partition != c.Partition && other.follows(c.identity) {
			other = c
		}
		t.end(other, Expired, replaced, now)
	}
	t.outdate(c, now)
}

// review ends the commands whose time has come, and returns the topics whose subscribers are to be looked for.
func (t *table) review(now clock.Bounds) (topics []string) {
	t.undated = 0
	due := map[string]bool{} // the topics that have a later command which is ready
	behind := t.isBehind()
	if !behind {
		t.survey = nil
	}
	t.gaugeBacklog(now)
	for _, c := range slices.Backward(t.open) {
		c.ready, c.early = false, false
		if c.ending == "" && t.retain {
			t.judgeDesired(c, behind, now)
		} else if c.ending == "" {
			t.judgeAction(c, due, now)
		}
		if c.ready {
			due[c.message.Topic] = true
		}
	}
	t.makeRoom(now)
	t.sweep(now)
	t.liftDoubts()
	for _, c := range t.open {
		if c.ready && due[c.message.Topic] && !t.idle[c.message.Topic] && c.waits() {
			topics, due[c.message.Topic] = append(topics, c.message.Topic), false
		}
	}
	return topics
}

// isBehind says whether desired state must wait for what may replace it.
func (t *table) isBehind() bool {
	for _, p := range t.parts {
		if p.behind {
			return true
		}
	}
	return false
}

// freesRoom says whether some command is on its way out of the table.
func (t *table) freesRoom() bool {
	return len(t.decided) > 0 || slices.ContainsFunc(t.open, func(c *command) bool { return c.ending != "" || c.message == nil })
}

func (t *table) judgeDesired(c *command, behind bool, now clock.Bounds) {
	if c.message == nil {
		t.end(c, Refused, c.refusal, now)
	} else {
		c.ready = !behind || t.isLatest(c)
	}
}

func (t *table) judgeAction(c *command, due map[string]bool, now clock.Bounds) {
	wasMisdated := c.Misdated
	standing, left := c.age(now)
	if c.Misdated != wasMisdated {
		t.touch(c)
	}
	if t.suspects(c) && !t.local && !c.ungauged && t.bornSinceBlind(c, now) {
		c.cleared = true
	}
	switch suspect, overtaken := t.suspects(c), c.message != nil && due[c.message.Topic]; {
	case suspect && c.ungauged && now.Known: // the rest of its backlog tells whether it came since the start
	case suspect && !overtaken && !now.Known && standing != stale && t.blindFor(c) != never:
		t.undated++
	case suspect:
		c.Quiet = c.Quiet || c.untraceable && t.doubts(c.identity) && standing == stale && !c.restored
		if c.message == nil {
			t.end(c, Refused, c.refusal+"; but it is from before the start, when other settings may have let it through", now)
		} else if t.doubts(c.identity) {
			t.end(c, Unknown, "it is older than this card's record of commands", now)
		} else {
			t.end(c, Unknown, "it is from before the start, and the gateway cannot rule out that its card is an old image", now)
		}
	case c.message == nil:
		t.end(c, Refused, c.refusal, now)
	case standing == fresh && !t.local && !c.Looked && c.untilDue(now) > 0:
		t.judgeEarly(c, left, overtaken, now)
	case standing == fresh:
		c.ready = !c.ungauged
	case standing == misdated && !c.Looked && !c.sawNobody:
		t.end(c, Refused, "its timestamp is ahead of the centre's clock, or missing, so its age cannot be told", now)
	case standing != undated && c.sawNobody && !c.Looked:
		t.end(c, NoSubscriber, "", now)
	case standing != undated && !now.Known && c.localLimit == never:
		t.end(c, Expired, "the gateway did not know the time", now)
	case standing != undated && c.Lead > 0:
		t.end(c, Expired, "it may have been too old, since its producer's clock has been ahead", now)
	case standing != undated:
		t.end(c, Expired, "", now)
	case overtaken:
		t.end(c, Expired, "it may have been too old, and a later command was due", now)
	case !now.Known && c.localLimit == never:
		t.undated++
	}
}

func (t *table) judgeEarly(c *command, left time.Duration, overtaken bool, now clock.Bounds) {
	switch {
	case c.untilDue(now) >= left:
		t.end(c, Refused, "its timestamp is too far ahead of the centre's clock", now)
	case overtaken:
		t.end(c, Refused, "its timestamp is ahead of the centre's clock, and a later command was due", now)
	default:
		c.early = true
	}
}

// makeRoom keeps one absent or stuck device from holding up all others, at the cost of the oldest commands of the busiest topic.
func (t *table) makeRoom(now clock.Bounds) {
	if !t.pressed || t.retain || t.freesRoom() || len(t.open) == 0 || now.Mono-max(t.progressAt, t.open[0].seen) < maxStandstill {
		return
	}
	counts, busiest := map[string]int{}, ""
	for _, c := range t.open {
		if c.ready || c.early {
			counts[c.message.Topic]++
			if counts[c.message.Topic] > counts[busiest] {
				busiest = c.message.Topic
			}
		}
	}
	left := (counts[busiest] + 7) / 8
	for _, c := range t.open {
		if left > 0 && (c.ready || c.early) && c.message.Topic == busiest {
			t.end(c, Refused, "too many commands were waiting", now)
			left--
			t.pressed = false // so that no more are refused before the feed has tried the room that this makes
		}
	}
}

// end stops a command from going to anyone who does not have it yet.
func (t *table) end(c *command, outcome Outcome, reason string, now clock.Bounds) {
	c.ending, c.Reason, c.endedAt, c.ready = outcome, reason, now.Mono, false
	c.recipients = slices.DeleteFunc(c.recipients, func(r recipient) bool { return r.handover == 0 })
	if !t.retain {
		for i := range c.recipients {
			t.withdraw(&c.recipients[i])
		}
	}
	t.touch(c)
}

// sweep decides the commands that have no more to wait for.
func (t *table) sweep(now clock.Bounds) {
	t.open = slices.DeleteFunc(t.open, func(c *command) bool {
		if c.ending != "" && !t.retain && now.Mono-c.endedAt >= giveUpAfter {
			for _, r := range slices.Clone(c.recipients) {
				t.settle(r.handover, outlet.Unconfirmed, now)
			}
		}
		if len(c.recipients) > 0 || c.ending == "" && !c.Looked {
			return false
		}
		t.bytes -= c.cost
		if c.message != nil {
			delete(t.idle, c.message.Topic)
		}
		t.decide(c)
		return true
	})
}

// decide gives a command its outcome, which nothing changes afterwards.
func (t *table) decide(c *command) {
	switch {
	case c.Acknowledged > 0:
		c.Outcome, c.Reason = Delivered, ""
	case c.Doubtful > 0:
		c.Outcome, c.Reason = Unknown, "it may have been sent, and was not acknowledged"
	case c.ending != "":
		c.Outcome = c.ending
	case c.Rejected > 0:
		c.Outcome, c.Reason = Refused, "the subscriber or its broker does not take it"
	case c.Unheard > 0:
		c.Outcome = NoSubscriber
	default:
		c.Outcome = Expired
	}
	c.message, c.recipients, c.ready = nil, nil, false
	t.decided = append(t.decided, c)
	t.advanceSerial() // an image from before now could deliver what the receipt calls undelivered
	t.touch(c)
}

func (t *table) charge(c *command, bytes int) { c.cost, t.bytes = c.cost+bytes, t.bytes+bytes }

func (t *table) touch(c *command) {
	if !c.changed {
		c.changed, t.changed = true, append(t.changed, c)
	}
}

// receiptsDue returns the oldest commands whose outcome is durable.
func (t *table) receiptsDue(most int) []*command {
	return slices.Clone(t.decided[:min(t.durable, most)])
}

// receiptsStored forgets the commands that receiptsDue last gave.
func (t *table) receiptsStored(count int) {
	for _, c := range t.decided[:count] {
		if !c.Quiet {
			t.counts.add(c.Outcome)
		}
	}
	t.decided, t.durable = slices.Delete(t.decided, 0, count), t.durable-count
}
