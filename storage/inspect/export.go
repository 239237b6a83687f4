package inspect

import (
	"bufio"
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"ferry/storage/batch"
)

// internalPrefix starts the names of the gateway's own logs, which hold copies
// of messages in a form of their own.
const internalPrefix = "@"

// Export writes the records of the named topics, or of all but internal logs,
// as a JSON object a line, by topic, partition and offset. It passes over
// damage, which the report then lists.
func (f *Folder) Export(ctx context.Context, out io.Writer, topics []string) (*Report, error) {
	w := bufio.NewWriterSize(out, 64<<10)
	var line []byte
	report, err := f.read(ctx, topics, func(p *Partition, r *batch.Record) error {
		if len(topics) == 0 && strings.HasPrefix(p.Topic, internalPrefix) {
			return nil
		}
		line = appendRecord(line[:0], p, r)
		_, err := w.Write(line)
		return err
	})
	if err != nil {
		return nil, err
	}
	return report, w.Flush()
}

func appendRecord(b []byte, p *Partition, r *batch.Record) []byte {
	b = appendField(append(b, '{'), "topic", []byte(p.Topic))
	b = strconv.AppendInt(append(b, `,"partition":`...), int64(p.Partition), 10)
	b = strconv.AppendInt(append(b, `,"offset":`...), r.Offset, 10)
	b = strconv.AppendInt(append(b, `,"timestamp":`...), r.Timestamp, 10)
	b = append(appendPair(append(b, ','), r.Key, r.Value), `,"headers":[`...)
	for i, h := range r.Headers {
		if i > 0 {
			b = append(b, ',')
		}
		b = append(appendPair(append(b, '{'), h.Key, h.Value), '}')
	}
	return append(b, "]}\n"...)
}

func appendPair(b, key, value []byte) []byte {
	return appendField(append(appendField(b, "key", key), ','), "value", value)
}

// appendField writes text as itself, and other bytes under name_base64.
func appendField(b []byte, name string, value []byte) []byte {
	b = append(append(b, '"'), name...)
	switch {
	case value == nil:
		return append(b, `":null`...)
	case !utf8.Valid(value):
		return append(base64.StdEncoding.AppendEncode(append(b, `_base64":"`...), value), '"')
	}
	b = append(b, `":"`...)
	for _, r := range string(value) {
		switch {
		case r == '"' || r == '\\':
			b = append(b, '\\', byte(r))
		case unicode.IsControl(r): // encoding/json would pass some to the terminal
			b = fmt.Appendf(b, `\u%04x`, r)
		default:
			b = utf8.AppendRune(b, r)
		}
	}
	return append(b, '"')
}
