package control

import (
	"fmt"
	"slices"
)

// PutTopic creates a topic, or says what it is to be. Partitions and replicas are only ever added.
type PutTopic struct {
	Name string
	ID   TopicID
	// Revision is the one that the command was decided on: zero for a new topic.
	Revision   int64
	Partitions int32
	Settings   map[string]string
	Factor     int32
	// Assignment, if given, has the replicas of each added partition.
	Assignment [][]int32
}

func (c PutTopic) change(m *Metadata) error {
	at, found := m.search(c.Name)
	t := Topic{Name: c.Name, ID: c.ID}
	if found {
		t = *m.Topics[at]
	}
	if t.ID != c.ID || t.Revision != c.Revision || !found && m.Partition(PartitionID{Topic: c.ID}) != nil {
		return ErrStale
	}
	added := int(c.Partitions) - len(t.Partitions)
	if err := c.check(m, added); err != nil {
		return err
	}
	t.Revision, t.Settings, t.Factor = t.Revision+1, c.Settings, c.Factor
	t.Partitions = slices.Clip(t.Partitions)
	nodes, preferred := m.dataNodes(), m.countPreferred()
	for i := range added {
		var replicas []int32
		if len(c.Assignment) > 0 {
			replicas = c.Assignment[i]
		} else {
			replicas = m.assign(int(t.Factor), nodes, preferred)
		}
		// An empty log is in sync anywhere.
		t.Partitions = append(t.Partitions, Partition{Replicas: replicas, ISR: replicas, Leader: None})
	}
	if found {
		m.Topics[at] = &t
	} else {
		m.Topics = slices.Insert(m.Topics, at, &t)
	}
	return nil
}

func (c PutTopic) check(m *Metadata, added int) error {
	nodes, total := m.dataNodes(), 0
	for _, t := range m.Topics {
		total += len(t.Partitions)
	}
	switch {
	case c.Name == "" || c.Partitions < 1 || added < 0 || c.Factor < 1 || len(nodes) == 0:
		return fmt.Errorf("%w: topic %q with %d partitions of %d replicas", ErrInvalid, c.Name, c.Partitions, c.Factor)
	case added > maxPartitions-total:
		return fmt.Errorf("%w: a cluster holds %d partitions", ErrLimit, maxPartitions)
	case len(c.Assignment) > 0 && len(c.Assignment) != added:
		return fmt.Errorf("%w: replicas are assigned for %d partitions, and %d are added", ErrInvalid, len(c.Assignment), added)
	}
	for _, replicas := range c.Assignment {
		distinct := slices.Compact(slices.Sorted(slices.Values(replicas)))
		stranger := slices.ContainsFunc(replicas, func(node int32) bool { return !slices.Contains(nodes, node) })
		if len(replicas) == 0 || len(distinct) != len(replicas) || stranger {
			return fmt.Errorf("%w: the replicas %v are not different nodes out of %v", ErrInvalid, replicas, nodes)
		}
	}
	return nil
}

// countPreferred returns how many partitions prefer each node.
func (m *Metadata) countPreferred() map[int32]int {
	counts := make(map[int32]int)
	for _, p := range m.Partitions {
		counts[p.Replicas[0]]++
	}
	return counts
}

// assign places a partition, preferring the node that is preferred least so
// far. It passes over a choice that could not be written to now.
func (m *Metadata) assign(wanted int, nodes []int32, preferred map[int32]int) []int32 {
	order := slices.Clone(nodes)
	slices.SortStableFunc(order, func(a, b int32) int { return preferred[a] - preferred[b] })
	usable := slices.IndexFunc(order, func(node int32) bool {
		return slices.ContainsFunc(fill([]int32{node}, wanted, nodes), m.Live)
	})
	first := order[max(usable, 0)]
	preferred[first]++
	return fill([]int32{first}, wanted, nodes)
}

// DeleteTopic removes a topic, and the shared state that its leaders wrote.
type DeleteTopic struct{ ID TopicID }

func (c DeleteTopic) change(m *Metadata) error {
	at := slices.IndexFunc(m.Topics, func(t *Topic) bool { return t.ID == c.ID })
	if at < 0 {
		return ErrStale
	}
	m.Topics = slices.Delete(m.Topics, at, at+1)
	return nil
}

// SetDefaults replaces the defaults of all topics.
type SetDefaults struct {
	Revision int64 // the DefaultsRevision that the command was decided on
	Settings map[string]string
}

func (c SetDefaults) change(m *Metadata) error {
	if c.Revision != m.DefaultsRevision {
		return ErrStale
	}
	m.Defaults, m.DefaultsRevision = c.Settings, c.Revision+1
	return nil
}
