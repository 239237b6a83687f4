//go:build interop

// Package commands_test runs ferry's client commands against Apache Kafka, beside Kafka's own tools.
package commands_test

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"ferry/test/commands"
	"ferry/test/gateway"
	"ferry/test/peers"
)

func TestMain(m *testing.M) { peers.Main(m) }

func binary(t *testing.T) commands.Runner {
	gateway.Build(t)
	return func(stdin string, args ...string) (string, string, int) {
		var stdout, stderr strings.Builder
		cmd := gateway.Command(t, args...)
		cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &stdout, &stderr
		_ = cmd.Run()
		return stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()
	}
}

func shell(t *testing.T) commands.Shell {
	return commands.Shell{T: t, Addr: peers.SharedKafka(t).Addr, Exec: binary(t)}
}

func TestScenarios(t *testing.T) { commands.Test(t, peers.SharedKafka(t).Addr, binary(t)) }

func tool(s commands.Shell, class, stdin, line string) string {
	s.Helper()
	cmd := peers.Java(s.T, class, append(strings.Fields(line), "--bootstrap-server", s.Addr)...)
	cmd.Stdin, cmd.Env = strings.NewReader(stdin), append(cmd.Environ(), "LC_ALL=C.UTF-8")
	return peers.Run(s.T, cmd)
}

// sortedLines ignores the order of lines, blank ones and spaces at their ends.
func sortedLines(text string) string {
	var lines []string
	for line := range strings.Lines(text) {
		if line = strings.TrimRight(line, " \n"); line != "" {
			lines = append(lines, line)
		}
	}
	return strings.Join(slices.Sorted(slices.Values(lines)), "\n")
}

func TestOutputIsThatOfKafkasTools(t *testing.T) {
	s := shell(t)
	s.Create("same", "--partitions 7 --config retention.ms=3600000")
	tool(s, peers.ConsoleProducer, commands.PlacementInput, "--topic same --reader-property parse.key=true")
	s.Equal(s.Placement("same"), commands.JavaPlacement)
	s.Pipe("a:1,b:2\tvalue\n", "produce --topic same --property parse.headers=true")

	flags := "--topic same --from-beginning --max-messages 7"
	// Kafka's tool drops the leader epoch before it prints, so print.epoch cannot be compared.
	for _, field := range []string{"timestamp", "partition", "offset", "headers", "key"} {
		flags += " --formatter-property print." + field + "=true"
	}
	s.Equal(sortedLines(s.OK("consume "+flags)), sortedLines(tool(s, peers.ConsoleConsumer, "", flags+" --group same")))

	// Eligible leader replicas come from an API that ferry does not use.
	eligible := regexp.MustCompile(`(?m)\tElr:.*$`)
	flags = "--describe --topic same"
	s.Equal(eligible.ReplaceAllString(s.OK("topics "+flags), ""), eligible.ReplaceAllString(tool(s, peers.Topics, "", flags), ""))

	sameGroups := func(flags string) {
		t.Helper()
		s.Equal(sortedLines(s.OK("groups --group same "+flags)), sortedLines(tool(s, peers.ConsumerGroups, "", "--group same "+flags)))
	}
	sameGroups("--reset-offsets --all-topics --shift-by -1 --dry-run")
	s.Join("same", "same")
	s.Await("groups --describe --group same --state", commands.Having("Stable"))
	sameGroups("--describe")
	sameGroups("--describe --members")
	sameGroups("--describe --state")
}

func TestDescribesAGroupOfTheNewProtocol(t *testing.T) {
	s := shell(t)
	s.Create("modern", "--partitions 2")
	peers.Spawn(t, peers.Java(t, peers.ConsoleConsumer, "--bootstrap-server", s.Addr, "--topic", "modern", "--group", "modern",
		"--command-property", "group.protocol=consumer"), new(peers.Log))
	s.Await("groups --describe --group modern --members --verbose", commands.Having("2 modern:0,1"))
	s.Fails("", "groups --reset-offsets --group modern --topic modern --to-latest", "stop its consumers first")
}

func TestConsumerLeavesItsGroupCleanly(t *testing.T) {
	for name, end := range map[string]func(s commands.Shell, p *peers.Process, output *os.File, topic string){
		"interrupt": func(_ commands.Shell, p *peers.Process, _ *os.File, _ string) { p.Signal(syscall.SIGINT) },
		"closed-pipe": func(s commands.Shell, _ *peers.Process, output *os.File, topic string) {
			output.Close()
			s.Pipe("never printed\n", "produce --topic "+topic)
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := shell(t)
			output, pipe, err := os.Pipe()
			if err != nil {
				t.Fatal(err)
			}
			defer output.Close()
			var log peers.Log
			cmd := gateway.Command(t, "consume", "--bootstrap-server", s.Addr, "--topic", name, "--group", name)
			cmd.Stdout = pipe
			p := peers.Spawn(t, cmd, &log)
			pipe.Close()
			peers.Eventually(t, "the consumer to wait for its topic", func() error { return mentions(&log, "waiting for it") })
			s.Create(name, "--partitions 1")
			s.Pipe("first\n", "produce --topic "+name)
			line, _ := bufio.NewReader(output).ReadString('\n')
			s.Equal(line, "first\n")
			end(s, p, output, name)
			if err := p.Wait(t); err != nil {
				t.Fatalf("%v\n%s", err, log.String())
			}
			s.Contains(s.OK("groups --describe --json --group "+name), `"state":"Empty"`, `"current_offset":1,`)
		})
	}
}

func mentions(log *peers.Log, phrase string) error {
	if !strings.Contains(log.String(), phrase) {
		return fmt.Errorf("it printed %q", log.String())
	}
	return nil
}

func TestControlCharactersAreEscapedOnATerminal(t *testing.T) {
	s := shell(t)
	s.Pipe("\x1b]0;title\x07 é\n", "produce --topic terminal")
	onTerminal := exec.Command(peers.Python(t), "-c", "import pty, sys; pty.spawn(sys.argv[1:])",
		gateway.Build(t), "consume", "--bootstrap-server", s.Addr, "--topic", "terminal", "--from-beginning", "--max-messages", "1")
	s.Contains(peers.Run(t, onTerminal), `\x1b]0;title\x07 é`+"\r\n")
}
