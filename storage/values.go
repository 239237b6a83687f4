package storage

import (
	"context"
	"iter"

	"ferry/storage/state"
)

// State is small durable values by key. Reads see writes at once, and writes become durable in
// the order of their calls. A Store is one, and its writes also keep their order with its records.
type State interface {
	// Get returns the value of key, or nil.
	Get(key string) ([]byte, error)
	// Scan calls fn for each key with the prefix, in order. The value is valid during the call.
	Scan(prefix string, fn func(key string, value []byte) error) error
	// Write applies ops atomically, also when storage is full, and takes ownership of their values.
	Write(ctx context.Context, ops ...state.Op) (*Commit, error)
	// MaxWrite is the most bytes that one write may hold.
	MaxWrite() int
	// Overdrawn says that only writes which do not add to the state are within storage.max_bytes.
	Overdrawn() bool
}

// Steps splits ops into the fewest writes that s takes, in order.
func Steps(s State, ops []state.Op) iter.Seq[[]state.Op] {
	return func(yield func([]state.Op) bool) {
		for rest := ops; len(rest) > 0; {
			n := max(1, opsFitting(rest, s.MaxWrite())) // Write refuses an op that is too large alone
			if !yield(rest[:n]) {
				return
			}
			rest = rest[n:]
		}
	}
}

// WriteAll writes ops in order, in as few writes as their size allows. Ops that fit in one write
// are atomic; of more, a crash or an error may keep only the first. It returns the last commit,
// or nil if there are no ops.
func WriteAll(ctx context.Context, s State, ops []state.Op) (last *Commit, err error) {
	for step := range Steps(s, ops) {
		last, err = s.Write(ctx, step...)
		if err != nil {
			return nil, err
		}
	}
	return last, nil
}

// WriteDurably is WriteAll that returns once ops are durable.
func WriteDurably(ctx context.Context, s State, ops ...state.Op) error {
	last, err := WriteAll(ctx, s, ops)
	return Await(ctx, last, err)
}
