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

// FuzzSetting checks that a topic setting is either refused in one line, or within its range.
func FuzzSetting(f *testing.F) {
	for i, s := range settingTable {
		f.Add(uint8(i), s.fallback)
	}
	f.Fuzz(func(t *testing.T, pick uint8, value string) {
		name := settingTable[int(pick)%len(settingTable)].name
		s, err := Options{MaxMessageBytes: 1 << 20}.resolve(map[string]string{name: value})
		if err != nil {
			if strings.ContainsFunc(err.Error(), unicode.IsControl) {
				t.Fatalf("the error is %q", err)
			}
			return
		}
		inRange := (s.Delete || s.Compact) && s.SegmentBytes >= 1024 && s.SegmentAge > 0 && s.MaxMessageBytes >= 0 &&
			s.TombstoneRetention >= 0 && s.MinCompactionLag >= 0 && s.MinDirtyRatio >= 0 && s.MinDirtyRatio <= 1
		if !inRange {
			t.Fatalf("%s=%q gave %+v", name, value, s)
		}
	})
}
