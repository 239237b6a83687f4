//go:build bench

package versus

import (
	"bufio"
	"encoding/binary"
	"net"
	"os"
	"os/exec"
	"testing"

	"ferry/bridge/mqtt/packet"
	"ferry/test/peers"
)

const sinkVariable = "VERSUS_SINK"

// sink acknowledges and throws away, which shows how fast the generator can go.
var sink = contender{"Generator's limit", func(t testing.TB) server {
	addr, cmd := peers.FreeAddr(t), exec.Command(os.Args[0])
	cmd.Env = append(os.Environ(), sinkVariable+"="+addr, "GOMAXPROCS=1")
	process := peers.Spawn(t, cmd, new(peers.Log))
	process.Await(t, "the sink to listen", func() error {
		conn, err := net.Dial("tcp", addr)
		if err == nil {
			_ = conn.Close()
		}
		return err
	})
	return server{addr: addr, pid: process.Pid()}
}}

func runSink(addr string) {
	listener, err := net.Listen("tcp", addr)
	for err == nil {
		var conn net.Conn
		if conn, err = listener.Accept(); err == nil {
			go discard(conn)
		}
	}
	panic(err)
}

func discard(conn net.Conn) {
	defer conn.Close()
	in, acks := bufio.NewReaderSize(conn, 8<<10), []byte(nil)
	for {
		first, _ := in.ReadByte() // the next read fails as well
		length, err := binary.ReadUvarint(in)
		if err != nil {
			return
		}
		body, err := in.Peek(int(length))
		if err != nil {
			return
		}
		if packet.Type(first>>4) == packet.TypeConnect {
			acks = append(acks, 0x20, 2, 0, 0)
		} else {
			id := body[2+binary.BigEndian.Uint16(body):]
			acks = append(acks, 0x40, 2, id[0], id[1])
		}
		if _, _ = in.Discard(len(body)); in.Buffered() == 0 {
			_, _ = conn.Write(acks)
			acks = acks[:0]
		}
	}
}
