package configs

import "strings"

type nodeKind int

const (
	kindNull nodeKind = iota
	kindText
	kindNumber
	kindBoolean
	kindList
	kindTable
)

// node is a value as it was written. Unlike a decoded Go value it keeps the spelling of numbers,
// repeated keys and line numbers, which strict decoding and its messages need.
type node struct {
	kind   nodeKind
	text   string // of a scalar
	items  []*node
	fields []field
	origin string // file and line, variable or flag
	dir    string // what a path is relative to; empty for the working directory
}

type field struct {
	key   string
	value *node
}

func (n *node) scalar() bool {
	return n.kind == kindText || n.kind == kindNumber || n.kind == kindBoolean
}

// describe names what the node is, to begin a sentence in a message.
func (n *node) describe() string {
	switch n.kind {
	case kindList:
		return "a list"
	case kindTable:
		return "a group of keys"
	case kindText:
		return show(n.text)
	default:
		return strings.Trim(show(n.text), `"`)
	}
}
