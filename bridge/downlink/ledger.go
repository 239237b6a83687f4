package downlink

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"ferry/internal/clock"
	"ferry/internal/mustjson"
	"ferry/storage/state"
)

// The ledger's keys, after a runner's prefix.
const (
	commandKeys  = "c/" // <partition>/<offset>/<timestamp>
	guidKeys     = "g/" // <page>
	positionKeys = "p/" // <partition>
	serialKey    = "n/"
	startKey     = "s/"
)

// maxWaiting bounds the absent subscribers that an entry names. After a restart any others do not get the command.
const maxWaiting = 256

// position is how far a partition has been read. Every command below Next has an entry, or has had its receipt.
type position struct {
	Log  uint64 `json:"log"`
	Next int64  `json:"next"`
	// DoubtEnd follows the commands that a life of this gateway which the ledger does not know of may have delivered.
	DoubtEnd int64  `json:"doubt_end,omitempty"`
	Folder   uint64 `json:"folder,omitempty"`
	// UnprovenEnd follows the commands that came before a run for whose ledger nothing vouched. That ledger may be whole,
	// or an old image, so nothing shows whether they have been delivered.
	UnprovenEnd int64 `json:"unproven_end,omitempty"`
	// Lead is how far the producer's clock has been seen ahead of the centre's, last when it said LeadAt.
	Lead   time.Duration `json:"lead,omitempty"`
	LeadAt int64         `json:"lead_at,omitempty"`
}

// entry is what the ledger has of a command. Its payload stays in the topic.
type entry struct {
	// Topic outlasts a change of the configuration, for the receipt.
	Topic     string `json:"topic"`
	MQTTTopic string `json:"mqtt_topic,omitempty"`
	GUID      string `json:"guid,omitempty"`
	Misdated  bool   `json:"misdated,omitempty"`
	// Lead is how much older it may be than its timestamp says.
	Lead time.Duration `json:"lead,omitempty"`
	// Quiet says that it gets no receipt, since it has had one or may have.
	Quiet bool `json:"quiet,omitempty"`

	// Looked says that its subscribers are fixed. Only those in Waiting may still be sent it.
	Looked       bool     `json:"looked,omitempty"`
	Waiting      []uint64 `json:"waiting,omitempty"`
	Subscribers  int      `json:"subscribers,omitempty"`
	Acknowledged int      `json:"acknowledged,omitempty"`
	Doubtful     int      `json:"doubtful,omitempty"`
	Rejected     int      `json:"rejected,omitempty"`
	Unheard      int      `json:"unheard,omitempty"`

	Outcome Outcome `json:"outcome,omitempty"`
	Reason  string  `json:"reason,omitempty"`
}

func (id identity) key() string {
	return fmt.Sprintf("%s%d/%d/%d", commandKeys, id.Partition, id.Offset, id.Timestamp)
}

// stored counts each unsettled handover as doubtful, which is what a crash makes of it.
func (c *command) stored() entry {
	e := c.entry
	for _, r := range c.recipients {
		if r.handover != 0 {
			e.Doubtful++
		} else if len(e.Waiting) < maxWaiting {
			e.Waiting = append(e.Waiting, r.id)
		}
	}
	return e
}

// changes returns the writes that bring the ledger up to date, without the runner's prefix, and how many outcomes
// they hold. Any first part of them is safe to recover from. Unless all is set, it leaves out positions that have moved alone.
func (t *table) changes(all bool) (ops []state.Op, decided int) {
	if len(t.changed) == 0 && !all && !t.unsavedDoubt && !t.unsavedStart && !t.unsavedSerial {
		return nil, 0
	}
	for _, c := range t.changed {
		c.changed, ops = false, append(ops, state.Op{Key: c.key(), Value: mustjson.Marshal(c.stored())})
		if c.Outcome != "" {
			decided++
		}
	}
	t.changed, t.unsavedDoubt = nil, false
	ops = t.guids.appendChanges(ops)
	for _, partition := range slices.Sorted(maps.Keys(t.parts)) {
		if p := t.parts[partition]; p.changed {
			p.changed, ops = false, append(ops, state.Op{Key: positionKeys + strconv.Itoa(int(partition)), Value: mustjson.Marshal(p.position)})
		}
	}
	// These two are last, since they end the evidence for any doubt in the positions.
	if t.unsavedSerial {
		t.unsavedSerial, ops = false, append(ops, state.Op{Key: serialKey, Value: mustjson.Marshal(t.serial)})
	}
	if t.unsavedStart {
		t.unsavedStart, ops = false, append(ops, state.Op{Key: startKey, Value: mustjson.Marshal(t.start)})
	}
	return ops, decided
}

// newTable returns a table that is to be given its ledger through load, and then resume.
func newTable(s *rules, maxBytes int, folder uint64, forgetful bool) *table {
	return &table{
		topic: s.TopicFor(s.site), retain: s.Retain, local: s.Mirror == "", maxBytes: maxBytes, folder: folder, forgetful: forgetful, joinedAt: never,
		parts: map[int32]*part{}, unread: map[identity]*command{}, handovers: map[uint64]*command{}, idle: map[string]bool{},
	}
}

