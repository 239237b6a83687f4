// Package quorum replicates the control state with etcd's Raft library. A
// member is the logic, without sockets, disk or clock; a Quorum drives one.
//
// Locks are taken in the order remote.receiving, Quorum.mu, and then remote.mu or writer.mu.
package quorum

import (
	"cmp"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"slices"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"

	"ferry/broker/cluster/control"
	"ferry/storage/state"
)

// Times, in ticks. A tick is 100 ms outside tests.
const (
	heartbeatTicks = 2
	helloTicks     = 5
	// electionTicks is the least that a follower waits; Raft draws up to twice that.
	electionTicks = 10
	// deadTicks of silence make the leader declare a node dead.
	deadTicks = 20
	// adriftTicks without a leader are more than an election takes.
	adriftTicks = 35
	// stallTicks is how long a write may take before the member falls silent, and so is replaced.
	stallTicks = 50
	// preferTicks is how long a preferred replica is in sync before it leads again.
	preferTicks = 30
)

// Node is an entry of cluster.nodes.
type Node struct {
	ID      int32
	Witness bool
}

// Config is what a member knows before it has heard of the others.
type Config struct {
	Self    int32
	Nodes   []Node // by id
	Machine *control.Machine
	Logger  *slog.Logger
	// Folder describes the node's data.
	Folder func() Folder
	// Found returns the topics, defaults and shared state that the node would bring into a new cluster.
	Found func() (control.Founding, error)
	// Join has what the node tells of itself: its name, its endpoints, and whether it is a witness.
	Join control.Join
	// Forgetful says that the disk may have lost writes that were synced, and so votes.
	Forgetful bool
}

// world is a member's way out. None of its methods may block or call back.
type world interface {
	// send may lose a frame, but keeps the order of those to one node.
	send(to int32, frame []byte)
	// write makes ops durable in order, and has member.written called once for each call.
	write(ops []state.Op, urgent bool)
	random() uint64
}

// member is one node's part in the quorum. It is not safe for concurrent use.
type member struct {
	Config
	world world
	// compactEntries is how many entries the log may have beyond its snapshot.
	compactEntries uint64

	now    int64
	writes []write // under way, oldest first
	probed int64   // since when the commit of some records has been awaited, or zero
	peers  map[int32]peer

	life
	presence presence
	waiting  string // why it has not joined
	refusal  error  // why it never will
}

// life is all that goes when a node has to become another member.
type life struct {
	id      memberID
	process uint64 // the count of starts, and a random number
	named   bool   // id and process are durable, and may be told

	store    *store
	raft     *raft.RawNode
	history  uint64
	conf     *pb.ConfState
	applied  uint64
	sessions map[memberID]session

	leader    memberID
	heard     map[memberID]int64
	lastLed   int64
	stood     int64 // the last tick at which it stood for election
	hopeful   int64 // the last tick at which it was not stranded
	proposals proposals
	duties    duties
}

// write is what waits for some ops to be durable.
type write struct {
	began     int64
	id        memberID
	responses []*pb.Message
}

func newMember(config Config, w world, disk Reader) (*member, error) {
	m := &member{Config: config, world: w, compactEntries: 1024, peers: make(map[int32]peer)}
	found, err := load(disk, config.Forgetful)
	if err != nil {
		return nil, err
	}
	if found.damage != nil {
		m.Logger.Error("this node joins the cluster as a new member", "error", found.damage)
	}
	if found.snapshot != nil && nodeOf(found.self.ID) != m.Self {
		return nil, fmt.Errorf("this data folder is that of node %d, and node.id is %d", nodeOf(found.self.ID), m.Self)
	}
	return m, m.begin(found)
}

// begin starts a life on what is stored.
func (m *member) begin(found stored) error {
	self := found.self
	if self.ID == 0 || nodeOf(self.ID) != m.Self {
		self.ID = uint64(m.Self)<<32 | uint64(uint32(m.world.random())|1)
	}
	self.Starts++
	m.life = life{
		id: self.ID, process: uint64(self.Starts)<<32 | uint64(uint32(m.world.random())),
		store: found.store, conf: new(pb.ConfState), heard: make(map[memberID]int64), lastLed: m.now - adriftTicks,
	}
	m.write(append(found.litter, state.Op{Key: selfKey, Value: must(json.Marshal(self))}), true, nil)
	if err := m.restore(found.snapshot); err != nil {
		return err
	}
	m.startRaft()
	return nil
}

// beginAgain gives up a log that can no longer be trusted, and with it the member's vote.
func (m *member) beginAgain(reason string) {
	m.Logger.Warn("this node joins the cluster as a new member", "reason", reason)
	m.proposals.failAll(ErrUnknown)
	_ = m.begin(stored{store: newStore(), litter: m.store.erase()}) // only a snapshot can fail it
}

