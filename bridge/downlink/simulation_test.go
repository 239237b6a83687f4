package downlink

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"time"

	"ferry/bridge/outlet"
	"ferry/configs"
	"ferry/internal/clock"
	"ferry/storage/batch"
)

const (
	simExpiry  = 20 * time.Second
	simDevices = 3
	simNodes   = 2
)

var simEpoch = time.Date(2026, 3, 1, 0, 0, 0, 0, time.UTC)

// world is a centre, a site of two nodes and some devices around one table. It plays the runner, and crashes it at any step.
type world struct {
	t      *testing.T
	random *rand.Rand
	rules  rules
	time   time.Duration // the centre's, from simEpoch
	boots  bool          // crashes may also lose the boot mark, and put an image back

	log      []*simCommand
	receipts map[identity]Outcome // at the centre
	unsent   map[identity]Outcome // on the card

	ledger, backup map[string][]byte
	folder         uint64
	mark           serial // the boot mark
	starts         int64  // at the centre
	// held has the outcomes that a restored image had stored, whose receipts it may send again.
	held map[identity]Outcome

	table            *table // nil while the gateway is off
	boot             time.Duration
	known, connected bool
	registered       bool
	doubt            time.Duration // how uncertain the time is
	cursor           int64
	audited          map[identity]Outcome

	devices [simDevices]simDevice
	out     []*simHandover
}

type simCommand struct {
	record    batch.Record
	born      time.Duration
	repeats   bool
	forbidden bool
	got       [simDevices]bool
}

type simDevice struct {
	node       int
	connection uint64 // zero while it is away
	since      time.Duration
	last       int64 // the offset of the last command that it got for its own topic
}

type simHandover struct {
	outlet.Handover
	device int
	sent   bool
}

func (w *world) now() clock.Bounds {
	now := simEpoch.Add(w.time)
	return clock.Bounds{Mono: w.time - w.boot, Known: w.known, Earliest: now.Add(-w.doubt), Latest: now.Add(w.doubt / 3)}
}

func (w *world) produce() {
	c := &simCommand{born: w.time}
	offset, topic := int64(len(w.log)), fmt.Sprint("set/", w.random.IntN(simDevices+2)) // the last two are for all and for nobody
	c.record = batch.Record{Offset: offset, Timestamp: simEpoch.Add(w.time).UnixMilli(), Value: fmt.Append(nil, offset)}
	guid := fmt.Append(nil, offset)
	switch w.random.IntN(20) {
	case 0:
		topic, c.forbidden = "other", true
	case 1:
		c.record.Timestamp += time.Hour.Milliseconds()
	case 2:
		if offset > 0 {
			original := w.log[w.random.Int64N(offset)].record
			guid, c.repeats, topic = original.Headers[0].Value, true, string(original.Key)
		}
	}
	c.record.Key, c.record.Headers = []byte(topic), []batch.Header{{Key: []byte("ferry-guid"), Value: guid}}
	w.log = append(w.log, c)
}

func (w *world) start() {
	w.boot, w.known, w.connected, w.registered, w.audited = w.time, false, false, false, nil
	w.table = newTable(&w.rules, 12*600, w.folder, false)
	for _, key := range slices.Sorted(maps.Keys(w.ledger)) {
		w.table.load(key, w.ledger[key])
	}
	w.table.compareMark(w.mark)
	w.table.resume(w.now())
}

// stop is runner.land.
func (w *world) stop() {
	w.finish(func(*simHandover) bool { return true }, outlet.Returned)
	w.table.sweep(w.now())
	w.table.noteStop()
	w.save(true, false)
	if w.random.IntN(2) == 0 && len(w.unsent) == 0 {
		w.backup = maps.Clone(w.ledger)
	}
	w.crash()
}

func (w *world) crash() {
	w.table, w.out = nil, nil
	if w.boots && w.random.IntN(2) == 0 {
		w.mark = serial{}
	}
	switch choice := w.random.IntN(20); {
	case choice == 0:
		clear(w.ledger)
		clear(w.unsent)
	case w.backup != nil && (choice == 1 || w.boots && choice < 5):
		w.restore(choice > 1)
	case choice >= 17:
		w.time += 3 * simExpiry
	}
}

// restore puts the backup back, as a copy of the folder or as an image that nothing on the card gives away.
func (w *world) restore(image bool) {
	w.ledger = maps.Clone(w.backup)
	clear(w.unsent)
	if !image {
		w.folder++
		return
	}
	stored := newTable(&w.rules, 0, 0, false)
	for key, value := range w.ledger {
		stored.load(key, value)
	}
	for id, c := range stored.unread {
		w.held[id] = c.Outcome
	}
}

