package peers

import (
	"context"
	"crypto/rand"
	_ "embed"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

//go:embed kafka/server.properties
var baseProperties string

// KafkaOptions adjusts a Kafka. The zero value suits most tests.
type KafkaOptions struct {
	// Properties are broker settings that add to or replace those of kafka/server.properties.
	Properties map[string]string
	// AdvertisedPort is the loopback port to which clients of Addr are sent, for a proxy in front of Addr.
	AdvertisedPort int
	// FormatArgs are more arguments for kafka-storage format, such as --add-scram.
	FormatArgs []string
	// JVMFlags replace the flags that make the JVM quick to start and slow to run. A benchmark must set them.
	JVMFlags []string
}

// Kafka is one node of Apache Kafka. It keeps its data and its ports from one Start to the next.
type Kafka struct {
	// Addr advertises itself, or AdvertisedPort where that is set.
	Addr string
	// DirectAddr always advertises itself, so that a test can look behind a proxy.
	DirectAddr string
	// DataDir is the broker's log.dirs.
	DataDir string

	t        testing.TB
	config   string
	jvmFlags []string
	log      Log
	process  *Process
}

// StartKafka is NewKafka followed by Start.
func StartKafka(t testing.TB, options KafkaOptions) *Kafka {
	t.Helper()
	k := NewKafka(t, options)
	k.Start()
	return k
}

// NewKafka formats a node with a new cluster id and chooses its ports, but does not start it.
func NewKafka(t testing.TB, options KafkaOptions) *Kafka {
	t.Helper()
	dir := t.TempDir()
	k := &Kafka{
		Addr: FreeAddr(t), DirectAddr: FreeAddr(t), DataDir: filepath.Join(dir, "data"),
		t: t, config: filepath.Join(dir, "server.properties"), jvmFlags: options.JVMFlags,
	}
	if k.jvmFlags == nil {
		k.jvmFlags = quickJVM
	}
	k.log.ShowOnFailure(t, "Kafka")
	must(t, os.WriteFile(k.config, k.properties(options), 0o600))
	clusterID := rand.Text()[:21] + "A" // 16 bytes in base64
	format := []string{"format", "--cluster-id", clusterID, "--config", k.config}
	Tool(t, "kafka.tools.StorageTool", append(format, options.FormatArgs...)...)
	return k
}

func (k *Kafka) properties(options KafkaOptions) []byte {
	advertised, controller := k.Addr, FreeAddr(k.t)
	if options.AdvertisedPort != 0 {
		advertised = loopback(options.AdvertisedPort)
	}
	text := fmt.Appendf([]byte(baseProperties), `
listeners=PLAINTEXT://%[1]s,CONTROLLER://%[2]s,PROXIED://%[3]s
advertised.listeners=PLAINTEXT://%[1]s,CONTROLLER://%[2]s,PROXIED://%[4]s
controller.quorum.voters=1@%[2]s
log.dirs=%[5]s
`, k.DirectAddr, controller, k.Addr, advertised, k.DataDir)
	for _, name := range slices.Sorted(maps.Keys(options.Properties)) {
		text = fmt.Appendf(text, "%s=%s\n", name, options.Properties[name])
	}
	return text
}

// Start runs the node and waits until it serves clients.
func (k *Kafka) Start() {
	k.t.Helper()
	k.process = Spawn(k.t, java(k.t, k.jvmFlags, "", "kafka.Kafka", []string{k.config}), &k.log)
	k.process.Await(k.t, "Kafka to start", k.serving)
}

func (k *Kafka) serving() error {
	client, err := kgo.NewClient(kgo.SeedBrokers(k.DirectAddr), kgo.RequestRetries(0))
	if err != nil {
		return err
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	metadata, err := kmsg.NewPtrMetadataRequest().RequestWith(ctx, client.SeedBrokers()[0])
	if err == nil && len(metadata.Brokers) == 0 {
		return errors.New("the broker has not registered yet")
	}
	return err
}

// Stop shuts the node down cleanly.
func (k *Kafka) Stop() {
	k.t.Helper()
	_ = k.process.Stop(k.t) // a JVM always ends with status 143 on SIGTERM
}

// Kill ends the node with SIGKILL.
func (k *Kafka) Kill() { k.process.Kill() }

// Pid returns the id of the current process.
func (k *Kafka) Pid() int { return k.process.Pid() }

// Logs returns the warnings and errors of all runs.
func (k *Kafka) Logs() string { return k.log.String() }

// Tool runs one of Kafka's tools against this node, behind any proxy, and returns its standard output.
func (k *Kafka) Tool(t testing.TB, class string, args ...string) string {
	t.Helper()
	return Tool(t, class, append([]string{"--bootstrap-server", k.DirectAddr}, args...)...)
}
