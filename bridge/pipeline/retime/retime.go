// Package retime corrects the times within a window or a bundle that was made under a wrong clock.
// A pipeline cannot, since its output must be the same on every replay, so the mirror does.
package retime

import (
	"strconv"
	"time"

	"github.com/tidwall/gjson"
)

// Header marks a record whose value has times from the same unchecked clock as its timestamp. It is not sent upstream.
const Header = "ferry-clock-in-value"

// Append appends the value of a window or a bundle, with its times moved by so many milliseconds.
func Append(dst, value []byte, by int64) []byte {
	text, copied := string(value), 0
	// skip copies what comes before a time, and leaves that out.
	skip := func(at gjson.Result) {
		dst, copied = append(dst, text[copied:at.Index]...), at.Index+len(at.Raw)
	}
	whole := gjson.Parse(text)
	if !gjson.Valid(text) || whole.Raw != text {
		return append(dst, value...)
	}
	whole.ForEach(func(name, member gjson.Result) bool {
		if name.Str == "start" || name.Str == "end" {
			if at, err := time.Parse(time.RFC3339Nano, member.Str); err == nil {
				skip(member)
				dst = append(time.UnixMilli(at.UnixMilli()+by).UTC().AppendFormat(append(dst, '"'), time.RFC3339Nano), '"')
			}
		} else if at := member.Get("time"); whole.IsArray() && member.IsObject() && at.Type == gjson.Number {
			skip(at)
			dst = strconv.AppendInt(dst, at.Int()+by, 10)
		}
		return true
	})
	return append(dst, text[copied:]...)
}