// load takes one key of the ledger. One that cannot be read makes the rest doubtful.
func (t *table) load(key string, value []byte) {
	var err error
	switch kind, name := key[:min(len(key), 2)], key[min(len(key), 2):]; kind {
	case positionKeys:
		p, partition := new(part), int32(0)
		_, err = fmt.Sscan(name, &partition)
		if err == nil {
			err = json.Unmarshal(value, &p.position)
		}
		p.read = p.Next
		if err == nil {
			t.parts[partition] = p
		}
	case commandKeys:
		c := &command{restored: true}
		_, err = fmt.Sscan(strings.ReplaceAll(name, "/", " "), &c.Partition, &c.Offset, &c.Timestamp)
		if err == nil {
			t.unread[c.identity] = c
			err = json.Unmarshal(value, &c.entry)
		}
	case serialKey:
		err = json.Unmarshal(value, &t.serial)
	case startKey:
		err = json.Unmarshal(value, &t.start)
	case guidKeys:
		t.guids.load(value)
	}
	t.forgetful = t.forgetful || err != nil
}

// resume takes up the commands that an earlier run left. None is sent again to anyone who may have it.
func (t *table) resume(now clock.Bounds) {
	t.blindAt, t.progressAt = now.Mono, now.Mono
	if len(t.parts) > 0 {
		t.settleAt = now.Mono + settleTime
	}
	for _, p := range t.parts {
		if t.forgetful { // stored at once, since the next start will not know
			p.Folder, p.changed, t.unsavedDoubt = ^t.folder, true, true
		}
	}
	commands := slices.SortedFunc(maps.Values(t.unread), func(a, b *command) int { return a.compare(b.identity) })
	for _, c := range commands {
		for _, id := range c.Waiting {
			c.recipients = append(c.recipients, recipient{id: id})
		}
		c.Waiting = nil
		p := t.parts[c.Partition]
		switch {
		case p == nil || c.Offset >= p.Next: // its write was cut short, so it is read in its turn
		case c.Outcome != "" && p.Folder == t.folder && c.Offset >= p.DoubtEnd: // otherwise the centre may have its receipt
			delete(t.unread, c.identity)
			t.decided, t.durable = append(t.decided, c), t.durable+1
		default:
			p.read = min(p.read, c.Offset)
		}
		if t.unread[c.identity] != nil && c.Outcome != "" {
			c.ending, c.Outcome = c.Outcome, ""
		}
		if t.retain && c.Acknowledged == 0 && c.ending == "" {
			c.Looked, c.recipients = false, nil
		}
	}
}

func (id identity) compare(other identity) int {
	return cmp.Or(cmp.Compare(id.Partition, other.Partition), cmp.Compare(id.Offset, other.Offset), cmp.Compare(id.Timestamp, other.Timestamp))
}

// The table remembers the newest guidPages pages of guidsInPage GUIDs.
const guidPages, guidsInPage = 128, 64

// guids recognises a command that has come before.
type guids struct {
	pages   [guidPages][]uint64
	current uint64 // counts all pages that have been begun
	known   map[uint64]struct{}
	changed []uint64
}

// add reports whether a GUID is new.
func (g *guids) add(guid uint64) bool {
	if _, known := g.known[guid]; known {
		return false
	}
	if len(g.pages[g.current%guidPages]) == guidsInPage {
		g.current++
		for _, old := range g.pages[g.current%guidPages] {
			delete(g.known, old)
		}
		g.pages[g.current%guidPages] = nil
	}
	g.put(g.current, guid)
	if !slices.Contains(g.changed, g.current) {
		g.changed = append(g.changed, g.current)
	}
	return true
}

func (g *guids) put(page, guid uint64) {
	if g.known == nil {
		g.known = map[uint64]struct{}{}
	}
	g.pages[page%guidPages], g.known[guid] = append(g.pages[page%guidPages], guid), struct{}{}
}

func (g *guids) appendChanges(ops []state.Op) []state.Op {
	for _, page := range g.changed[max(len(g.changed)-guidPages, 0):] {
		value := binary.BigEndian.AppendUint64(nil, page)
		for _, guid := range g.pages[page%guidPages] {
			value = binary.BigEndian.AppendUint64(value, guid)
		}
		ops = append(ops, state.Op{Key: guidKeys + strconv.FormatUint(page%guidPages, 10), Value: value})
	}
	g.changed = nil
	return ops
}

func (g *guids) load(value []byte) {
	if len(value) < 8 || len(value)%8 != 0 || len(value) > 8*(1+guidsInPage) {
		return
	}
	page := binary.BigEndian.Uint64(value)
	g.current = max(g.current, page)
	for guid := range slices.Chunk(value[8:], 8) {
		g.put(page, binary.BigEndian.Uint64(guid))
	}
}