func (m *member) startRaft() {
	m.leader = raft.None
	m.raft = must(raft.NewRawNode(&raft.Config{
		ID: m.id, Storage: storageView{m.store, m}, Applied: m.applied, Logger: raftLogger{m.Logger},
		ElectionTick: electionTicks, HeartbeatTick: heartbeatTicks, PreVote: true, CheckQuorum: true, StepDownOnRemoval: true,
		// A card can stall for seconds, and heartbeats must go on meanwhile.
		AsyncStorageWrites: true,
		MaxSizePerMsg:      MaxCommandBytes, MaxInflightMsgs: 256, MaxInflightBytes: maxPendingBytes,
		MaxUncommittedEntriesSize: 2 * maxPendingBytes,
	}))
}

// storageView is the log as Raft reads it.
type storageView struct {
	*store
	member *member
}

func (v storageView) InitialState() (*pb.HardState, *pb.ConfState, error) {
	return v.hard, v.member.conf, nil
}

func (v storageView) Snapshot() (*pb.Snapshot, error) { return v.member.snapshot(), nil }

// snapshot is made on demand, so it takes no memory meanwhile and always names the newest member.
func (m *member) snapshot() *pb.Snapshot {
	return &pb.Snapshot{
		Data:     image{m.history, m.sessions, m.Machine.Snapshot()}.encode(),
		Metadata: &pb.SnapshotMetadata{Index: new(m.applied), Term: new(must(m.store.Term(m.applied))), ConfState: m.conf},
	}
}

// restore makes the state that of a snapshot, or without one, empty.
func (m *member) restore(snapshot *pb.Snapshot) error {
	if snapshot == nil {
		return m.Machine.Restore(nil)
	}
	image, err := parseImage(snapshot.GetData())
	if err != nil {
		return err
	}
	m.history, m.sessions = image.History, image.Sessions
	m.applied, m.conf = snapshot.GetMetadata().GetIndex(), pb.EnsureConfState(snapshot.GetMetadata().GetConfState())
	return m.Machine.Restore(image.machine)
}

func (m *member) joined() bool { return m.history != 0 }

func (m *member) leads() bool { return m.leader == m.id }

// inTouch reports whether the member has lately had a leader with a majority.
func (m *member) inTouch() bool { return m.now-m.lastLed < adriftTicks }

// silent reports whether the member must keep out of everything, since it could not store what it would promise.
func (m *member) silent() bool {
	stalled := len(m.writes) > 0 && m.now-m.writes[0].began > stallTicks || m.probed != 0 && m.now-m.probed > stallTicks
	return !m.named || m.refusal != nil || stalled
}

// members returns the voters and the learners.
func (m *member) members() []memberID { return slices.Concat(m.conf.Voters, m.conf.Learners) }

// memberOf returns the id under which a node is a member, or zero.
func (m *member) memberOf(node int32) memberID {
	for _, id := range m.members() {
		if nodeOf(id) == node {
			return id
		}
	}
	return 0
}

// tick lets time pass.
func (m *member) tick() {
	m.now++
	m.raft.Tick()
	if !m.silent() {
		m.sayHello()
		m.seekCluster()
		m.announce()
		if m.leads() {
			m.lead()
		}
	} else if m.named && m.refusal == nil {
		m.waiting = "this node's card has not finished a write for seconds"
	}
	m.advance()
}

// receive takes a frame from another node.
func (m *member) receive(from int32, data []byte) error {
	f, err := parseFrame(from, data)
	switch {
	case err != nil:
		return err
	case m.silent():
	case f.hello != nil:
		m.hearHello(*f.hello)
	case m.accepts(f):
		m.step(f.message)
	}
	m.advance()
	return nil
}

func (m *member) accepts(f frame) bool {
	message := f.message
	if message.GetTo() != m.id {
		return false // it is for an earlier card of this node
	}
	if message.GetType() == pb.MsgProp && !m.leads() {
		return false // its sender offers it again
	}
	if message.GetType() == pb.MsgPreVote && m.outranks(message) {
		return false
	}
	if m.joined() {
		return f.history == m.history || f.history == 0 && message.GetType() != pb.MsgSnap
	}
	p := m.peers[nodeOf(message.GetFrom())]
	return p.ID == message.GetFrom() && m.Folder().fits(p.Folder.ClusterID) &&
		message.GetType() != pb.MsgVote && message.GetType() != pb.MsgPreVote
}

// outranks settles a tie between two that stand for election at the same moment.
// Were each to encourage the other, they would split the vote and wait again.
func (m *member) outranks(rival *pb.Message) bool {
	theirs := logEnd{rival.GetLogTerm(), rival.GetIndex()}
	return m.now-m.stood <= 1 && cmp.Or(m.logEnd().compare(theirs), cmp.Compare(m.id, rival.GetFrom())) > 0
}

