package storage

import (
	"bytes"
	"fmt"
	"slices"
	"testing"

	"ferry/storage/vfs"
)

// The store as a whole is tested through the broker, in test/simulation and test/flash.

func newHalf(t *testing.T) *journalFile {
	t.Helper()
	f, err := vfs.NewMem().OpenWrite("half")
	if err != nil {
		t.Fatal(err)
	}
	half := &journalFile{file: &patientFile{File: f}}
	if err := half.reset(1, 16*pageSize, 0); err != nil {
		t.Fatal(err)
	}
	return half
}

func (f *journalFile) commit(t *testing.T, payloads ...[]byte) {
	t.Helper()
	for _, payload := range payloads {
		pages := stampCommit(append(make([]byte, stampSize), payload...), stamp{generation: f.generation, salt: f.salt})
		if err := f.write(pages, f.end); err != nil {
			t.Fatal(err)
		}
		f.end += int64(len(pages))
	}
}

// replayed returns the first byte of each commit, and how many stretches are damaged.
func (f *journalFile) replayed(t *testing.T) string {
	t.Helper()
	var firsts []byte
	_, damaged, err := f.replay(f.size, func(_ stamp, frames []byte) error {
		firsts = append(firsts, frames[0])
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return fmt.Sprint(string(firsts), " ", damaged)
}

func TestReplayTellsATornEndFromDamage(t *testing.T) {
	for _, c := range []struct {
		name string
		at   int64
		want string
	}{
		{"padding", pageSize + 100, "abc 0"},
		{"the first commit's length", pageSize + 4, "bc 1"},
		{"the second page of a commit", 3*pageSize + 10, "ac 1"},
		{"the last commit", 4*pageSize + stampSize, "ab 0"},
		{"beyond the end", 9 * pageSize, "abc 0"},
	} {
		half := newHalf(t)
		half.commit(t, []byte("a"), bytes.Repeat([]byte("b"), 5000), []byte("c"))
		if err := half.write([]byte{0xff}, c.at); err != nil {
			t.Fatal(err)
		}
		if got := half.replayed(t); got != c.want {
			t.Errorf("a bad byte in %s: got %q, want %q", c.name, got, c.want)
		}
	}
}

func TestReplayIgnoresAnEarlierGeneration(t *testing.T) {
	half := newHalf(t)
	half.commit(t, []byte("a"), []byte("b"), []byte("c"))
	if err := half.reset(3, half.size, 0); err != nil {
		t.Fatal(err)
	}
	half.commit(t, []byte("d"))
	if got := half.replayed(t); got != "d 0" {
		t.Errorf("got %q", got)
	}
}

func TestFramesRoundTripAndCutOnesAreErrors(t *testing.T) {
	records := recordsFrame{logKey{TopicID{1, 2}, 7}, 1 << 40, 1 << 33, []byte("batches")}
	frames := records.appendTo(nil)
	ends := []int{0, len(frames)}
	for _, value := range [][]byte{[]byte("v"), {}, nil} {
		frames = appendStateFrame(frames, "key", value)
		ends = append(ends, len(frames))
	}
	var got []string
	err := eachFrame(frames,
		func(f recordsFrame) error { got = append(got, fmt.Sprint(f)); return nil },
		func(key string, value []byte) { got = append(got, fmt.Sprintf("%s=%s %v", key, value, value == nil)) })
	if want := []string{fmt.Sprint(records), "key=v false", "key= false", "key= true"}; err != nil || !slices.Equal(got, want) {
		t.Errorf("got %q, %v", got, err)
	}
	for size := range frames {
		if err := eachFrame(frames[:size], nil, nil); (err == nil) != slices.Contains(ends, size) {
			t.Errorf("cut at %d: %v", size, err)
		}
	}
}
