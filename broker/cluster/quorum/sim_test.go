package quorum

import (
	"fmt"
	"hash/crc32"
	"log/slog"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/cryptotest"

	"go.etcd.io/raft/v3"

	"ferry/broker/cluster/control"
	"ferry/storage/state"
)

// card is a node's durable state, and what its broker would say of its records.
type card struct {
	values map[string][]byte
	folder Folder
}

func (c *card) Get(key string) ([]byte, error) { return c.values[key], nil }

func (c *card) Scan(prefix string, fn func(string, []byte) error) error {
	for _, key := range slices.Sorted(maps.Keys(c.values)) {
		if !strings.HasPrefix(key, prefix) {
			continue
		}
		if err := fn(key, c.values[key]); err != nil {
			return err
		}
	}
	return nil
}

func (c *card) apply(ops []state.Op) {
	for _, op := range ops {
		if c.values[op.Key] = op.Value; op.Value == nil {
			delete(c.values, op.Key)
		}
	}
}

func (c *card) clone() *card { return &card{maps.Clone(c.values), c.folder} }

// box is one simulated machine. Its member is nil while it is off.
type box struct {
	*member
	sim       *sim
	node      int32
	card      *card
	unsynced  [][]state.Op
	synced    int
	inspected [2]uint64
	frozen    bool // as by SIGSTOP
	forgetful bool // at its next start
	stalled   bool // its disk finishes nothing
}

func (b *box) send(to int32, frame []byte) {
	if s, way := b.sim, [2]int32{b.node, to}; !s.cut[way] && s.rand.Float64() >= s.loss {
		s.wires[way] = append(s.wires[way], frame)
	}
}

func (b *box) write(ops []state.Op, _ bool) { b.unsynced = append(b.unsynced, ops) }
func (b *box) random() uint64               { return b.sim.rand.Uint64() }

// sim is a cluster on an injected clock, network and disks, which checks what must always hold at each tick.
type sim struct {
	t     *testing.T
	rand  *rand.Rand
	nodes []Node
	boxes []*box // node n is at n-1
	wires map[[2]int32][][]byte
	cut   map[[2]int32]bool
	loss  float64 // the share of frames that is lost
	delay float64 // the chance that a wire or a disk waits for the next round

	states    map[[2]uint64]uint32   // by history and index
	leaders   map[[2]uint64]memberID // by history and term
	histories map[uint64]bool
}

func newSim(t *testing.T, seed uint64, nodes int, witness bool) *sim {
	cryptotest.SetGlobalRandom(t, seed) // Raft draws its election timeouts there
	s := &sim{
		t: t, rand: rand.New(rand.NewPCG(seed, 1)), wires: make(map[[2]int32][][]byte), cut: make(map[[2]int32]bool),
		states: make(map[[2]uint64]uint32), leaders: make(map[[2]uint64]memberID), histories: make(map[uint64]bool),
	}
	for n := 1; n <= nodes; n++ {
		s.add(witness && n == nodes)
	}
	return s
}

// add lists one more node for the starts from now on.
func (s *sim) add(witness bool) *box {
	b := &box{sim: s, node: int32(len(s.boxes) + 1)}
	s.nodes, s.boxes = append(slices.Clone(s.nodes), Node{b.node, witness}), append(s.boxes, b)
	b.wipe()
	return b
}

func (s *sim) box(node int32) *box { return s.boxes[node-1] }

func (b *box) start() {
	config := Config{
		Self: b.node, Nodes: b.sim.nodes, Machine: control.NewMachine(), Logger: slog.New(slog.DiscardHandler),
		Folder: func() Folder { return b.card.folder },
		Join:   control.Join{Witness: b.witness()}, Forgetful: b.forgetful,
		Found: func() (control.Founding, error) {
			return control.Founding{Shared: []state.Op{{Key: "founder", Value: fmt.Append(nil, b.node)}}}, nil
		},
	}
	var err error
	if b.member, err = newMember(config, b, b.card); err != nil {
		b.sim.t.Fatal(err)
	}
	b.compactEntries, b.forgetful = 32, false
}

func (b *box) witness() bool { return slices.Contains(b.sim.nodes, Node{b.node, true}) }

// crash leaves any prefix of what was not synced. Frames that were sent may still arrive.
func (b *box) crash() {
	ops := slices.Concat(b.unsynced...)
	if b.card != nil {
		b.card.apply(ops[:b.sim.rand.IntN(len(ops)+1)])
	}
	b.member, b.unsynced, b.frozen, b.stalled = nil, nil, false, false
}

func (b *box) restart() {
	b.crash()
	b.start()
}

func (b *box) wipe() {
	b.crash()
	b.card = &card{make(map[string][]byte), Folder{ClusterID: fmt.Sprint("cluster-", b.random())}}
}

func (b *box) runs() bool { return b.member != nil && !b.frozen }

func (s *sim) startAll() {
	for _, b := range s.boxes {
		if b.member == nil {
			b.start()
		}
	}
}

func (s *sim) isolate(node int32) {
	for _, other := range s.boxes {
		s.cut[[2]int32{node, other.node}], s.cut[[2]int32{other.node, node}] = true, true
	}
}

