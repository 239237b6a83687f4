// Package readings supplies sensor readings to the demo, the tests and the benchmarks.
package readings

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"os"
)

const (
	// The size of the generated set, close to that of a recording of 35 pumps.
	defaultDevices = 35
	defaultCount   = 46_806

	maxLineBytes = 2 << 20
)

// Reading is one MQTT message. Each topic stands for one device.
type Reading struct {
	Topic   string
	Payload []byte
}

// Load returns the readings of the file that FERRY_READINGS names, or generated ones when it is unset.
func Load() ([]Reading, error) {
	if path := os.Getenv("FERRY_READINGS"); path != "" {
		return ReadFile(path)
	}
	return Generate(1, defaultDevices, defaultCount), nil
}

// ReadFile reads lines of the form "TOPIC PAYLOAD", as mosquitto_sub -v prints them, plain or gzipped.
func ReadFile(path string) ([]Reading, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	all, err := read(file)
	if err != nil {
		return nil, fmt.Errorf("readings in %q: %w", path, err)
	}
	return all, nil
}

func read(source io.Reader) ([]Reading, error) {
	text, err := unzip(bufio.NewReader(source))
	if err != nil {
		return nil, err
	}
	lines := bufio.NewScanner(text)
	lines.Buffer(nil, maxLineBytes)
	var all []Reading
	number := 1
	for ; lines.Scan(); number++ {
		if len(lines.Bytes()) == 0 {
			continue
		}
		topic, payload, found := bytes.Cut(lines.Bytes(), []byte(" "))
		if !found || len(topic) == 0 {
			if lines.Err() != nil {
				break // a read error cut this line short
			}
			return nil, fmt.Errorf("line %d: want a topic, a space and a payload", number)
		}
		all = append(all, Reading{Topic: string(topic), Payload: bytes.Clone(payload)})
	}
	if err := lines.Err(); err != nil {
		return nil, fmt.Errorf("line %d: %w", number, err)
	}
	if len(all) == 0 {
		return nil, fmt.Errorf("there is no line of the form %q", "TOPIC PAYLOAD")
	}
	return all, nil
}

func unzip(source *bufio.Reader) (io.Reader, error) {
	if magic, _ := source.Peek(2); string(magic) == "\x1f\x8b" {
		return gzip.NewReader(source)
	}
	return source, nil
}

// ByTopic splits readings by device. Devices come in order of first appearance, and each keeps its order.
func ByTopic(all []Reading) [][]Reading {
	var devices [][]Reading
	index := map[string]int{}
	for _, reading := range all {
		i, seen := index[reading.Topic]
		if !seen {
			i = len(devices)
			index[reading.Topic] = i
			devices = append(devices, nil)
		}
		devices[i] = append(devices[i], reading)
	}
	return devices
}
