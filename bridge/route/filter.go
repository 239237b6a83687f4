package route

import (
	"strings"
	"unicode/utf8"
	"unsafe"
)

// maxTopicLength is what fits in an MQTT string.
const maxTopicLength = 65535

// ValidFilter reports whether a client may subscribe to filter.
func ValidFilter(filter string) bool {
	if !validString(filter) {
		return false
	}
	for more := true; more; {
		var level string
		level, filter, more = strings.Cut(filter, "/")
		if strings.ContainsAny(level, "+#") && level != "+" && (level != "#" || more) {
			return false
		}
	}
	return true
}

// ValidTopic reports whether a client may publish to topic.
func ValidTopic[T string | []byte](topic T) bool {
	s := view(topic)
	return validString(s) && strings.IndexByte(s, '+') < 0 && strings.IndexByte(s, '#') < 0
}

func validString(s string) bool {
	return s != "" && len(s) <= maxTopicLength && utf8.ValidString(s) && strings.IndexByte(s, 0) < 0
}

// Match reports whether a valid filter matches topic. As MQTT has it, "a/#"
// matches "a", and a leading wildcard matches no topic that starts with "$".
func Match[T string | []byte](filter string, topic T) bool {
	rest := view(topic)
	if strings.HasPrefix(rest, "$") && !strings.HasPrefix(filter, "$") {
		return false
	}
	for {
		want, filterRest, filterMore := strings.Cut(filter, "/")
		level, topicRest, topicMore := strings.Cut(rest, "/")
		switch {
		case want == "#":
			return true
		case want != "+" && want != level:
			return false
		case !topicMore:
			return !filterMore || filterRest == "#"
		case !filterMore:
			return false
		}
		filter, rest = filterRest, topicRest
	}
}

// view reads text as a string without copying it. The result must not be kept.
func view[T string | []byte](text T) string {
	if b, ok := any(text).([]byte); ok {
		return unsafe.String(unsafe.SliceData(b), len(b))
	}
	return string(text)
}
