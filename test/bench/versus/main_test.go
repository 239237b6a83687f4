//go:build bench

package versus

import (
	"os"
	"testing"
)

func TestMain(m *testing.M) {
	if addr := os.Getenv(sinkVariable); addr != "" {
		runSink(addr)
	}
	m.Run()
	if err := drawChart(); err != nil {
		panic(err)
	}
}
