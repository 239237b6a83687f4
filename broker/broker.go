// Package broker is Ferry without its sockets: topics and partitions, the one
// append path and the one read path, what mirrors are owed, and the upkeep
// that keeps the log within its bounds.
package broker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"ferry/broker/dedup"
	"ferry/internal/clock"
	"ferry/storage"
	"ferry/storage/state"
	"ferry/storage/vfs"
)

// Options configure a Broker. Zero values give the product's defaults, except
// that MinFree, CommitInterval and DedupWindow take zero for none.
type Options struct {
	DataDir string
	FS      vfs.FS
	Clock   clock.Clock
	Logger  *slog.Logger

	NodeID          int32
	NodeName        string
	ClusterName     string
	MemoryLimit     int64
	MaxMessageBytes int

	MaxBytes   int64
	MinFree    int64
	DropOldest bool
	// SyncInterval, if set, acknowledges first and syncs this often.
	SyncInterval   time.Duration
	CommitInterval time.Duration
	DedupWindow    int

	DefaultPartitions int32
	DefaultSettings   map[string]string // by Kafka's topic setting names
	Topics            []TopicSpec       // created or brought up to date at start
	Mirrors           []HoldSpec

	// Cluster is nil on a single node. DataNodes are the ids of all nodes that hold records.
	Cluster                  Cluster
	DataNodes                []int32
	DefaultReplicationFactor int32

	// OpenState opens the state database. By default that is Badger, or on any
	// file system but the real one, a stand-in that lives there.
	OpenState func(dir string) (db state.DB, lost bool, err error)
	// JournalBytes overrides the size of each half of the journal.
	JournalBytes int64
	// ManualUpkeep leaves retention, packing and compaction to calls of Upkeep.
	ManualUpkeep bool
}

func (o Options) withDefaults() Options {
	o.DataDir = cmp.Or(o.DataDir, "data")
	o.FS = cmp.Or(o.FS, vfs.OS)
	o.Clock = cmp.Or(o.Clock, clock.System)
	o.Logger = cmp.Or(o.Logger, slog.New(slog.DiscardHandler))
	o.MemoryLimit = cmp.Or(o.MemoryLimit, 64<<20)
	o.MaxMessageBytes = cmp.Or(o.MaxMessageBytes, 1<<20)
	o.MaxBytes = cmp.Or(o.MaxBytes, 1<<30)
	o.DefaultPartitions = cmp.Or(o.DefaultPartitions, 4)
	if len(o.DataNodes) == 0 {
		o.DataNodes = []int32{o.NodeID}
	}
	if o.OpenState == nil {
		o.OpenState = func(dir string) (state.DB, bool, error) {
			if o.FS != vfs.OS {
				return state.OpenOn(o.FS, dir)
			}
			return state.Open(state.Options{Dir: dir, Logger: o.Logger})
		}
	}
	return o
}

// commitSpacing is the time between syncs. A cluster replicates only what is
// synced, so there SyncInterval does no more than acknowledge acks=1 early.
func (o *Options) commitSpacing() time.Duration {
	if o.Cluster != nil {
		return o.CommitInterval
	}
	return cmp.Or(o.SyncInterval, o.CommitInterval)
}

// maxMessageCeiling keeps a batch within what storage will scan.
const maxMessageCeiling = 15 << 20

// Check reports what Open would refuse, without touching the disk.
func (o Options) Check() error {
	o = o.withDefaults()
	var errs []error
	if most := int(min(int64(budgetFor(o.MemoryLimit)/3), o.MaxBytes/16, maxMessageCeiling)); o.MaxMessageBytes > most {
		errs = append(errs, fmt.Errorf("max_message_bytes: at most %d with this memory_limit and storage.max_bytes, "+
			"and never over 15MiB: lower it, or raise those", most))
	}
	if most := min(o.MemoryLimit/4/dedup.BytesPerKey, o.MaxBytes/100); int64(o.DedupWindow) > most {
		errs = append(errs, fmt.Errorf("dedup.window: at most %d with this memory_limit and storage.max_bytes: "+
			"lower it, or raise those", most))
	}
	if _, err := o.resolve(o.DefaultSettings); err != nil {
		errs = append(errs, fmt.Errorf("topic_defaults: %w", err))
	}
	if err := checkPartitionCount(o.DefaultPartitions); err != nil {
		errs = append(errs, fmt.Errorf("topic_defaults: %w", err))
	}
	partitions := 0
	for _, spec := range o.Topics {
		if err := o.checkSpec(spec); err != nil {
			errs = append(errs, fmt.Errorf("topics: %q: %w", spec.Name, err))
		}
		partitions += int(cmp.Or(spec.Partitions, o.DefaultPartitions))
	}
	if err := o.checkPartitionTotal(partitions); err != nil {
		errs = append(errs, fmt.Errorf("topics: %w", err))
	}
	return errors.Join(errs...)
}

// Broker is one node's log. It is safe for concurrent use.
type Broker struct {
	opts   Options
	log    *slog.Logger
	store  *storage.Store
	budget *Budget

	catalog  atomic.Pointer[catalog]
	changing sync.Mutex // one change of metadata at a time
	watchers watchers

	coordinator atomic.Pointer[coordinator]
	urgency     chan struct{}

	// Guarded by the store's update lock.
	guids     guids
	producers producers

	stale  []state.Op // corrections to the state, from loading it
	holds  holds
	upkeep upkeep
	counts counts
}

// startPatience bounds each wait for the disk at start, so that a gateway
// whose card cannot be written still comes up to serve and drain.
const startPatience = 5 * time.Second

