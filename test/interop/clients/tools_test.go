//go:build interop

package clients

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"ferry/test/peers"
)

// tools runs Kafka's command-line tools against one broker.
type tools struct{ *broker }

// run returns what a tool prints, with each run of blanks made one space.
func (k tools) run(class, args, input string) string {
	k.t.Helper()
	return squeeze(peers.Run(k.t, withInput(k.command(class, args), input)))
}

func (k tools) command(class, args string) *exec.Cmd {
	k.t.Helper()
	words := append([]string{"--bootstrap-server", k.addr}, strings.Fields(args)...)
	if k.mechanism != "" {
		file := filepath.Join(k.t.TempDir(), "client.properties")
		k.must(os.WriteFile(file, []byte(k.javaProperties()), 0o600))
		words = append(words, "--command-config", file)
	}
	return peers.Java(k.t, class, words...)
}

func squeeze(text string) string { return regexp.MustCompile(`[ \t]+`).ReplaceAllString(text, " ") }

// expect runs a tool and checks that its output matches each pattern. Many report errors with status 0.
func (k tools) expect(class, args string, patterns ...string) {
	k.t.Helper()
	k.match(class+" "+args, k.run(class, args, ""), patterns...)
}

func (k tools) match(command, output string, patterns ...string) {
	k.t.Helper()
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?m)" + pattern).MatchString(output) {
			k.t.Fatalf("%s printed nothing like %q:\n%.4000s", command, pattern, output)
		}
	}
}

// TestKafkaTools is one session at the command line, so each step builds on those before.
func TestKafkaTools(t *testing.T) {
	t.Parallel()
	b := startBroker(t)
	for _, step := range []struct {
		name string
		run  func(tools)
	}{
		{"topics create", tools.createTopic},
		{"console-producer", tools.consoleProducer},
		{"console-consumer", tools.consoleConsumer},
		{"consumer-groups", tools.consumerGroups},
		{"topics alter, describe and list", tools.alterTopic},
		{"configs", tools.configs},
		{"producer-perf-test", tools.producerPerf},
		{"delete-records and get-offsets", tools.deleteRecords},
		{"dump-log", tools.dumpLog},
	} {
		t.Log(step.name)
		step.run(tools{b})
	}
}

func (k tools) createTopic() {
	k.expect(peers.Topics, "--create --topic pumps --partitions 1 --replication-factor 1 --config retention.ms=3600000",
		`^Created topic pumps\.$`)
}

func (k tools) consoleProducer() {
	k.run(peers.ConsoleProducer, "--topic pumps --reader-property parse.key=true --reader-property key.separator=:",
		"a:zero\nb:one\nc:two\nd:three\ne:four\n")
}

func (k tools) consoleConsumer() {
	k.expect(peers.ConsoleConsumer, "--topic pumps --from-beginning --group shift --max-messages 5",
		`\Azero\none\ntwo\nthree\nfour\n\z`)
	k.expect(peers.ConsoleConsumer, "--topic pumps --partition 0 --offset 2 --max-messages 2 --formatter-property print.key=true",
		`\Ac two\nd three\n\z`)
}

func (k tools) consumerGroups() {
	// The columns are the group, topic, partition, committed offset, log end and lag.
	k.expect(peers.ConsumerGroups, "--list", `^shift$`)
	k.expect(peers.ConsumerGroups, "--describe --group shift", `^shift pumps 0 5 5 0 `)
	k.expect(peers.ConsumerGroups, "--reset-offsets --group shift --topic pumps --to-offset 1 --execute", `^shift pumps 0 1 ?$`)
	k.expect(peers.ConsumerGroups, "--describe --group shift", `^shift pumps 0 1 5 4 `)
	k.expect(peers.ConsumerGroups, "--delete --group shift", `'shift'\) was successful`)
}

func (k tools) alterTopic() {
	k.run(peers.Topics, "--alter --topic pumps --partitions 3", "")
	k.expect(peers.Topics, "--describe --topic pumps",
		`^Topic: pumps TopicId: \S{22} PartitionCount: 3 ReplicationFactor: 1 Configs: .*retention\.ms=3600000`,
		`Topic: pumps Partition: 2 Leader: 1 Replicas: 1 Isr: 1`)
	k.expect(peers.Topics, "--list", `^pumps$`)
}

func (k tools) configs() {
	const entity = "--entity-type topics --entity-name pumps "
	k.expect(peers.Configs, entity+"--alter --add-config max.message.bytes=500000 --delete-config retention.ms",
		`^Completed updating config for topic pumps\.$`)
	k.expect(peers.Configs, entity+"--describe",
		`\ADynamic configs for topic pumps are:\n max\.message\.bytes=500000 sensitive=false .*\n\z`)
}

func (k tools) producerPerf() {
	k.expect(peers.Topics, "--create --topic load --partitions 1", `^Created topic load\.$`)
	k.expect(peers.ProducerPerf, "--topic load --num-records 5000 --record-size 200 --throughput -1 --command-property compression.type=lz4",
		`^5000 records sent, .* 99\.9th\.$`)
}

func (k tools) deleteRecords() {
	plan := filepath.Join(k.t.TempDir(), "delete.json")
	k.must(os.WriteFile(plan, []byte(`{"version":1,"partitions":[{"topic":"pumps","partition":0,"offset":3}]}`), 0o600))
	k.expect(peers.DeleteRecords, "--offset-json-file "+plan, `^partition: pumps-0 low_watermark: 3$`)
	k.expect(peers.GetOffsets, "--topic pumps --time earliest", `\Apumps:0:3\npumps:1:0\npumps:2:0\n\z`)
	k.expect(peers.GetOffsets, "--topic load|pumps", `\Aload:0:5000\npumps:0:5\npumps:1:0\npumps:2:0\n\z`)
}

func (k tools) dumpLog() {
	k.Stop()
	dump := func(topic, option string) string {
		output := peers.Tool(k.t, peers.DumpLog, "--files", strings.Join(k.segments(topic, 0), ","), option)
		if regexp.MustCompile(`isvalid: false|invalid bytes`).MatchString(output) {
			k.t.Fatalf("dump-log found damage in %s:\n%.4000s", topic, output)
		}
		return output
	}
	k.match("dump-log", dump("pumps", "--print-data-log"), `magic: 2 .* isvalid: true`,
		`^\| offset: 3 .* key: d payload: three$`, `^\| offset: 4 .* key: e payload: four$`)

	load := dump("load", "--deep-iteration")
	k.match("dump-log", load, `compresscodec: lz4 .* isvalid: true`, `^\| offset: 4999 .* valueSize: 200 `)
	if records := strings.Count(load, "\n| offset: "); records != 5000 {
		k.t.Fatalf("dump-log shows %d records of the 5000 sent", records)
	}
}
