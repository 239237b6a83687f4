package storage

import "testing"

func TestBuffersGoOnceLargeCommitsAreOver(t *testing.T) {
	c := committer{Store: new(Store)}
	small := func(commits int) {
		for range commits {
			c.forgetLargeBuffers(amortisedBytes - 1)
		}
	}
	fill := func() {
		c.buf = make([]byte, 1)
		c.spare.put(&chunk{batches: make([]byte, 1)})
	}
	kept := func() bool { return c.buf != nil || len(c.spare.list) > 0 }

	fill()
	small(smallRunLength - 1)
	c.forgetLargeBuffers(amortisedBytes)
	if small(smallRunLength - 1); !kept() {
		t.Error("they went between large commits")
	}
	if small(1); kept() {
		t.Error("they outlived the large commits")
	}
	fill()
	if small(3 * smallRunLength); !kept() {
		t.Error("those of small commits are not reused")
	}
}
