package vfs

import (
	"maps"
	"math/rand/v2"
	"slices"
)

// slot is a name in a folder.
type slot struct {
	dir  *node
	name string
}

// link is one atomic change to folders: a creation has only to, a removal
// only from, a rename both.
type link struct {
	from, to slot
	node     *node
}

func (l link) apply(entries func(dir *node) map[string]*node) {
	if l.from.dir != nil {
		delete(entries(l.from.dir), l.from.name)
	}
	if l.to.dir != nil {
		entries(l.to.dir)[l.to.name] = l.node
	}
}

func (l link) persist() {
	l.apply(func(dir *node) map[string]*node { return dir.syncedEntries })
}

// slotSet orders changes: those to one name reach the disk in order, and all
// others independently.
type slotSet map[slot]bool

func (s slotSet) touches(l link) bool { return s[l.from] || s[l.to] }

func (s slotSet) add(l link) {
	s[l.from], s[l.to] = true, true
	delete(s, slot{})
}

// syncLinks persists the changes to dir, and those that they build on.
func (m *Mem) syncLinks(dir *node) {
	needed, due := slotSet{}, make([]bool, len(m.pending))
	for i, l := range slices.Backward(m.pending) {
		if l.from.dir == dir || l.to.dir == dir || needed.touches(l) {
			needed.add(l)
			due[i] = true
		}
	}
	var rest []link
	for i, l := range m.pending {
		if due[i] {
			l.persist()
		} else {
			rest = append(rest, l)
		}
	}
	m.pending = rest
}

// Kill returns what the death of a process leaves: a copy with everything,
// and whatever was unsynced still unsynced. The copy keeps the capacity, but
// no hook, lock or count. The original is unchanged.
func (m *Mem) Kill() *Mem {
	c := m.clone()
	c.recount()
	return c
}

// Crash returns what a power cut leaves: all that was synced, and a share of
// the unsynced sectors, sizes and folder entries. The same history and the
// same rng give the same result. A nil rng keeps nothing unsynced. The
// original is unchanged.
func (m *Mem) Crash(rng *rand.Rand) *Mem {
	c := m.clone()
	cut := powerCut{rng}
	lost, share := slotSet{}, cut.share()
	for _, l := range c.pending {
		if lost.touches(l) || !cut.keeps(share) {
			lost.add(l)
		} else {
			l.persist()
		}
	}
	c.pending = nil
	cut.settle(c.root)
	c.recount()
	return c
}

type powerCut struct{ rng *rand.Rand }

// share draws how much survives. The extremes find the most bugs.
func (p powerCut) share() float64 {
	if p.rng == nil {
		return 0
	}
	return []float64{0, 0, 0.1, 0.5, 0.5, 0.9, 1}[p.rng.IntN(7)]
}

func (p powerCut) keeps(share float64) bool { return share > 0 && p.rng.Float64() < share }

func (p powerCut) settle(n *node) {
	if n.isDir() {
		n.entries = maps.Clone(n.syncedEntries)
		for _, name := range slices.Sorted(maps.Keys(n.entries)) {
			p.settle(n.entries[name])
		}
		return
	}
	if len(n.dirty) > 0 || n.live.size != n.synced.size || n.live.reserved != n.synced.reserved {
		p.tear(n)
	}
	n.live, n.dirty = n.synced, nil
	n.live.pages = slices.Clone(n.synced.pages)
}

func (p powerCut) tear(n *node) {
	share := p.share()
	for _, i := range slices.Sorted(maps.Keys(n.dirty)) {
		n.synced.setPage(i, p.tearPage(n.synced.page(i), n.dirty[i], share))
	}
	size := n.synced.size
	if p.keeps(p.share()) {
		n.synced.reserved = n.live.reserved
		if grown := n.live.size - size; grown > 0 && p.keeps(0.3) {
			size += p.rng.Int64N(grown)
		} else {
			size = n.live.size
		}
	}
	n.synced.cut(size)
}

func (p powerCut) tearPage(old *page, versions []*page, share float64) *page {
	switch share {
	case 0:
		return old
	case 1:
		return versions[len(versions)-1]
	}
	torn := new(page)
	copy(torn[:], old.bytes())
	written := versions[p.rng.IntN(len(versions))].bytes()
	whole := p.keeps(0.5) // whole pages matter too: a later one may land without an earlier one
	keep := p.keeps(share)
	for at := 0; at < pageSize; at += sectorSize {
		if !whole {
			keep = p.keeps(share)
		}
		if keep {
			copy(torn[at:at+sectorSize], written[at:])
		}
	}
	return torn
}

func (m *Mem) clone() *Mem {
	m.mu.Lock()
	defer m.mu.Unlock()
	copies := nodeCopies{}
	c := NewMem()
	c.root, c.capacity, c.failedSyncs = copies.of(m.root), m.capacity, m.failedSyncs
	for _, l := range m.pending {
		l.from.dir, l.to.dir, l.node = copies.of(l.from.dir), copies.of(l.to.dir), copies.of(l.node)
		c.pending = append(c.pending, l)
	}
	return c
}

type nodeCopies map[*node]*node

func (copies nodeCopies) of(n *node) *node {
	if n == nil || copies[n] != nil {
		return copies[n]
	}
	c := &node{live: n.live, synced: n.synced, dirty: maps.Clone(n.dirty)}
	copies[n] = c
	c.live.pages, c.synced.pages = slices.Clone(n.live.pages), slices.Clone(n.synced.pages)
	c.entries, c.syncedEntries = maps.Clone(n.entries), maps.Clone(n.syncedEntries)
	for _, entries := range []map[string]*node{c.entries, c.syncedEntries} {
		for name, child := range entries {
			entries[name] = copies.of(child)
		}
	}
	return c
}

func (m *Mem) recount() {
	var under func(dir *node) int64
	under = func(dir *node) (bytes int64) {
		for _, n := range dir.entries {
			bytes += n.allocated() + under(n)
		}
		return bytes
	}
	m.counters.Used = under(m.root)
	m.counters.PeakUsed = m.counters.Used
}
