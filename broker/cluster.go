package broker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"ferry/storage"
	"ferry/storage/state"
)

// Cluster is what a broker needs of the other nodes. It may be called as soon as Open has begun.
type Cluster interface {
	// ID returns the cluster's id, or nothing while that is not known.
	ID() string
	// Nodes returns the data nodes by id.
	Nodes() []Node
	// Peers returns the way to the other data nodes.
	Peers() Peers
	// Propose returns once a command is committed and this node has applied it.
	// It returns ErrConflict, once this node knows better, if the command's
	// Version is not the present one, and wraps ErrUnavailable without a quorum.
	Propose(ctx context.Context, cmd Command) error
	// SharedState returns the state that all nodes have. Writes fail with ErrNotLeader once the role has ended.
	SharedState(role Role) State
	// Forward does the work of Append through AppendLocal at each partition's
	// leader. The messages have been checked, and those of topics have a GUID.
	Forward(ctx context.Context, msgs []Message, ops []state.Op, order OpsOrder) (*Commit, error)
}

// OpsOrder says when a cluster writes the ops of an append. They stay on this node, so they cannot be atomic with its records.
type OpsOrder int8

const (
	// OpsAfter is for ops that say that the records are stored. The append waits until that is true.
	OpsAfter OpsOrder = iota
	// OpsAtOnce is for ops that may outlive the records.
	OpsAtOnce
)

// Node is one data node of a cluster.
type Node struct {
	ID    int32
	Alive bool
	// Endpoints say where clients reach it. They are the Kafka listener's to write and read.
	Endpoints []string
}

// NoNode stands for a leader or coordinator where there is none.
const NoNode = -1

// Role is one epoch as a partition's leader or, without a partition, as the group coordinator.
type Role struct {
	Partition *Partition
	Epoch     int32
}

type coordinator struct{ node, epoch int32 }

// Clustered reports whether the broker is one node of a cluster.
func (b *Broker) Clustered() bool { return b.opts.Cluster != nil }

// Nodes returns the data nodes by id.
func (b *Broker) Nodes() []Node {
	if b.Clustered() {
		return b.opts.Cluster.Nodes()
	}
	return []Node{{ID: b.opts.NodeID, Alive: true}}
}

// SharedState returns the state that fails over with a role.
func (b *Broker) SharedState(role Role) State {
	if b.Clustered() {
		return b.opts.Cluster.SharedState(role)
	}
	return b.store
}

// Coordinator returns the node that coordinates groups, or NoNode, and the epoch of that role.
func (b *Broker) Coordinator() (node, epoch int32) {
	if c := b.coordinator.Load(); c != nil {
		return c.node, c.epoch
	}
	if b.Clustered() {
		return NoNode, -1
	}
	return b.opts.NodeID, 0
}

// SetCoordinator is how the cluster names the coordinator.
func (b *Broker) SetCoordinator(node, epoch int32) {
	if was := b.coordinator.Swap(&coordinator{node, epoch}); was == nil || *was != (coordinator{node, epoch}) {
		b.watchers.Signal()
	}
}

// Full reports whether the node has lately found no room for records.
func (b *Broker) Full() bool { return b.cleaner.full.Load() }

// Recovery returns what the start found.
func (b *Broker) Recovery() storage.Recovery { return b.store.Recovery() }

// Replication factors that are not a count.
const (
	DefaultReplication = 0
	// AutoReplication is the data nodes, at most three.
	AutoReplication = -1
)

// replicationFactor returns how many replicas the partitions of spec get.
func (o Options) replicationFactor(spec TopicSpec) int32 {
	if len(spec.Assignment) > 0 {
		return int32(len(spec.Assignment[0]))
	}
	if n := cmp.Or(spec.ReplicationFactor, o.DefaultReplicationFactor); n != DefaultReplication && n != AutoReplication {
		return n
	}
	return int32(min(len(o.DataNodes), 3))
}