func (m *member) step(message *pb.Message) {
	from := message.GetFrom()
	if message.GetType() == pb.MsgHeartbeat && message.GetCommit() > m.store.lastIndex() {
		m.beginAgain("its folder lacks entries that it had confirmed")
		return
	}
	_ = m.raft.Step(message) // a stranger's response, or a proposal that its sender will repeat
	if slices.Contains(m.members(), from) {
		m.heard[from] = m.now
	}
	if kind := message.GetType(); (kind == pb.MsgHeartbeat || kind == pb.MsgApp) && m.raft.BasicStatus().Lead == from {
		m.lastLed = m.now
	}
}

// advance does all that Raft asks for.
func (m *member) advance() {
	for m.offerProposals(); m.raft.HasReady(); m.offerProposals() {
		ready := m.raft.Ready()
		if ready.SoftState != nil && ready.Lead != m.leader {
			m.followLeader(ready.Lead)
		}
		for _, message := range ready.Messages {
			switch message.GetType() {
			case pb.MsgStorageAppend:
				m.persist(message)
			case pb.MsgStorageApply:
				m.applyAll(message.Entries)
				m.deliver(message.Responses)
			default:
				m.deliver([]*pb.Message{message})
			}
		}
		m.compact()
	}
}

func (m *member) followLeader(leader memberID) {
	m.leader, m.duties = leader, duties{since: m.now}
	m.proposals.offered = 0
	if m.leads() {
		m.lastLed = m.now // a majority has just voted
	}
	if leader != raft.None {
		m.Logger.Info("the cluster has a controller", "node", nodeOf(leader))
	}
}

func (m *member) persist(message *pb.Message) {
	var ops []state.Op
	if snapshot := message.GetSnapshot(); !raft.IsEmptySnap(snapshot) {
		ops = m.store.install(snapshot)
		if err := m.restore(snapshot); err != nil {
			panic(err) // checkMessage has read it
		}
		m.proposals.skipTo(m.sessions[m.id], m.process)
	}
	var hard *pb.HardState
	if message.GetTerm() != 0 {
		hard = &pb.HardState{Term: message.Term, Vote: message.Vote, Commit: message.Commit}
	}
	urgent := len(message.Entries) == 0 || !m.inTouch()
	ops = append(ops, m.store.save(hard, message.Entries)...)
	switch {
	case len(ops) > 0:
		m.write(ops, urgent, message.Responses)
	case len(m.writes) > 0:
		last := &m.writes[len(m.writes)-1]
		last.responses = append(last.responses, message.Responses...)
	default:
		m.deliver(message.Responses)
	}
}

func (m *member) write(ops []state.Op, urgent bool, responses []*pb.Message) {
	m.writes = append(m.writes, write{m.now, m.id, responses})
	m.world.write(ops, urgent)
}

// written says that the oldest n writes are durable.
func (m *member) written(n int) {
	for range n {
		done := m.writes[0]
		m.writes = slices.Delete(m.writes, 0, 1)
		if done.id == m.id {
			m.named = true
			m.deliver(done.responses)
		}
	}
	m.advance()
}

func (m *member) deliver(messages []*pb.Message) {
	for _, message := range messages {
		to := message.GetTo()
		if to == m.id {
			_ = m.raft.Step(message) // as in step
			continue
		}
		if !m.silent() {
			m.world.send(nodeOf(to), frame{history: m.history, message: message}.encode())
		}
		switch message.GetType() {
		case pb.MsgSnap:
			m.raft.ReportSnapshot(to, raft.SnapshotFinish) // the next probe shows whether it arrived
		case pb.MsgPreVote:
			m.stood = m.now
		}
	}
}

func (m *member) applyAll(entries []*pb.Entry) {
	for _, e := range entries {
		if e.GetIndex() <= m.applied {
			continue
		}
		if m.applied = e.GetIndex(); e.GetType() == pb.EntryConfChange {
			m.applyMembership(e.Data)
		} else {
			m.applyCommand(e.Data)
		}
	}
}

// compact writes a snapshot when the log has outgrown the last one, so snapshots at most double the bytes written.
func (m *member) compact() {
	s, entries := m.store, m.applied-m.store.base
	long := entries >= m.compactEntries && s.logBytes >= s.snapshotBytes
	if entries > 0 && (long || entries >= 8*m.compactEntries || s.logBytes >= max(maxPendingBytes, s.snapshotBytes)) {
		m.write(s.compact(m.snapshot(), min(entries, m.compactEntries)/16), false, nil)
	}
}

// forget drops what is kept about those who are no longer members.
func (m *member) forget() {
	members := m.members()
	maps.DeleteFunc(m.sessions, func(id memberID, _ session) bool { return !slices.Contains(members, id) })
	maps.DeleteFunc(m.heard, func(id memberID, _ int64) bool { return !slices.Contains(members, id) })
}
