package quorum

import (
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"strconv"
	"strings"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"ferry/storage/state"
)

// The keys in the node's own state. A crash may leave any prefix of a list of
// ops done, so each list is in an order of which every prefix can be loaded.
const (
	keyPrefix   = "quorum/"
	selfKey     = keyPrefix + "self"
	hardKey     = keyPrefix + "hard"
	headKey     = keyPrefix + "head"
	chunkPrefix = keyPrefix + "snapshot/" // + generation + "/" + number
	entryPrefix = keyPrefix + "log/"      // + index

	chunkBytes = 64 << 10
)

var (
	errDamaged   = errors.New("the stored log of the cluster is damaged")
	errForgetful = errors.New("the card may have lost some of what the node had promised")
)

// Reader reads the node's own state.
type Reader interface {
	Get(key string) ([]byte, error)
	Scan(prefix string, fn func(key string, value []byte) error) error
}

// Belongs reports whether the state is that of a cluster's member.
func Belongs(r Reader) (bool, error) {
	head, err := r.Get(headKey)
	return head != nil, err
}

// identity names the folder, and counts its starts.
type identity struct {
	ID     memberID
	Starts uint32
}

// head says which chunks make up the snapshot.
type head struct {
	Generation uint64
	Chunks     int
	Checksum   uint32
}

func (h head) chunkKey(n int) string { return fmt.Sprintf("%s%x/%04x", chunkPrefix, h.Generation, n) }

func entryKey(index uint64) string { return fmt.Sprintf("%s%016x", entryPrefix, index) }

// store is Raft's log in memory. Its methods return the ops that make the disk agree.
type store struct {
	*raft.MemoryStorage
	hard *pb.HardState
	head head

	base          uint64 // the index of the snapshot on disk, which has every entry after it
	snapshotBytes int
	logBytes      int // written since the snapshot
}

func newStore() *store {
	return &store{MemoryStorage: raft.NewMemoryStorage(), hard: new(pb.HardState)}
}

func (s *store) lastIndex() uint64 { return must(s.LastIndex()) }

func (s *store) hardOp() state.Op {
	return state.Op{Key: hardKey, Value: must(proto.MarshalOptions{}.MarshalAppend([]byte{}, s.hard))}
}

// dropAfter deletes the entries beyond index, the newest first.
func (s *store) dropAfter(index uint64) (ops []state.Op) {
	for i := s.lastIndex(); i > index; i-- {
		ops = append(ops, state.Op{Key: entryKey(i)})
	}
	return ops
}

// save takes a new hard state, if any, and entries. A commit index that moves
// alone waits for the next write, since the leader tells it again.
func (s *store) save(hard *pb.HardState, entries []*pb.Entry) (ops []state.Op) {
	promised := hard != nil && raft.MustSync(hard, s.hard, 0)
	if hard != nil {
		s.hard = hard
	}
	if len(entries) == 0 && !promised {
		return nil
	}
	if len(entries) > 0 {
		ops = s.dropAfter(entries[0].GetIndex() - 1)
	}
	ops = append(ops, s.hardOp())
	for _, e := range entries {
		op := state.Op{Key: entryKey(e.GetIndex()), Value: must(proto.Marshal(e))}
		ops, s.logBytes = append(ops, op), s.logBytes+len(op.Value)
	}
	_ = s.Append(entries) // it panics on a gap, and has no error
	return ops
}

// install replaces the whole log with a snapshot.
func (s *store) install(snapshot *pb.Snapshot) []state.Op {
	meta := snapshot.GetMetadata()
	ops := s.dropAfter(meta.GetIndex())
	if meta.GetTerm() > s.hard.GetTerm() {
		s.hard = &pb.HardState{Term: meta.Term, Commit: s.hard.Commit}
		ops = append(ops, s.hardOp())
	}
	ops = append(ops, s.writeSnapshot(snapshot)...)
	s.begin(meta)
	return ops
}

// begin empties the log in memory, which keeps no snapshot's data: see member.snapshot.
func (s *store) begin(meta *pb.SnapshotMetadata) {
	s.MemoryStorage = raft.NewMemoryStorage()
	_ = s.ApplySnapshot(&pb.Snapshot{Metadata: meta}) // fails only over an earlier snapshot
	s.hard = &pb.HardState{Term: s.hard.Term, Vote: s.hard.Vote, Commit: new(max(s.hard.GetCommit(), meta.GetIndex()))}
}