// Open recovers the data folder, or creates it, and starts the broker.
func Open(opts Options) (*Broker, error) {
	if err := opts.Check(); err != nil {
		return nil, err
	}
	opts = opts.withDefaults()
	store, err := storage.Open(storage.Options{
		Dir: opts.DataDir, FS: opts.FS, Clock: opts.Clock, Logger: opts.Logger, OpenState: opts.OpenState,
		MaxBytes: opts.MaxBytes, MinFree: opts.MinFree, JournalBytes: opts.JournalBytes,
		MaxBatchBytes:  opts.MaxMessageBytes + recordSlack,
		CommitInterval: opts.commitSpacing(),
	})
	if err != nil {
		return nil, err
	}
	b := &Broker{opts: opts, log: opts.Logger, store: store, budget: NewBudget(budgetFor(opts.MemoryLimit))}
	b.urgency = make(chan struct{}, 1)
	b.upkeep.init()
	for _, load := range []func() error{b.loadCatalog, b.loadHolds, b.loadSnapshot} {
		if err := load(); err != nil {
			return nil, errors.Join(fmt.Errorf("opening the data folder %s: %w", opts.DataDir, err), store.Close())
		}
	}
	store.Start(owner{b})

	ctx, cancel := context.WithTimeout(context.Background(), startPatience)
	defer cancel()
	if err := errors.Join(b.dropIntents(ctx), b.writeAll(ctx, b.stale)); err != nil {
		b.log.Warn("could not bring the stored state up to date", "error", err)
	}
	b.stale = nil
	if b.Clustered() {
		b.upkeep.running.Go(func() { b.declareToCluster(b.upkeep.ctx) })
		b.upkeep.running.Go(func() { b.relayGaps(b.upkeep.ctx) })
	} else if err := b.declareTopics(ctx, opts.Topics); err != nil {
		b.log.Warn("a configured topic is not as the file says yet; trying on", "error", err)
	}
	b.startUpkeep()
	return b, nil
}

// Close makes what was accepted durable and releases the data folder.
func (b *Broker) Close() error {
	b.upkeep.cancel()
	err := b.store.Close()
	for p := range b.catalog.Load().eachPartition {
		p.abandon(ErrClosed)
	}
	b.upkeep.running.Wait()
	b.upkeep.turn <- struct{}{} // an append may have left a search for room running
	b.upkeep.endTurn()
	return err
}

// NodeID returns this node's broker id.
func (b *Broker) NodeID() int32 { return b.opts.NodeID }

// NodeName returns the gateway's name, which need not be unique.
func (b *Broker) NodeName() string { return b.opts.NodeName }

// SiteName returns the name that upstream sees: the cluster's if it has one, else the gateway's.
func (b *Broker) SiteName() string { return cmp.Or(b.opts.ClusterName, b.opts.NodeName) }

// ClusterID returns the id that Kafka clients see.
func (b *Broker) ClusterID() string {
	if b.Clustered() {
		return cmp.Or(b.opts.Cluster.ID(), b.FolderClusterID())
	}
	return b.FolderClusterID()
}

// FolderClusterID returns the cluster id that the data folder had at the start.
func (b *Broker) FolderClusterID() string { return b.store.Identity().Cluster }

// InstanceID returns the random id of this data folder.
func (b *Broker) InstanceID() string { return b.store.Identity().Instance }

// DataDir returns the data folder.
func (b *Broker) DataDir() string { return b.opts.DataDir }

// MaxMessageBytes returns the limit on a payload, and on a produced batch.
func (b *Broker) MaxMessageBytes() int { return b.opts.MaxMessageBytes }

// Clock returns the broker's clock.
func (b *Broker) Clock() clock.Clock { return b.opts.Clock }

// Budget returns the memory that requests, messages and buffers share.
func (b *Broker) Budget() *Budget { return b.budget }

// Uptime is the running time summed over all runs. Every expiry that must
// survive a restart goes by it, since the wall clock cannot be trusted.
func (b *Broker) Uptime() time.Duration { return b.store.Uptime() }

// Fault returns why the disk cannot be written, or nil.
func (b *Broker) Fault() error { return b.store.Fault() }

// Alive reports, without blocking or writing, whether the append path has moved since the
// last call. It has if it is idle or refuses records, and has not if it hangs.
func (b *Broker) Alive() bool { return b.store.Alive() }

// Ingesting reports whether records were committed so recently that a write
// can expect to ride on their next commit.
func (b *Broker) Ingesting() bool {
	return b.store.Quiet() <= 2*b.opts.commitSpacing()
}

// Checkpoint returns once all that was accepted has left the journal.
func (b *Broker) Checkpoint(ctx context.Context) error { return b.store.Checkpoint(ctx) }

// Commit stands for the sync that makes an append or a write durable. In a
// cluster an append's commit also waits for the in-sync replicas. It may then
// fail, and finishes in no order with other commits.
type Commit = storage.Commit

// State is small durable values by key. Reads see writes at once.
type State interface {
	// Get returns the value of key, or nil.
	Get(key string) ([]byte, error)
	// Scan calls fn for each key with the prefix, in order. The value is valid during the call.
	Scan(prefix string, fn func(key string, value []byte) error) error
	// Write applies ops atomically, also when storage is full, and takes ownership of their values.
	Write(ctx context.Context, ops ...state.Op) (*Commit, error)
	// MaxWrite is the most bytes that one write may hold.
	MaxWrite() int
	// Overdrawn says that only writes which do not add to the state are within storage.max_bytes.
	Overdrawn() bool
}

// State returns the node's durable state.
func (b *Broker) State() State { return b.store }

// await hurries a commit that the caller is blocked on, and waits for it.
func await(ctx context.Context, c *Commit, err error) error {
	if err != nil {
		return err
	}
	c.Hurry(1)
	return c.Wait(ctx)
}
