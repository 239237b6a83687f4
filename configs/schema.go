package configs

import (
	"reflect"
	"slices"
	"strings"
)

// key is one key of the schema, found through the tags of the structs.
type key struct {
	name  string // with dots where it lies inside sections
	index []int
	typ   reflect.Type
	tag   reflect.StructTag
}

// keysOf lists the keys that hold a struct's values. Sections, which are plain struct fields, are opened up;
// a list or an optional group is one key, which a variable or flag replaces whole.
func keysOf(t reflect.Type) []key {
	var keys []key
	for f := range t.Fields() {
		tag, ok := f.Tag.Lookup("mapstructure")
		name, _, _ := strings.Cut(tag, ",")
		switch {
		case !ok || name == "-":
		case f.Type.Kind() != reflect.Struct:
			keys = append(keys, key{name, f.Index, f.Type, f.Tag})
		default:
			for _, inner := range keysOf(f.Type) {
				inner.name = strings.TrimPrefix(name+"."+inner.name, ".")
				inner.index = slices.Concat(f.Index, inner.index)
				keys = append(keys, inner)
			}
		}
	}
	return keys
}

func (k key) variable() string {
	return variablePrefix + strings.ToUpper(strings.ReplaceAll(k.name, ".", "_"))
}

// childrenOf lists the names directly inside a section, whose prefix is empty or ends in a dot.
func childrenOf(keys []key, prefix string) []string {
	var children []string
	for _, k := range keys {
		rest, inside := strings.CutPrefix(k.name, prefix)
		if child, _, _ := strings.Cut(rest, "."); inside && !slices.Contains(children, child) {
			children = append(children, child)
		}
	}
	return children
}

// otherNames are what people who know Kafka, Mosquitto or other brokers call Ferry's keys.
var otherNames = map[string]string{
	"bootstrapservers": "brokers", "bootstrapserver": "brokers", "servers": "brokers",
	"listeners": "listen", "listener": "listen", "port": "listen", "bind": "listen", "address": "listen",
	"user": "username", "pass": "password", "filter": "match", "topics": "subscribe", "host": "url", "broker": "url",
	"retentionms": "retention", "cleanuppolicy": "cleanup", "numpartitions": "partitions", "ssl": "tls",
	"upstream": "mirrors", "logging": "log",
}

// closest returns the candidate that the word is most likely a misspelling of, or "".
func closest(word string, candidates []string) string {
	word = letters(word)
	best, bestDistance := "", min(len(word)/3, 2)+1
	for _, candidate := range candidates {
		if d := editDistance(word, letters(candidate)); d < bestDistance {
			best, bestDistance = candidate, d
		}
	}
	if best == "" && slices.Contains(candidates, otherNames[word]) {
		return otherNames[word]
	}
	return best
}

// letters drops case and separators, so that maxBytes, max-bytes and max_bytes compare equal.
func letters(word string) string {
	return strings.NewReplacer("_", "", "-", "", ".", "", " ", "").Replace(strings.ToLower(word))
}

// editDistance counts insertions, deletions, replacements and swaps of neighbours.
func editDistance(a, b string) int {
	twoBack, previous, current := make([]int, len(b)+1), make([]int, len(b)+1), make([]int, len(b)+1)
	for j := range previous {
		previous[j] = j
	}
	for i := 1; i <= len(a); i++ {
		current[0] = i
		for j := 1; j <= len(b); j++ {
			replace := previous[j-1]
			if a[i-1] != b[j-1] {
				replace++
			}
			current[j] = min(replace, previous[j]+1, current[j-1]+1)
			if i > 1 && j > 1 && a[i-1] == b[j-2] && a[i-2] == b[j-1] {
				current[j] = min(current[j], twoBack[j-2]+1)
			}
		}
		twoBack, previous, current = previous, current, twoBack
	}
	return previous[len(b)]
}

// ChangedKeys lists the keys whose values differ in another configuration.
func (c *Config) ChangedKeys(other *Config) (changed []string) {
	ours, theirs := reflect.ValueOf(c).Elem(), reflect.ValueOf(other).Elem()
	for _, k := range keysOf(ours.Type()) {
		if !reflect.DeepEqual(ours.FieldByIndex(k.index).Interface(), theirs.FieldByIndex(k.index).Interface()) {
			changed = append(changed, k.name)
		}
	}
	return changed
}