func (w *world) feed() {
	if end := int64(len(w.log)); !w.connected {
		w.cursor, w.connected = w.table.begin([]extent{{log: 1, end: end, endAtStart: end}})[0], true
		return
	}
	if !w.registered {
		if w.table.trustsInherited() && w.table.start.Next != w.starts {
			w.table.doubtInherited()
		}
		w.starts, w.registered = w.starts+1, true
		w.table.start, w.table.unsavedStart = start{Next: w.starts}, true
	}
	for ; w.cursor < int64(len(w.log)); w.cursor++ {
		a, _ := w.rules.read(0, &w.log[w.cursor].record)
		if w.table.inherits(a.identity) {
			if w.audited == nil {
				w.audited = maps.Clone(w.receipts)
				ids := map[identity]struct{}{}
				for id := range w.receipts {
					ids[id] = struct{}{}
				}
				w.table.audit(ids)
			}
			_, a.receipted = w.audited[a.identity]
		}
		if !w.table.take(a, w.now()) {
			return
		}
	}
	w.table.reach(0, w.cursor)
	w.table.parts[0].behind = false
}

// pass is runner.pass. If it is risky, the power may fail in the middle of its write or right after it.
func (w *world) pass(risky bool) {
	topics := w.table.review(w.now())
	w.table.looking(topics)
	views := make([]outlet.View, simNodes)
	for node := range views {
		views[node] = outlet.View{Now: w.time, Subscribers: make([][]outlet.Subscriber, len(topics))}
		for i, topic := range topics {
			for number, d := range w.devices {
				s := outlet.Subscriber{ID: fmt.Sprint(number)}
				if d.node == node {
					s.Connection, s.Since = d.connection, d.since
				}
				if topic == fmt.Sprint("set/", number) || topic == fmt.Sprint("set/", simDevices) {
					views[node].Subscribers[i] = append(views[node].Subscribers[i], s)
				}
			}
		}
	}
	handovers := w.table.plan(topics, views, w.now())
	for _, withdrawn := range w.table.takeWithdrawals() {
		w.finish(func(h *simHandover) bool { return h.ID == withdrawn.handover }, outlet.Returned)
	}
	cut := risky && w.random.IntN(60) == 0
	if w.save(w.random.IntN(10) == 0, cut); cut {
		w.crash()
		return
	}
	for _, h := range slices.Concat(handovers...) {
		w.out = append(w.out, &simHandover{Handover: h, device: int(h.To.ID[0] - '0')})
	}
}

// save is runner.save, or the part of it that comes before a cut.
func (w *world) save(all, cut bool) {
	advanced := w.table.unsavedSerial
	ops, decided := w.table.changes(all)
	if cut {
		ops = ops[:w.random.IntN(len(ops)+1)]
	} else if advanced {
		w.mark = w.table.serial
	}
	for _, op := range ops {
		w.ledger[op.Key] = op.Value
	}
	w.table.durable += decided
}

// finish settles handovers: as unconfirmed if they were sent.
func (w *world) finish(which func(*simHandover) bool, unsent outlet.Fate) {
	w.out = slices.DeleteFunc(w.out, func(h *simHandover) bool {
		if which(h) && h.sent {
			w.table.settle(h.ID, outlet.Unconfirmed, w.now())
		} else if which(h) {
			w.table.settle(h.ID, unsent, w.now())
		}
		return which(h)
	})
}

// serve lets one device take its next command, or acknowledge its oldest.
func (w *world) serve(device int) {
	w.finish(func(h *simHandover) bool { return w.time > h.Until }, outlet.Lapsed)
	i := slices.IndexFunc(w.out, func(h *simHandover) bool { return h.device == device })
	if i >= 0 && w.out[i].sent && w.random.IntN(2) == 0 {
		w.table.settle(w.out[i].ID, outlet.Acknowledged, w.now())
		w.out = slices.Delete(w.out, i, i+1)
		return
	}
	if i = slices.IndexFunc(w.out, func(h *simHandover) bool { return h.device == device && !h.sent }); i < 0 {
		return
	}
	var offset int64
	h, d := w.out[i], &w.devices[device]
	_, _ = fmt.Sscan(string(h.Message.Payload), &offset)
	c := w.log[offset]
	switch own := h.Message.Topic == fmt.Sprint("set/", device); {
	case w.time+outlet.Transit >= c.born+simExpiry:
		w.t.Fatalf("command %d was delivered at the age of %v", offset, w.time-c.born)
	case c.got[device] || c.repeats || c.forbidden:
		w.t.Fatalf("command %d was delivered twice, or is forbidden: %+v", offset, c)
	case own && offset < d.last:
		w.t.Fatalf("command %d came after %d", offset, d.last)
	case own:
		d.last = offset
	}
	c.got[device], h.sent = true, true
}

