package state

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/cespare/xxhash/v2"
	"github.com/dgraph-io/badger/v4"
)

// Badger's value log is collected only after compactions, which long values
// hardly ever start, so it would grow without bound. A value longer than
// chunkSize is therefore stored in chunks, which stay in the tables. Chunks
// are written before the entry that names them and deleted after it.
const chunkSize = 16 << 10

// Badger's keys.
const (
	entryPrefix = "v" // + key: an entry
	chunkPrefix = "c" // + id (8 bytes) + index (4 bytes): part of a long value
	tallyKey    = "t"
)

// The first byte of an entry.
const (
	kindInline  = 1 // the value follows
	kindChunked = 2 // an id and the value's length follow, 8 bytes each
)

// tally is stored with every transaction. It exposes the entries that Badger
// drops without a word when one of its files is missing or cut short.
type tally struct {
	transactions uint64
	digest       uint64 // the sum of hashPair over every other key
}

func (t tally) encode() []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, t.transactions), t.digest)
}

func decodeTally(b []byte) (tally, error) {
	if len(b) != 16 {
		return tally{}, fmt.Errorf("the tally is %d bytes long", len(b))
	}
	return tally{binary.BigEndian.Uint64(b), binary.BigEndian.Uint64(b[8:])}, nil
}

// hashPair is zero for an absent value.
func hashPair(key, value []byte) uint64 {
	if value == nil {
		return 0
	}
	var h xxhash.Digest
	h.ResetWithSeed(xxhash.Sum64(key))
	_, _ = h.Write(value) // it never fails
	return h.Sum64()
}

// chunks locates a long value. The zero value has none.
type chunks struct{ id, size uint64 }

func chunksOf(entry []byte) chunks {
	if len(entry) != 17 || entry[0] != kindChunked {
		return chunks{}
	}
	return chunks{binary.BigEndian.Uint64(entry[1:]), binary.BigEndian.Uint64(entry[9:])}
}

func (c chunks) entry() []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64([]byte{kindChunked}, c.id), c.size)
}

func (c chunks) count() int { return int((c.size + chunkSize - 1) / chunkSize) }

func (c chunks) key(index int) []byte {
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64([]byte(chunkPrefix), c.id), uint32(index))
}

// getRaw returns a copy of what Badger holds under key, or nil.
func getRaw(txn *badger.Txn, key []byte) ([]byte, error) {
	item, err := txn.Get(key)
	if errors.Is(err, badger.ErrKeyNotFound) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	return item.ValueCopy(nil)
}

// scanRaw visits what Badger holds. Its arguments are valid during fn.
func scanRaw(txn *badger.Txn, prefix string, fn func(key, value []byte) error) error {
	it := txn.NewIterator(badger.IteratorOptions{Prefix: []byte(prefix)})
	defer it.Close()
	for it.Rewind(); it.Valid(); it.Next() {
		item := it.Item()
		if err := item.Value(func(value []byte) error { return fn(item.Key(), value) }); err != nil {
			return err
		}
	}
	return nil
}

// valueOf returns the value that an entry holds or names.
func valueOf(txn *badger.Txn, entry []byte) ([]byte, error) {
	if len(entry) > 0 && entry[0] == kindInline {
		return entry[1:], nil
	}
	c := chunksOf(entry)
	var value []byte
	for i := range c.count() {
		part, err := getRaw(txn, c.key(i))
		if err != nil {
			return nil, err
		}
		value = append(value, part...)
	}
	if c.size == 0 || uint64(len(value)) != c.size {
		return nil, errors.New("a stored value is incomplete")
	}
	return value, nil
}
