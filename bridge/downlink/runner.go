package downlink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"ferry/bridge/outlet"
	"ferry/internal/clock"
	"ferry/internal/wake"
	"ferry/storage"
	"ferry/storage/state"
)

const (
	// reviewEvery is how often waiting commands are judged again.
	reviewEvery = 100 * time.Millisecond
	// saveEvery spares the card a write for each record that is for another gateway.
	saveEvery = 30 * time.Second
	// answerTime is how long another node may take over a look.
	answerTime = time.Second
	// How long a stop waits for acknowledgements, and then for the card.
	landingTime, stopTime = 500 * time.Millisecond, 2 * time.Second
)

// runner does the I/O of one table, for as long as this node has the role and its writes succeed.
type runner struct {
	*downlink
	role    role
	state   storage.State
	onCard  bool // that is this node's own state, which nobody else writes and which can go back in time
	prefix  string
	mark    bootMark
	ports   []outlet.Port // this node's first
	scanner scanner       // the feed's
	broken  bool          // a write has failed, so no other may follow
	// These are signals: to the deliveries, to the feed and to the receipts.
	work, room, receiptsDue chan struct{}
	feeding                 sync.Mutex // one goroutine at a time waits for room

	mu      sync.Mutex
	table   *table
	charged int
	needed  int64 // the durable ledger needs no command of a local topic before this offset
	// Each problem is empty while its part works.
	feedProblem, outletProblem, receiptProblem string
	linkDown, reading                          bool
}

func (r *runner) now() clock.Bounds { return r.broker.Time().Bounds() }

// update changes the table, and has the deliveries look at it.
func (r *runner) update(change func(*table)) {
	r.mu.Lock()
	change(r.table)
	r.mu.Unlock()
	wake.Signal(r.work)
}

// Changed implements outlet.Listener.
func (r *runner) Changed() {
	r.update(func(t *table) {
		clear(t.idle)
		t.lapseSurvey() // a source's broker may have been away for long
	})
	wake.Signal(r.room)
}

// Settled implements outlet.Listener.
func (r *runner) Settled(id uint64, fate outlet.Fate) {
	r.update(func(t *table) { t.settle(id, fate, r.now()) })
}

// note sets a problem, or clears it for a nil error, and logs a change.
func (r *runner) note(problem *string, what string, err error) {
	text := ""
	if errors.Is(err, context.Canceled) {
		return
	} else if err != nil {
		text = fmt.Sprintf("%s: %v", what, err)
	}
	r.mu.Lock()
	changed := *problem != text
	*problem = text
	r.mu.Unlock()
	if changed && err != nil {
		r.log.Warn("a downlink is held up", "cause", text)
	}
}

// give hands a record to the table, and waits for room.
func (r *runner) give(ctx context.Context, a arrival) error {
	r.feeding.Lock()
	defer r.feeding.Unlock()
	for {
		var taken bool
		var unsurveyed map[int32]int64
		r.update(func(t *table) {
			taken = t.take(a, r.now())
			if !taken {
				unsurveyed = t.beginSurvey()
			}
		})
		if taken {
			return nil
		}
		if err := r.awaitRoom(ctx, unsurveyed); err != nil {
			r.update(func(t *table) { t.pressed = false })
			return err
		}
	}
}

