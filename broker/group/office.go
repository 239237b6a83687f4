package group

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"ferry/broker"
)

// Office has a Coordinator for as long as this node coordinates. A single node
// always does. In a cluster one node does, and each term begins afresh from the shared state.
type Office struct {
	broker  *broker.Broker
	opts    Options
	current atomic.Pointer[Coordinator]
	changed chan struct{}

	stop    context.CancelFunc
	running sync.WaitGroup
}

// OpenOffice loads a single node's groups, or begins to follow a cluster's choice of coordinator.
func OpenOffice(b *broker.Broker, opts Options) (*Office, error) {
	opts.Logger = cmp.Or(opts.Logger, slog.Default())
	o := &Office{broker: b, opts: opts, stop: func() {}}
	if !b.Clustered() {
		c, err := openCoordinator(b, opts)
		o.current.Store(c)
		return o, err
	}
	o.changed = make(chan struct{}, 1)
	unsubscribe := b.NotifyTopics(o.changed)
	var ctx context.Context
	ctx, o.stop = context.WithCancel(context.Background())
	o.running.Go(func() {
		defer unsubscribe()
		o.follow(ctx)
	})
	return o, nil
}

func (o *Office) follow(ctx context.Context) {
	for {
		var retry <-chan time.Time
		if err := o.changeTerm(); err != nil {
			if !errors.Is(err, broker.ErrNotLeader) { // the role has moved on already
				o.opts.Logger.Error("cannot take over the consumer groups; trying on", "error", err)
			}
			retry = time.After(retryDelay)
		}
		select {
		case <-ctx.Done():
			return
		case <-o.changed:
		case <-retry:
		}
	}
}

func (o *Office) changeTerm() error {
	node, epoch := o.broker.Coordinator()
	ours := node == o.broker.NodeID()
	if c := o.current.Load(); c != nil {
		failure := c.outcomes.failure()
		if ours && c.epoch == epoch && failure == nil {
			return nil
		}
		o.current.Store(nil)
		c.resign()
		if ours && c.epoch == epoch {
			o.opts.Logger.Warn("a write of the consumer groups failed; loading them again", "error", failure)
		} else {
			o.opts.Logger.Info("no longer coordinating consumer groups", "epoch", c.epoch)
		}
	}
	if !ours {
		return nil
	}
	c, err := openTerm(o.broker, o.opts, epoch, o.changed)
	if err != nil {
		return err
	}
	o.current.Store(c)
	o.opts.Logger.Info("coordinating consumer groups", "epoch", epoch, "groups", c.Status().Count)
	return nil
}

// Coordinator returns this term's coordinator, or the error that sends a client on or makes it wait.
func (o *Office) Coordinator() (*Coordinator, error) {
	c := o.current.Load()
	switch node, epoch := o.broker.Coordinator(); {
	case node != o.broker.NodeID():
		return nil, kerr.NotCoordinator
	case c == nil || c.epoch != epoch:
		return nil, kerr.CoordinatorLoadInProgress
	}
	return c, nil
}

// Status is zero on a node that does not coordinate.
func (o *Office) Status() Status {
	if c := o.current.Load(); c != nil {
		return c.Status()
	}
	return Status{}
}

// Close ends the present term, if any. Call it after the last request and before closing the broker.
func (o *Office) Close() {
	o.stop()
	o.running.Wait()
	if c := o.current.Load(); c != nil {
		c.Close()
	}
}