// ReplicationFactor returns how many replicas the partitions of a new topic would get.
func (b *Broker) ReplicationFactor(spec TopicSpec) int32 { return b.opts.replicationFactor(spec) }

func (o Options) checkReplication(spec TopicSpec) error {
	if len(spec.Assignment) > 0 {
		return o.checkAssignment(spec.Assignment, cmp.Or(spec.Partitions, int32(len(spec.Assignment))), o.replicationFactor(spec))
	}
	if n := o.replicationFactor(spec); n < 1 || int(n) > len(o.DataNodes) {
		return fmt.Errorf("%w: %d, and the data nodes number %d", ErrInvalidReplicationFactor, n, len(o.DataNodes))
	}
	return nil
}

func (o Options) checkAssignment(assignment [][]int32, partitions, factor int32) error {
	if len(assignment) != int(partitions) {
		return fmt.Errorf("%w: it covers %d partitions, not %d", ErrInvalidAssignment, len(assignment), partitions)
	}
	for _, replicas := range assignment {
		if len(replicas) == 0 || len(replicas) != int(factor) {
			return fmt.Errorf("%w: a partition has %d replicas, and each needs %d", ErrInvalidAssignment, len(replicas), max(factor, 1))
		}
		for i, id := range replicas {
			if !slices.Contains(o.DataNodes, id) {
				return fmt.Errorf("%w: there is no data node %d", ErrInvalidAssignment, id)
			}
			if slices.Contains(replicas[:i], id) {
				return fmt.Errorf("%w: node %d is named twice for one partition", ErrInvalidAssignment, id)
			}
		}
	}
	return nil
}

// proposeToCluster is submit for a cluster, where another node may change the topic meanwhile.
func (b *Broker) proposeToCluster(ctx context.Context, name string, decide func(*Topic) (Command, error)) (*Topic, error) {
	for {
		cmd, err := b.draft(name, decide)
		if err == nil {
			err = b.opts.Cluster.Propose(ctx, cmd)
		}
		if errors.Is(err, ErrConflict) && ctx.Err() == nil {
			continue
		}
		if err != nil {
			return nil, err
		}
		t := b.Topic(name)
		if t == nil && name != "" && !cmd.Delete {
			return nil, fmt.Errorf("%w: %s was deleted", ErrUnknownTopic, name)
		}
		return t, nil
	}
}

// Apply carries out a command that the cluster has committed, and returns once
// that is durable. A topic of the same name with another id is deleted first.
func (b *Broker) Apply(ctx context.Context, cmd Command) error {
	if t := b.Topic(cmd.Topic); t != nil && (cmd.Delete || t.id != cmd.ID) {
		if cmd.Delete && t.id != cmd.ID {
			return nil
		}
		if _, err := b.submitHere(ctx, cmd.Topic, func(*Topic) (Command, error) { return Command{Delete: true}, nil }); err != nil {
			return err
		}
	}
	if err := b.store.Purge(ctx); err != nil || cmd.Delete {
		return err
	}
	_, err := b.submitHere(ctx, cmd.Topic, func(t *Topic) (Command, error) {
		if t != nil {
			cmd.Partitions = max(cmd.Partitions, int32(len(t.Partitions())))
		}
		return cmd, nil
	})
	return err
}

// Definitions returns the commands that would make the node's defaults, and then its topics, as they are.
func (b *Broker) Definitions() []Command {
	c := b.catalog.Load()
	cmds := []Command{{Settings: cloneSettings(c.defaults), Version: c.defaultsVersion}}
	for _, t := range c.public {
		cmd := t.definition()
		cmd.Topic, cmd.ID, cmd.Version = t.name, t.id, t.shape.Load().version
		cmd.ReplicationFactor = cmp.Or(cmd.ReplicationFactor, b.opts.replicationFactor(b.opts.declared(t.name)))
		cmds = append(cmds, cmd)
	}
	return cmds
}
