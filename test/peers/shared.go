package peers

import (
	"fmt"
	"os"
	"slices"
	"sync"
	"testing"
)

var shared struct {
	sync.Mutex
	inMain   bool
	cleanups []func()
	kafka    *Kafka
}

// Main runs a package's tests and then stops its SharedKafka:
//
//	func TestMain(m *testing.M) { peers.Main(m) }
func Main(m *testing.M) {
	shared.inMain = true
	status := m.Run()
	if status != 0 && shared.kafka != nil {
		fmt.Printf("the shared Kafka printed:\n%s", shared.kafka.log.Tail())
	}
	for _, cleanup := range slices.Backward(shared.cleanups) {
		cleanup()
	}
	os.Exit(status)
}

// SharedKafka returns one Kafka with default options for all the tests of a package, started on
// first use. Tests choose their own topic and group names, and must not stop it.
func SharedKafka(t testing.TB) *Kafka {
	t.Helper()
	shared.Lock()
	defer shared.Unlock()
	if !shared.inMain {
		t.Fatal("SharedKafka needs `func TestMain(m *testing.M) { peers.Main(m) }`")
	}
	if shared.kafka == nil {
		kafka := StartKafka(packageScope{t}, KafkaOptions{})
		kafka.t = nil // this test will end first
		shared.kafka = kafka
	}
	return shared.kafka
}

// packageScope reports to a test, but puts off its clean-up until Main ends.
type packageScope struct{ testing.TB }

func (packageScope) Cleanup(f func()) { shared.cleanups = append(shared.cleanups, f) }

func (packageScope) Failed() bool { return false }

func (s packageScope) TempDir() string {
	dir, err := os.MkdirTemp("", "ferry-peers-")
	must(s, err)
	s.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}
