//go:build interop

package clients

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"ferry/test/gateway"
	"ferry/test/peers"
)

// codecs is in the order of the numbers that stand for them in a batch.
var codecs = []string{"none", "gzip", "snappy", "lz4", "zstd"}

// client is one Kafka library, in a process of its own.
type client interface {
	// produce sends records, placed by key, and returns when all are acknowledged.
	produce(t *testing.T, addr string, byCodec map[string][]record)
	// consumer is a member of the group that commits as it goes and prints each record.String().
	consumer(addr string) *exec.Cmd
}

var clients = map[string]func(*testing.T) client{
	"java": func(t *testing.T) client {
		java := peers.CompileJava(t, "drivers/Driver.java")
		return driver(func(args ...string) *exec.Cmd { return java("Driver", args...) })
	},
	"kafka-python-2":  func(t *testing.T) client { return program(peers.DebianPython(t), "drivers/kafka_python.py") },
	"kafka-python-3":  func(t *testing.T) client { return program(peers.Python(t), "drivers/kafka_python.py") },
	"confluent-kafka": func(t *testing.T) client { return program(peers.Python(t), "drivers/confluent.py") },
	"kcat":            func(t *testing.T) client { return kcat(peers.Kcat(t)) },
	"kafkajs": func(t *testing.T) client {
		return driver(func(args ...string) *exec.Cmd {
			return peers.Node(t, append([]string{"drivers/kafkajs.js"}, args...)...)
		})
	},
	"sarama":   func(t *testing.T) client { return program(goDrivers(t), "sarama") },
	"kafka-go": func(t *testing.T) client { return program(goDrivers(t), "kafka-go") },
	"franz-go": func(t *testing.T) client { return program(goDrivers(t), "franz-go") },
}

// driver runs one of the programs in drivers/. They all take the same commands:
//
//	produce BROKER TOPIC        send each line "CODEC KEY VALUE" of standard input
//	consume BROKER TOPIC GROUP  print "PARTITION OFFSET KEY VALUE" until killed
//
// They keep their library's defaults, but for shorter group timers.
type driver func(args ...string) *exec.Cmd

func program(path, first string) driver {
	return func(args ...string) *exec.Cmd { return exec.Command(path, append([]string{first}, args...)...) }
}

func goDrivers(t *testing.T) string {
	return gateway.BuildProgram(t, filepath.Join("test", "interop", "clients", "drivers", "golang"), "go-drivers")
}

func (d driver) produce(t *testing.T, addr string, byCodec map[string][]record) {
	var input strings.Builder
	for _, codec := range codecs {
		for _, r := range byCodec[codec] {
			fmt.Fprintln(&input, codec, r.key, r.value)
		}
	}
	feed(t, d("produce", addr, topic), input.String())
}

func (d driver) consumer(addr string) *exec.Cmd { return d("consume", addr, topic, group) }

// kcat is the path of that program, which needs no driver.
type kcat string

func (k kcat) produce(t *testing.T, addr string, byCodec map[string][]record) {
	for _, codec := range codecs {
		var input strings.Builder
		for _, r := range byCodec[codec] {
			fmt.Fprintf(&input, "%s:%s\n", r.key, r.value)
		}
		feed(t, exec.Command(string(k), "-b", addr, "-P", "-t", topic, "-K:", "-X", "compression.codec="+codec), input.String())
	}
}

func (k kcat) consumer(addr string) *exec.Cmd {
	settings := strings.Fields(`-X auto.offset.reset=earliest -X auto.commit.interval.ms=200
		-X session.timeout.ms=6000 -X heartbeat.interval.ms=500 -X check.crcs=true`)
	const outliveBroker, unbuffered = "-E", "-u"
	return exec.Command(string(k), slices.Concat(settings,
		[]string{"-b", addr, outliveBroker, unbuffered, "-f", `%p %o %k %s\n`, "-G", group, topic})...)
}

// feed runs a command on some input and returns its output.
func feed(t *testing.T, cmd *exec.Cmd, input string) string {
	t.Helper()
	cmd.Stdin = strings.NewReader(input)
	return peers.Run(t, cmd)
}
