//go:build interop

// Package armv6 runs the binary that `make cross` builds for a Pi Zero, under emulation.
package armv6

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"ferry/internal/readings"
	"ferry/test/gateway"
	"ferry/test/peers"
)

func TestPublishCrashMirrorAndReadBack(t *testing.T) {
	central := gateway.New(t, "")
	pi := gateway.New(t, fmt.Sprintf("mirrors: [{name: central, brokers: [%q]}]", central.KafkaAddr))
	// The processor of a Pi Zero, which faults on any ARMv7 instruction.
	pi.Program = []string{peers.Program(t, "qemu-arm", "qemu-user"), "-cpu", "arm1176",
		filepath.Join(peers.Root(t), "dist", "ferry-linux-armv6")}
	pi.Start()

	sent := readings.Generate(1, 1, 500)
	var lines strings.Builder
	for _, reading := range sent {
		fmt.Fprintf(&lines, "%s\n", reading.Payload)
	}
	publish := exec.Command(peers.Program(t, "mosquitto_pub", "mosquitto-clients"),
		"-L", "mqtt://"+pi.MQTTAddr+"/"+sent[0].Topic, "-q", "1", "-l")
	publish.Stdin = strings.NewReader(lines.String())
	peers.Run(t, publish)

	pi.Kill()
	central.Start()
	pi.Start()
	for name, addr := range map[string]string{"the gateway": pi.KafkaAddr, "upstream": central.KafkaAddr} {
		pi.Await("the readings in "+name, func() error {
			got, err := exec.CommandContext(t.Context(), peers.Kcat(t), "-b", addr, "-C", "-t", "mqtt", "-e", "-q").Output()
			if err == nil && string(got) != lines.String() {
				err = fmt.Errorf("the %d records read are not the %d sent", strings.Count(string(got), "\n"), len(sent))
			}
			return err
		})
	}
	pi.Stop()
}
