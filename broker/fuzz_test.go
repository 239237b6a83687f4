package broker

import (
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"unicode"
)

func FuzzStoredProducer(f *testing.F) {
	f.Add(appendVarints([]byte{stateVersion}, 1, 20, 0, 10, 1, 0, 10, -1))
	f.Fuzz(func(t *testing.T, value []byte) {
		if first := decodeProducer(producerKey{}, value); first != nil {
			if again := decodeProducer(producerKey{}, first.encode()); !reflect.DeepEqual(first, again) {
				t.Fatalf("%+v came back as %+v", first, again)
			}
		}
	})
}

// FuzzTopicName checks that no name that is accepted can leave the data folder or break a line.
func FuzzTopicName(f *testing.F) {
	for _, name := range []string{"a.b_c-1", "..", "../a", `a\b`, "a\nb", "a\x00"} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		if CheckTopicName(name) == nil && (filepath.Dir(filepath.Join("topics", name)) != "topics" || strings.ContainsFunc(name, unicode.IsControl)) {
			t.Fatalf("%q was accepted", name)
		}
	})
}
