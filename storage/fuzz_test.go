package storage

import (
	"bytes"
	"fmt"
	"testing"
)

// FuzzFrames checks that whatever is read from a commit is written back as the same frames.
func FuzzFrames(f *testing.F) {
	records := recordsFrame{base: 7, pos: 4096, batches: []byte("batches")}.appendTo(nil)
	f.Add(appendStateFrame(appendStateFrame(records, "put", []byte{}), "delete", nil))
	f.Add([]byte{framePut, 0xff, 0xff, 0xff, 0xff, 0x0f})
	rewrite := func(frames []byte) (out []byte, err error) {
		err = eachFrame(frames, func(r recordsFrame) error {
			out = r.appendTo(out)
			return nil
		}, func(key string, value []byte) { out = appendStateFrame(out, key, value) })
		return out, err
	}
	f.Fuzz(func(t *testing.T, frames []byte) {
		once, _ := rewrite(frames)
		if twice, err := rewrite(once); err != nil || !bytes.Equal(once, twice) {
			t.Fatalf("%x came back as %x, %v", once, twice, err)
		}
	})
}

// FuzzNames checks that only the one spelling of a folder or a segment is taken for it.
func FuzzNames(f *testing.F) {
	for _, name := range []string{"a-b-12", "a--1", "-0", "a-01", segmentName(5) + ".log", "5.log"} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		if topic, n, ok := parseFolderName(name); ok && (n < 0 || fmt.Sprintf("%s-%d", topic, n) != name) {
			t.Fatalf("%q is partition %d of %q", name, n, topic)
		}
		if base, suffix, ok := parseSegmentName(name); ok && segmentName(base)+suffix != name {
			t.Fatalf("%q is %d, %q", name, base, suffix)
		}
	})
}