func (s *sim) heal() {
	clear(s.cut)
	s.loss, s.delay = 0, 0
	for _, b := range s.boxes {
		b.frozen, b.stalled = false, false
	}
}

// tick lets 100 ms pass, in which a frame can make a few hops.
func (s *sim) tick() {
	for _, b := range s.boxes {
		if b.runs() {
			b.tick()
		}
	}
	for range 4 {
		for _, i := range s.rand.Perm(len(s.boxes)) {
			s.serve(s.boxes[i])
		}
	}
}

func (s *sim) serve(b *box) {
	for _, from := range s.boxes {
		way := [2]int32{from.node, b.node}
		if b.frozen || len(s.wires[way]) == 0 || s.rand.Float64() < s.delay {
			continue
		}
		frames := s.wires[way]
		delete(s.wires, way)
		for _, frame := range frames {
			if b.member == nil || !b.configured(from.node) {
				break
			}
			if err := b.receive(from.node, frame); err != nil {
				s.t.Fatalf("node %d refuses a frame of node %d: %v", b.node, from.node, err)
			}
		}
	}
	if n := len(b.unsynced); b.runs() && n > 0 && !b.stalled && s.rand.Float64() >= s.delay {
		b.card.apply(slices.Concat(b.unsynced...))
		b.unsynced, b.synced = nil, b.synced+n
		b.written(n)
	}
	if b.runs() && b.joined() {
		s.inspectState(b)
		s.inspect(b)
	}
}

func (s *sim) inspectState(b *box) {
	at := [2]uint64{b.history, b.applied}
	if at == b.inspected {
		return
	}
	s.histories[b.history], b.inspected = true, at
	sum := crc32.ChecksumIEEE(b.Machine.Snapshot())
	if other, seen := s.states[at]; seen && other != sum {
		s.t.Fatalf("node %d has another state at index %d than some node before", b.node, b.applied)
	}
	s.states[at] = sum
}

func (s *sim) inspect(b *box) {
	if status := b.raft.BasicStatus(); status.RaftState == raft.StateLeader {
		term := [2]uint64{b.history, status.GetTerm()}
		if other := s.leaders[term]; other != 0 && other != b.id {
			s.t.Fatalf("%x and %x both lead term %d", other, b.id, term[1])
		}
		s.leaders[term] = b.id
	}
	if meta := b.Machine.Metadata(); b.present(meta) { // as the Node does
		if b.card.folder.ClusterID = meta.ClusterID; !b.witness() {
			b.card.folder.Holds = Records
		}
	}
}

func (s *sim) run(ticks int) {
	for range ticks {
		s.tick()
	}
}

// until returns how many ticks it took for condition to hold.
func (s *sim) until(what string, condition func() bool) int {
	s.t.Helper()
	for ticks := range 600 {
		if condition() {
			return ticks
		}
		s.tick()
	}
	for _, b := range s.boxes {
		if b.member != nil {
			s.t.Logf("%x: history %x, leader %x, applied %d of %v, voters %x, learners %x, %q, %v",
				b.id, b.history, b.leader, b.applied, b.logEnd(), b.conf.Voters, b.conf.Learners, b.waiting, b.refusal)
		}
	}
	s.t.Fatalf("a minute has passed, and not: %s", what)
	return 0
}

// whole reports whether every configured node is a live voter, and all have applied everything.
func (s *sim) whole() bool {
	for _, node := range s.nodes {
		b := s.box(node.ID)
		if b.member == nil || len(b.conf.Voters) != len(s.nodes) || b.applied != s.boxes[0].applied || b.history != s.boxes[0].history ||
			b.applied != b.store.lastIndex() || len(b.proposals.pending)+len(b.unsynced) > 0 || !slices.Contains(b.conf.Voters, b.id) {
			return false
		}
		if view := b.view(); !view.Present || !view.InTouch || !view.Metadata.Live(b.node) {
			return false
		}
	}
	return true
}

func (s *sim) settle() {
	s.t.Helper()
	s.heal()
	s.startAll()
	s.until("the cluster is whole", s.whole)
}

func (s *sim) leader() (found *box) {
	s.until("there is a leader", func() bool {
		i := slices.IndexFunc(s.boxes, func(b *box) bool { return b.runs() && b.leads() && b.inTouch() })
		found = s.boxes[max(i, 0)]
		return i >= 0
	})
	return found
}

// follower returns a node that does not lead, and is none of those given.
func (s *sim) follower(not ...*box) *box {
	leader := s.leader()
	return s.boxes[slices.IndexFunc(s.boxes, func(b *box) bool { return b != leader && !slices.Contains(not, b) })]
}

// do has a node propose a command, and waits until that node has applied it.
func (s *sim) do(b *box, command control.Command) {
	s.t.Helper()
	outcome := ErrUnknown
	if err := b.propose(control.Encode(command), func(err error) { outcome = err }); err != nil {
		s.t.Fatal(err)
	}
	s.until(fmt.Sprintf("%+v is applied", command), func() bool { return outcome == nil })
}

func newTopic(name string, factor int32) control.PutTopic {
	c := control.PutTopic{Name: name, Partitions: 3, Factor: factor}
	copy(c.ID[:], name)
	return c
}