func (r *runner) awaitRoom(ctx context.Context, unsurveyed map[int32]int64) error {
	if len(unsurveyed) > 0 {
		return r.runSurvey(ctx, unsurveyed)
	}
	select {
	case <-r.room:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// run returns when ctx ends, or a write fails. The next runner goes on from the ledger, as after a crash.
func (r *runner) run(ctx context.Context, feed func(context.Context)) error {
	r.ports = r.openPorts(r)
	var helpers sync.WaitGroup
	helping, stop := context.WithCancel(ctx)
	helpers.Go(func() { feed(helping) })
	helpers.Go(func() { r.writeReceipts(helping) })
	err := r.deliver(ctx)
	stop()
	helpers.Wait()
	if ctx.Err() != nil {
		err = nil
		r.land()
	}
	for _, port := range r.ports {
		port.Close()
	}
	r.memory.Release(r.charged)
	return err
}

func (r *runner) deliver(ctx context.Context) error {
	bySeniority := !r.onCard && r.Mirror != ""
	if bySeniority {
		r.set.seniority.await(ctx)
	}
	saved := time.Now().Add(-saveEvery)
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		select {
		case <-r.work:
		case <-timer.C:
		case <-ctx.Done():
			return nil
		}
		r.mu.Lock()
		all := time.Since(saved) >= saveEvery
		if bySeniority {
			r.table.joinedAt = r.set.seniority.began()
		}
		topics := r.table.review(r.now())
		r.table.looking(topics)
		r.mu.Unlock()
		if all {
			saved = time.Now()
		}
		if err := r.pass(ctx, topics, all); err != nil {
			return err
		}
		r.mu.Lock()
		next := saveEvery
		if len(r.table.open) > 0 {
			next = reviewEvery
		}
		r.memory.Force(r.table.bytes - r.charged)
		r.charged = r.table.bytes
		r.mu.Unlock()
		timer.Reset(next)
	}
}

// pass looks, decides, makes that durable, and only then hands over.
func (r *runner) pass(ctx context.Context, topics []string, all bool) error {
	handovers := make([][]outlet.Handover, len(r.ports))
	if len(topics) > 0 {
		views := r.look(ctx, topics)
		r.mu.Lock()
		handovers = r.table.plan(topics, views, r.now())
		r.mu.Unlock()
	}
	r.withdraw()
	err := r.save(ctx, all, func() error { return r.expectEchoes(ctx, handovers) })
	for i, list := range handovers {
		if err == nil && len(list) > 0 {
			r.ports[i].Hand(list)
			r.update(func(t *table) { t.progressAt = r.now().Mono })
			continue
		}
		for _, h := range list {
			r.Settled(h.ID, outlet.Returned)
		}
	}
	return err
}

func (r *runner) look(ctx context.Context, topics []string) []outlet.View {
	ctx, cancel := context.WithTimeout(ctx, answerTime)
	defer cancel()
	views, failures := make([]outlet.View, len(r.ports)), make([]error, len(r.ports))
	var others sync.WaitGroup
	for i := 1; i < len(r.ports); i++ {
		others.Go(func() { views[i], failures[i] = r.ports[i].Look(ctx, topics) })
	}
	views[0], failures[0] = r.ports[0].Look(ctx, topics)
	others.Wait()
	r.note(&r.outletProblem, "commands wait", cmp.Or(failures...))
	return views
}

// expectEchoes tells every node that has the source. Only the one that is to publish must have heard.
func (r *runner) expectEchoes(ctx context.Context, handovers [][]outlet.Handover) error {
	var messages []*outlet.Message
	for _, list := range handovers {
		for _, h := range list {
			messages = append(messages, h.Message)
		}
	}
	if r.Source == "" || len(messages) == 0 {
		return nil
	}
	for _, port := range r.ports[1:] {
		ctx, cancel := context.WithTimeout(ctx, answerTime)
		_ = port.Expect(ctx, messages) // a node that does not answer is cut off, and its port returns what it is handed
		cancel()
	}
	return r.ports[0].Expect(ctx, messages)
}

func (r *runner) withdraw() {
	r.mu.Lock()
	withdrawals := r.table.takeWithdrawals()
	r.mu.Unlock()
	for _, w := range withdrawals {
		r.ports[w.port].Withdraw(w.handover)
	}
}

// save makes the table's changes durable. What meanwhile writes can share their sync.
func (r *runner) save(ctx context.Context, all bool, meanwhile func() error) error {
	r.mu.Lock()
	serial, advanced := r.table.serial, r.table.unsavedSerial
	ops, decided := r.table.changes(all)
	needed := max(r.needed, r.table.neededFrom(r.role.partition.Index()))
	r.mu.Unlock()
	if len(ops) == 0 && needed == r.needed {
		return nil
	}
	for i := range ops {
		ops[i].Key = r.prefix + ops[i].Key
	}
	// A stop must not cut a write short, or the next one could hold a position without these entries.
	bounded, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(stopTime, cancel) })()
	err := r.write(bounded, ops, meanwhile)
	if err != nil {
		r.broken = true
		return fmt.Errorf("its record of commands cannot be stored: %w", err)
	}
	if advanced && r.mark != "" {
		if err := r.mark.write(serial); err != nil {
			r.log.Warn("a downlink cannot leave its boot mark, so it will take a restart for a boot", "cause", err)
		}
	}
	r.mu.Lock()
	r.table.durable, r.needed = r.table.durable+decided, needed
	r.mu.Unlock()
	wake.Signal(r.receiptsDue)
	return nil
}

// write waits for each step, since the cluster's state may refuse one and take the next.
func (r *runner) write(ctx context.Context, ops []state.Op, meanwhile func() error) error {
	for step := range storage.Steps(r.state, ops) {
		commit, err := r.state.Write(ctx, step...)
		ops = ops[len(step):]
		if err == nil && len(ops) == 0 {
			err = meanwhile()
		}
		if err != nil {
			return err
		}
		commit.Hurry(1)
		if err := commit.Wait(ctx); err != nil {
			return err
		}
	}
	return nil
}

// land takes back what has not been sent and gives the rest a moment, so that a clean stop leaves little in doubt.
func (r *runner) land() {
	landed := func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		return len(r.table.handovers) == 0
	}
	await := func() {
		for began := time.Now(); !landed() && time.Since(began) < landingTime/2; {
			time.Sleep(landingTime / 100)
		}
	}
	await()
	r.update((*table).withdrawAll)
	r.withdraw()
	await()
	if r.broken {
		return
	}
	r.update(func(t *table) {
		t.sweep(r.now())
		t.noteStop()
	})
	stopped, cancel := context.WithCancel(context.Background())
	cancel()
	_ = r.save(stopped, true, func() error { return nil }) // what is not stored is as after a crash
}
