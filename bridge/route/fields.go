package route

import (
	"strings"

	"github.com/tidwall/gjson"

	"ferry/internal/pattern"
	"ferry/storage/batch"
)

// maxJSONDepth bounds the stack that gjson's validator, which recurses, can use.
const maxJSONDepth = 128

// Message is an MQTT message on its way to becoming a record.
type Message struct {
	Topic, Payload []byte
	ClientID       string
	// Retained marks a source's replay of a retained message.
	Retained bool
	// Properties are the MQTT 5 user properties, in order.
	Properties []batch.Header
}

// fields looks up what templates ask of one message. Its strings are views of
// the message's bytes.
type fields struct {
	topic, payload, clientID string
	checked, isJSON          bool
}

func fieldsOf(m *Message) fields {
	return fields{topic: view(m.Topic), payload: view(m.Payload), clientID: m.ClientID}
}

// value returns false if the message lacks the field.
func (f *fields) value(part *pattern.Part) (string, bool) {
	switch part.Kind {
	case pattern.Level:
		return levelOf(f.topic, part.Level), true
	case pattern.MQTTTopic:
		return f.topic, true
	case pattern.ClientID:
		return f.clientID, f.clientID != ""
	case pattern.Payload:
		return f.payload, true
	case pattern.JSON:
		return f.jsonField(part.Path)
	default:
		return part.Text, true
	}
}

// render appends the filled-in template to dst, or returns dst and false.
func (f *fields) render(dst []byte, t pattern.Template) ([]byte, bool) {
	start := len(dst)
	for i := range t {
		text, ok := f.value(&t[i])
		if !ok {
			return dst[:start], false
		}
		dst = append(dst, text...)
	}
	return dst, true
}

func levelOf(topic string, n int) string {
	for range n {
		_, topic, _ = strings.Cut(topic, "/")
	}
	level, _, _ := strings.Cut(topic, "/")
	return level
}

// jsonField gives a string's text and any other value as it is written, so that
// no number is rounded. Null and "" tell nothing apart, and count as missing.
func (f *fields) jsonField(path string) (string, bool) {
	if !f.holdsJSON() {
		return "", false
	}
	switch result := gjson.Get(f.document(), path); result.Type {
	case gjson.Null:
		return "", false
	case gjson.String:
		return result.Str, result.Str != ""
	default:
		return result.Raw, true
	}
}

// document is the payload less what some senders wrap JSON in: Windows' byte
// order mark, and the NUL that ends a C string.
func (f *fields) document() string {
	return strings.TrimRight(strings.TrimPrefix(f.payload, "\ufeff"), "\x00")
}

// holdsJSON checks the whole payload, since gjson would find fields in anything.
func (f *fields) holdsJSON() bool {
	if !f.checked {
		document := f.document()
		f.checked, f.isJSON = true, isShallow(document) && gjson.Valid(document) && isContainer(document)
	}
	return f.isJSON
}

// isContainer rules out a bare string, in whose text gjson would look for brackets.
func isContainer(document string) bool {
	first := strings.TrimLeft(document, " \t\r\n")[0]
	return first == '{' || first == '['
}

func isShallow(document string) bool {
	if strings.Count(document, "{")+strings.Count(document, "[") <= maxJSONDepth {
		return true
	}
	depth, quoted := 0, false
	for i := 0; i < len(document) && depth <= maxJSONDepth; i++ {
		switch c := document[i]; {
		case c == '\\':
			i++
		case c == '"':
			quoted = !quoted
		case quoted:
		case c == '{' || c == '[':
			depth++
		case c == '}' || c == ']':
			depth--
		}
	}
	return depth <= maxJSONDepth
}
