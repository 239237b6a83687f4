package quorum

import (
	"bytes"
	"testing"

	pb "go.etcd.io/raft/v3/raftpb"

	"ferry/broker/cluster/control"
)

func FuzzFrame(f *testing.F) {
	const sender = 1<<32 | 5
	snapshot := &pb.Snapshot{Data: image{History: 3, machine: control.Founding{ClusterID: "c"}.Snapshot()}.encode()}
	entries := []*pb.Entry{{Index: new(uint64(1)), Data: stamp{sender, 1, 1}.entry([]byte("command"))}}
	f.Add(frame{hello: &hello{ID: sender, Nodes: "[]", Folder: Folder{"c", Records}}}.encode())
	for _, kind := range []pb.MessageType{pb.MsgApp, pb.MsgProp, pb.MsgSnap, pb.MsgHup} {
		f.Add(frame{history: 3, message: &pb.Message{Type: &kind, From: new(uint64(sender)), Term: new(uint64(2)), Entries: entries, Snapshot: snapshot}}.encode())
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		parsed, err := parseFrame(1, data)
		if err != nil {
			return
		}
		again, err := parseFrame(1, parsed.encode())
		if err != nil || !bytes.Equal(again.encode(), parsed.encode()) {
			t.Fatalf("the frame does not survive being sent on: %v", err)
		}
		if _, err := parseFrame(2, data); err == nil {
			t.Fatal("one node can speak for another")
		}
		for _, e := range parsed.message.GetEntries() {
			if s, command, ok := parseEntry(e.Data); ok && !bytes.Equal(s.entry(command), e.Data) {
				t.Fatalf("the entry %x is read as %+v", e.Data, s)
			}
		}
	})
}

func FuzzPieces(f *testing.F) {
	f.Add([]byte("\x01one "), []byte("\x00frame"))
	f.Fuzz(func(t *testing.T, first, second []byte) {
		frame, whole, err := addPiece(nil, bytes.Clone(first))
		if err != nil || whole {
			return
		}
		if frame, _, err = addPiece(frame, second); err == nil && string(frame) != string(first[1:])+string(second[1:]) {
			t.Fatalf("%q and %q make %q", first, second, frame)
		}
	})
}
