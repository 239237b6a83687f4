package downlink

import (
	"context"
	"log/slog"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"ferry/bridge/mirror"
	"ferry/bridge/outlet"
	"ferry/broker"
	"ferry/broker/progress"
	"ferry/configs"
	"ferry/internal/clock"
	"ferry/internal/throttle"
	"ferry/storage"
	"ferry/storage/state"
)

// Options describe a gateway's downlinks.
type Options struct {
	Downlinks []configs.Downlink // validated
	Broker    *broker.Broker
	Logger    *slog.Logger
	// Outlet returns this node's way to a downlink's devices, or nil.
	Outlet func(configs.Downlink) outlet.Outlet
	// Lend returns a mirror's way to its upstream, or nil while it does not run.
	Lend func(mirror string) *mirror.Loan
	// Place differs for a copy of the data folder. See PlaceOf.
	Place string
	// BootMarks is how the paths of files begin that last until the next boot.
	BootMarks string
}

// Set is a gateway's running downlinks. Reload and Close are for one goroutine.
type Set struct {
	options   Options
	downlinks atomic.Pointer[[]*downlink]
	seniority *seniority
	startEnds sync.Map // see endAtStart
	// stopForgetting returns once the last reload's forgetReaders has.
	stopForgetting func()
}

// Readers says what the broker must keep for these downlinks. It must know them before Start or Reload is called.
func Readers(downlinks []configs.Downlink, site string) (readers []progress.Spec) {
	for _, d := range downlinks {
		if d.Mirror == "" {
			readers = append(readers, specOf(d, site))
		}
	}
	return readers
}

func specOf(d configs.Downlink, site string) progress.Spec {
	topic := d.TopicFor(site)
	return progress.Spec{Kind: progress.Downlink, Name: d.Name + "@" + topic, Topics: []string{topic}, Output: broker.TopicReceipts}
}

// Start runs the downlinks until Close.
func Start(options Options) *Set {
	s := &Set{options: options, seniority: newSeniority(options.Broker.Clock()), stopForgetting: func() {}}
	s.downlinks.Store(new([]*downlink))
	ctx, cancel := context.WithTimeout(context.Background(), stopTime)
	defer cancel()
	forgetRemoved(ctx, options.Broker, options.Downlinks)
	s.Reload(options.Downlinks)
	return s
}

// Reload stops the downlinks that have gone, and starts again those whose keys or share of memory have changed.
// These go on from their ledgers, so a command that waits is judged by the new keys.
func (s *Set) Reload(downlinks []configs.Downlink) {
	before, next := *s.downlinks.Load(), make([]*downlink, len(downlinks))
	var leaving []*downlink
	for _, d := range before {
		i := slices.IndexFunc(downlinks, func(config configs.Downlink) bool { return reflect.DeepEqual(config, d.Downlink) })
		if i >= 0 && len(before) == len(downlinks) {
			next[i] = d
		} else {
			leaving = append(leaving, d)
		}
	}
	stopAll(leaving)
	s.distrustRemoved(downlinks)
	for i, config := range downlinks {
		if next[i] != nil {
			continue
		}
		d := s.newDownlink(config, len(downlinks))
		if j := slices.IndexFunc(before, func(old *downlink) bool { return old.Name == config.Name }); j >= 0 {
			earlier := before[j].status()
			d.past = earlier.Counts
			d.last.Store(earlier.Last)
		}
		d.start()
		next[i] = d
	}
	s.downlinks.Store(&next)
	s.stopForgetting()
	s.stopForgetting = launch(func(ctx context.Context) { forgetReaders(ctx, s.options.Broker.Progress()) })
}

// stopAll stops them side by side, since each may wait for acknowledgements and for the card.
func stopAll(downlinks []*downlink) {
	var stopping sync.WaitGroup
	for _, d := range downlinks {
		stopping.Go(d.stop)
	}
	stopping.Wait()
}

// distrustRemoved treats a downlink that has left the configuration as after a boot,
// since one of another name may deliver its commands before it comes back.
func (s *Set) distrustRemoved(downlinks []configs.Downlink) {
	s.dropMarksExcept(downlinks)
	for key := range s.startEnds.Range {
		if !slices.ContainsFunc(downlinks, func(d configs.Downlink) bool { return d.Name == key.(startEndKey).downlink }) {
			s.startEnds.Delete(key)
		}
	}
}

// launch runs a function in the background. stop ends its context and waits for it.
func launch(run func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { run(ctx) })
	return func() {
		cancel()
		running.Wait()
	}
}

// forgetReaders frees the topics of the downlinks that have left the configuration. Nothing else
// would, so it goes on trying. Each try is bounded, since a reload waits for it.
func forgetReaders(ctx context.Context, table *progress.Table) {
	for _, r := range table.Readers() {
		for bound := stopTime; r.Spec().Kind == progress.Downlink && r.Orphaned(); bound = min(2*bound, 8*stopTime) {
			try, cancel := context.WithTimeout(ctx, bound)
			_ = table.Forget(try, r.ID())
			cancel()
			if table.Reader(r.ID()) != r || !clock.Sleep(ctx, retryPause) {
				break
			}
		}
	}
}

// Close stops the downlinks. Call it before closing their outlets and mirrors.
func (s *Set) Close() {
	stopAll(*s.downlinks.Load())
	s.downlinks.Store(new([]*downlink))
	s.stopForgetting()
}

func (s *Set) newDownlink(config configs.Downlink, among int) *downlink {
	b := s.options.Broker
	d := &downlink{
		rules: rules{Downlink: config, site: b.SiteName(), node: b.NodeName(), maxPayload: b.MaxMessageBytes()},
		topic: config.TopicFor(b.SiteName()), broker: b, outlet: s.options.Outlet(config), set: s, began: b.Clock().Mono(),
		log:    throttle.Spaced(s.options.Logger.With("downlink", config.Name), time.Minute),
		memory: b.Budget().Clients.Part(b.Budget().Shares.Downlinks / among),
	}
	if d.outlet == nil {
		d.outlet = nowhere{}
	}
	return d
}

func (d *downlink) start() {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	d.stop = func() {
		cancel()
		running.Wait()
	}
	if d.Mirror == "" {
		d.session = d.broker.Progress().Reader(specOf(d.Downlink, d.site).ID()).Open(ctx, nil)
	}
	d.broker.Peers().Handle(d.service(), func(stream context.Context, from broker.Stream) {
		serveOutlet(ctx, stream, from, d.outlet, d.set.seniority)
	})
	origins := d.findOrigins(nil, never)
	running.Go(func() { d.supervise(ctx, origins) })
}

// forgetRemoved deletes this node's ledgers of the downlinks that have left the configuration, unless they owe receipts.
func forgetRemoved(ctx context.Context, b *broker.Broker, downlinks []configs.Downlink) {
	keys, owing := map[string][]state.Op{}, map[string]bool{}
	err := b.State().Scan(statePrefix, func(key string, _ []byte) error {
		name, rest, _ := strings.Cut(strings.TrimPrefix(key, statePrefix), "/")
		if !slices.ContainsFunc(downlinks, func(d configs.Downlink) bool { return d.Name == name }) {
			keys[name], owing[name] = append(keys[name], state.Op{Key: key}), owing[name] || strings.Contains(rest, "/"+commandKeys)
		}
		return nil
	})
	for name, ops := range keys {
		if err == nil && !owing[name] {
			_, _ = storage.WriteAll(ctx, b.State(), ops) // the next start tries again
		}
	}
}
