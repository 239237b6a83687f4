//go:build interop

package commands_test

import (
	"bufio"
	"os"
	"strings"
	"testing"

	"ferry/test/commands"
	"ferry/test/gateway"
	"ferry/test/peers"
)

func TestKafkasToolShowsAMirrorsGroup(t *testing.T) {
	g := gateway.Start(t, `mirrors: [{name: central, brokers: ["`+peers.FreeAddr(t)+`"]}]`)
	s := commands.Shell{T: t, Addr: g.KafkaAddr, Exec: binary(t)}
	s.Create("owed", "--partitions 1")
	s.Pipe("1\n2\n3\n", "produce --topic owed")
	s.Equal(tool(s, peers.ConsumerGroups, "", "--list"), "ferry-mirror-central\n")
	const describe = "--describe --group ferry-mirror-central"
	described := tool(s, peers.ConsumerGroups, "", describe)
	s.Contains(strings.Join(strings.Fields(described), " "), "ferry-mirror-central owed 0 0 3 3 - - -")
	s.Equal(sortedLines(s.OK("groups "+describe)), sortedLines(described))
}

func TestConsumerOutlivesAKilledGateway(t *testing.T) {
	g := gateway.Start(t, "")
	s := commands.Shell{T: t, Addr: g.KafkaAddr, Exec: binary(t)}
	s.Pipe("before\n", "produce --topic t")
	output, pipe, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer output.Close()
	var log peers.Log
	log.ShowOnFailure(t, "consume")
	cmd := gateway.Command(t, strings.Fields("consume --topic t --group g --from-beginning --max-messages 2 --bootstrap-server "+s.Addr)...)
	cmd.Stdout = pipe
	consumer := peers.Spawn(t, cmd, &log)
	pipe.Close()
	lines := bufio.NewReader(output)
	line, _ := lines.ReadString('\n')
	s.Equal(line, "before\n")

	g.Kill()
	consumer.Await(t, "word of the outage", func() error { return mentions(&log, "cannot reach the broker") })
	g.Start()
	s.Pipe("after\n", "produce --topic t")
	if err := consumer.Wait(t); err != nil {
		t.Fatal(err)
	}
	line, _ = lines.ReadString('\n')
	s.Equal(line, "after\n")
	s.Contains(s.OK("groups --describe --group g --json"), `"lag":0,"members":[]`)
}
