package quorum

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"

	pb "go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"ferry/broker/cluster/control"
)

// A frame's first byte says what follows.
const (
	frameHello = 1 // JSON
	frameRaft  = 2 // the sender's history, and a Raft message
)

var errMalformed = errors.New("malformed frame")

// memberID is a Raft id: the node's id, and a number drawn for its data folder.
// A node that has forgotten its votes and its log is thus another member.
type memberID = uint64

func nodeOf(id memberID) int32 { return int32(id >> 32) }

// hello is what every node keeps telling every other, member or not.
type hello struct {
	ID memberID
	// Echo is the receiver's id as the sender last heard it. It proves that the hello is recent.
	Echo   memberID
	Nodes  string // the sender's cluster.nodes, without addresses
	Folder Folder

	// History is zero until the sender has the cluster's state.
	History uint64
	Led     bool   `json:",omitempty"` // it is in touch with a leader
	Applied uint64 `json:",omitempty"`
	End     logEnd
	Knows   memberID `json:",omitempty"` // the receiver's id among the members as of Applied
}

// frame is a hello or a Raft message.
type frame struct {
	hello   *hello
	history uint64
	message *pb.Message
}

func (f frame) encode() []byte {
	if f.hello != nil {
		return append([]byte{frameHello}, must(json.Marshal(f.hello))...)
	}
	return must(proto.MarshalOptions{}.MarshalAppend(binary.BigEndian.AppendUint64([]byte{frameRaft}, f.history), f.message))
}

// must is for encoding this package's own values, which cannot fail.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func parseFrame(from int32, data []byte) (f frame, err error) {
	var sender memberID
	switch {
	case len(data) > 1 && data[0] == frameHello:
		f.hello = new(hello)
		err = json.Unmarshal(data[1:], f.hello)
		sender = f.hello.ID
	case len(data) > 9 && data[0] == frameRaft:
		f.history, f.message = binary.BigEndian.Uint64(data[1:]), new(pb.Message)
		if err = proto.Unmarshal(data[9:], f.message); err == nil {
			err = checkMessage(f.message)
		}
		sender = f.message.GetFrom()
	}
	if err == nil && (uint32(sender) == 0 || nodeOf(sender) != from) {
		err = errMalformed
	}
	return f, err
}

// checkMessage refuses what no member sends.
func checkMessage(m *pb.Message) error {
	switch m.GetType() {
	case pb.MsgProp:
		if len(m.Entries) != 1 || m.Entries[0].GetType() != pb.EntryNormal || m.GetTerm() != 0 {
			return errMalformed
		}
		return nil
	case pb.MsgApp:
		for i, e := range m.Entries {
			if e.GetIndex() != m.GetIndex()+1+uint64(i) {
				return errMalformed
			}
		}
	case pb.MsgSnap:
		image, err := parseImage(m.GetSnapshot().GetData())
		if err != nil {
			return err
		}
		if err := control.NewMachine().Restore(image.machine); err != nil {
			return err
		}
	case pb.MsgAppResp, pb.MsgVote, pb.MsgVoteResp, pb.MsgPreVote, pb.MsgPreVoteResp,
		pb.MsgHeartbeat, pb.MsgHeartbeatResp, pb.MsgTimeoutNow:
	default:
		return fmt.Errorf("%w: %v", errMalformed, m.GetType())
	}
	if m.GetTerm() == 0 {
		return errMalformed
	}
	return nil
}

// stamp starts each entry of the log, and says whose proposal it is. The
// leader's own decisions have none, since they are never sent twice.
type stamp struct {
	proposer memberID
	process  uint64
	serial   uint64
}

const stampBytes = 24

func (s stamp) entry(command []byte) []byte {
	data := make([]byte, 0, stampBytes+len(command))
	for _, n := range []uint64{s.proposer, s.process, s.serial} {
		data = binary.BigEndian.AppendUint64(data, n)
	}
	return append(data, command...)
}

func parseEntry(data []byte) (s stamp, command []byte, ok bool) {
	if len(data) <= stampBytes {
		return stamp{}, nil, false
	}
	number := binary.BigEndian.Uint64
	return stamp{number(data), number(data[8:]), number(data[16:])}, data[stampBytes:], true
}

// image is the data of a snapshot.
type image struct {
	// History is drawn at each founding, and tells logs apart that have nothing in common.
	History  uint64
	Sessions map[memberID]session
	machine  []byte
}

func (i image) encode() []byte {
	head := must(json.Marshal(i))
	data := binary.BigEndian.AppendUint32(make([]byte, 0, 4+len(head)+len(i.machine)), uint32(len(head)))
	return append(append(data, head...), i.machine...)
}

func parseImage(data []byte) (image, error) {
	if len(data) < 4 || int64(binary.BigEndian.Uint32(data)) > int64(len(data)-4) {
		return image{}, errMalformed
	}
	end := 4 + int(binary.BigEndian.Uint32(data))
	i := image{machine: data[end:]}
	if err := json.Unmarshal(data[4:end], &i); err != nil {
		return image{}, err
	}
	if i.History == 0 || len(i.machine) == 0 {
		return image{}, errMalformed
	}
	if i.Sessions == nil {
		i.Sessions = make(map[memberID]session)
	}
	return i, nil
}
