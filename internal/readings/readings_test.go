package readings

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
)

func gzipped(t *testing.T, text string) string {
	t.Helper()
	var out bytes.Buffer
	writer := gzip.NewWriter(&out)
	if _, err := writer.Write([]byte(text)); err != nil {
		t.Fatal(err)
	}
	if err := writer.Close(); err != nil {
		t.Fatal(err)
	}
	return out.String()
}

func TestLoadReadsPlainAndGzippedFiles(t *testing.T) {
	const text = "a/1 {\"x\": 1}\r\n\nb/2 \na/1 last"
	want := []Reading{{"a/1", []byte(`{"x": 1}`)}, {"b/2", []byte{}}, {"a/1", []byte("last")}}
	for _, content := range []string{text, gzipped(t, text)} {
		path := filepath.Join(t.TempDir(), "readings")
		if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		t.Setenv("FERRY_READINGS", path)
		if got, err := Load(); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("got %q, %v; want %q", got, err, want)
		}
	}
}

func TestBadFilesAreExplained(t *testing.T) {
	whole := gzipped(t, "a 1\nb 2\n")
	for want, content := range map[string]string{
		"line 2: want a topic":   "a 1\nb\n",
		"line 1: want a topic":   " 1\n",
		"there is no line":       "\n",
		"line 1: bufio.Scanner:": "a " + strings.Repeat("x", maxLineBytes),
		"unexpected EOF":         whole[:len(whole)-4],
	} {
		if _, err := read(strings.NewReader(content)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestGeneratedReadingsAreSeededAndOrderedInTime(t *testing.T) {
	all := Generate(7, 3, 100)
	if !reflect.DeepEqual(all, Generate(7, 3, 100)) || reflect.DeepEqual(all, Generate(8, 3, 100)) {
		t.Error("the seed alone should decide the readings")
	}
	devices := ByTopic(all)
	if len(devices) != 3 || len(devices[0]) != 34 || len(devices[2]) != 33 {
		t.Fatalf("100 readings were not dealt to 3 devices in turn: %d devices", len(devices))
	}
	for _, device := range devices {
		previous := ""
		for _, reading := range device {
			var fields struct{ TS string }
			if err := json.Unmarshal(reading.Payload, &fields); err != nil || fields.TS <= previous {
				t.Fatalf("%s after ts %q: %v", reading.Payload, previous, err)
			}
			previous = fields.TS
		}
	}
}