// compact drops the entries that a snapshot covers. The newest stay in memory for a follower that is a little behind.
func (s *store) compact(snapshot *pb.Snapshot, keep uint64) []state.Op {
	ops := s.writeSnapshot(snapshot)
	if s.base > keep {
		_ = s.Compact(s.base - keep) // fails only if those are gone already
	}
	return ops
}

func (s *store) writeSnapshot(snapshot *pb.Snapshot) (ops []state.Op) {
	data, index, old := must(proto.Marshal(snapshot)), snapshot.GetMetadata().GetIndex(), s.head
	s.head = head{Generation: old.Generation + 1, Checksum: crc32.ChecksumIEEE(data)}
	for chunk := range slices.Chunk(data, chunkBytes) {
		ops = append(ops, state.Op{Key: s.head.chunkKey(s.head.Chunks), Value: chunk})
		s.head.Chunks++
	}
	ops = append(ops, state.Op{Key: headKey, Value: must(json.Marshal(s.head))})
	for n := range old.Chunks {
		ops = append(ops, state.Op{Key: old.chunkKey(n)})
	}
	for i := s.base + 1; i <= min(index, s.lastIndex()); i++ {
		ops = append(ops, state.Op{Key: entryKey(i)})
	}
	s.base, s.snapshotBytes, s.logBytes = index, len(data), 0
	return ops
}

// erase deletes everything but the identity, which goes first: what is left without it is never loaded.
func (s *store) erase() []state.Op {
	ops := append([]state.Op{{Key: selfKey}, {Key: headKey}, {Key: hardKey}}, s.dropAfter(s.base)...)
	for n := range s.head.Chunks {
		ops = append(ops, state.Op{Key: s.head.chunkKey(n)})
	}
	return ops
}

// stored is what a start finds.
type stored struct {
	self     identity // zero on a new folder
	store    *store
	snapshot *pb.Snapshot // nil on a node that has not joined
	litter   []state.Op   // deletes what a crash left behind
	damage   error        // why all of it is litter
}

func load(r Reader, forgetful bool) (stored, error) {
	values := make(map[string][]byte)
	var keys []string
	err := r.Scan(keyPrefix, func(key string, value []byte) error {
		keys, values[key] = append(keys, key), append([]byte{}, value...)
		return nil
	})
	if err != nil {
		return stored{}, err
	}
	found := stored{store: newStore()}
	if values[selfKey] != nil {
		if err = found.take(values, keys); forgetful {
			err = errForgetful
		}
		if err != nil {
			found = stored{store: newStore(), damage: err, litter: []state.Op{{Key: selfKey}}}
		}
	}
	for _, key := range keys {
		if _, left := values[key]; left || found.damage != nil {
			found.litter = append(found.litter, state.Op{Key: key})
		}
	}
	return found, nil
}

// take removes from values all that it uses.
func (f *stored) take(values map[string][]byte, keys []string) error {
	take := func(key string) []byte {
		defer delete(values, key)
		return values[key]
	}
	s := f.store
	if err := errors.Join(json.Unmarshal(take(selfKey), &f.self), proto.Unmarshal(take(hardKey), s.hard)); err != nil {
		return err
	}
	if values[headKey] != nil {
		if err := f.takeSnapshot(take); err != nil {
			return err
		}
	}
	for _, key := range keys {
		suffix, isEntry := strings.CutPrefix(key, entryPrefix)
		if index, _ := strconv.ParseUint(suffix, 16, 64); !isEntry || index <= s.base {
			continue
		}
		data, e := take(key), new(pb.Entry)
		if proto.Unmarshal(data, e) != nil || e.GetIndex() != s.lastIndex()+1 || f.snapshot == nil {
			return errDamaged
		}
		_ = s.Append([]*pb.Entry{e}) // has no error
		s.logBytes += len(data)
	}
	s.hard.Commit = new(min(s.hard.GetCommit(), s.lastIndex()))
	return nil
}

func (f *stored) takeSnapshot(take func(key string) []byte) error {
	s := f.store
	if err := json.Unmarshal(take(headKey), &s.head); err != nil {
		return err
	}
	var data []byte
	for n := range s.head.Chunks {
		data = append(data, take(s.head.chunkKey(n))...)
	}
	f.snapshot = new(pb.Snapshot)
	if crc32.ChecksumIEEE(data) != s.head.Checksum || proto.Unmarshal(data, f.snapshot) != nil {
		return errDamaged
	}
	s.base, s.snapshotBytes = f.snapshot.GetMetadata().GetIndex(), len(data)
	s.begin(f.snapshot.GetMetadata())
	return nil
}