func (w *world) move(device int, away bool) {
	d := &w.devices[device]
	d.node, d.connection, d.since = w.random.IntN(simNodes), w.random.Uint64()|1, w.time
	if away {
		d.connection = 0
	}
	if w.table != nil { // what was sent stays unsettled, as it does in a session
		w.finish(func(h *simHandover) bool { return h.device == device && !h.sent }, outlet.Returned)
		clear(w.table.idle)
	}
}

func (w *world) storeReceipts() {
	due := w.table.receiptsDue(5)
	for _, c := range due {
		delete(w.ledger, c.key())
		earlier, twice := w.receipts[c.identity]
		if _, waits := w.unsent[c.identity]; !c.Quiet && (waits || twice && w.held[c.identity] != c.Outcome) {
			w.t.Fatalf("command %d has a second receipt, %s after %s", c.Offset, c.Outcome, earlier)
		} else if !c.Quiet {
			w.unsent[c.identity] = c.Outcome
		}
	}
	w.table.receiptsStored(len(due))
}

func (w *world) step(faults bool) {
	w.time += time.Duration(w.random.Int64N(int64(60 * time.Millisecond)))
	switch choice := w.random.IntN(200); {
	case choice < 8 && faults:
		w.produce()
	case choice < 10:
		w.move(w.random.IntN(simDevices), faults && w.random.IntN(2) == 0)
	case w.table == nil:
		if choice < 20 {
			w.start()
		}
	case choice == 10 && faults && w.random.IntN(3) == 0:
		[]func(){w.crash, w.crash, w.stop}[w.random.IntN(3)]()
	case choice == 11 && len(w.unsent) == 0:
		w.backup = maps.Clone(w.ledger)
	case choice < 13:
		w.connected, w.table.pressed = false, false
	case choice < 20:
		w.known, w.doubt = true, time.Duration(w.random.Int64N(int64(3*time.Second)))
	case choice < 50:
		w.feed()
	case choice < 100:
		w.pass(faults)
	case choice < 115:
		w.storeReceipts()
	case choice < 120:
		maps.Copy(w.receipts, w.unsent)
		clear(w.unsent)
	default:
		w.serve(w.random.IntN(simDevices))
	}
}

func TestSimulation(t *testing.T) {
	t.Parallel()
	seeds, outcomes := uint64(80), map[bool]map[Outcome]int{false: {}, true: {}}
	if os.Getenv("FERRY_LONG") == "1" {
		seeds = 6000
	}
	for seed := range seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			w := &world{
				t: t, random: rand.New(rand.NewPCG(seed, 0)), boots: seed%2 == 1,
				ledger: map[string][]byte{}, receipts: map[identity]Outcome{}, unsent: map[identity]Outcome{}, held: map[identity]Outcome{},
				rules: rules{Downlink: configs.Downlink{Mirror: "central", Topic: "{node}", Publish: []string{"set/+"}, Expiry: simExpiry}, maxPayload: 100},
			}
			for i := range 7000 {
				w.step(i < 4000)
			}
			for offset, c := range w.log {
				outcome, got := w.receipts[identity{0, int64(offset), c.record.Timestamp}], slices.Contains(c.got[:], true)
				outcomes[w.boots][outcome]++
				if c.repeats != (outcome == "") || outcome == Delivered && !got || got && outcome != Delivered && outcome != Unknown {
					t.Errorf("command %d has the receipt %q: %+v", offset, outcome, c)
				}
			}
			if left := len(w.table.open) + len(w.table.unread) + len(w.table.decided) + len(w.table.handovers) + w.table.bytes; left != 0 {
				t.Errorf("the table has not emptied: %+v", w.table)
			}
		})
	}
	t.Log(outcomes)
	// Each boot after a crash puts a whole outage's commands in doubt.
	if plain, boots := outcomes[false], outcomes[true]; len(plain) != 6 || plain[Delivered] < plain[Unknown] || len(boots) != 6 || 2*boots[Delivered] < boots[Unknown] {
		t.Errorf("the outcomes show too little: %v", outcomes)
	}
}
