//go:build interop

package differential

import (
	"fmt"
	"hash/crc32"
	"reflect"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"

	"ferry/storage/batch"
)

// incomparable fields are prose, or belong to one installation.
var incomparable = []string{"Version", "ErrorMessage", "Documentation", "UnknownTags", "Port", "Dir"}

// random fields can only be compared for being set.
var random = []string{"TopicID", "ClusterID", "ProducerID", "LogAppendTime"}

// render writes a response as text that is equal for equal answers. Fields that
// are zero are left out, and lists are sorted, since Kafka's order is a hash table's.
func render(resp any, aliases map[string]string, ignored []string) string {
	return renderer{aliases, slices.Concat(incomparable, ignored)}.value(reflect.ValueOf(resp))
}

type renderer struct {
	aliases map[string]string
	ignored []string
}

func (r renderer) value(v reflect.Value) string {
	switch v.Kind() {
	case reflect.Pointer:
		return r.value(v.Elem())
	case reflect.String:
		if alias, ok := r.aliases[v.String()]; ok {
			return alias
		}
		return fmt.Sprintf("%q", v.String())
	case reflect.Struct:
		var fields []string
		for field, value := range v.Fields() {
			empty := value.IsZero() || value.Kind() == reflect.Slice && value.Len() == 0
			if !empty && !slices.Contains(r.ignored, field.Name) {
				fields = append(fields, field.Name+":"+r.field(field.Name, value))
			}
		}
		return "{" + strings.Join(fields, " ") + "}"
	case reflect.Slice:
		if data, ok := v.Interface().([]byte); ok {
			return fmt.Sprintf("%q", data)
		}
		var items []string
		for _, item := range v.Seq2() {
			items = append(items, r.value(item))
		}
		slices.Sort(items)
		return "[" + strings.Join(items, " ") + "]"
	default:
		return fmt.Sprint(v.Interface())
	}
}

func (r renderer) field(name string, v reflect.Value) string {
	switch text := r.value(v); {
	case name == "ErrorCode":
		return kerr.TypedErrorForCode(int16(v.Int())).Message
	case name == "RecordBatches":
		return renderBatches(v.Bytes())
	case slices.Contains(random, name) && text != "-1" && text != `""`:
		return "set"
	default:
		return text
	}
}

// renderBatches leaves out a last batch that is cut short, as clients do.
func renderBatches(data []byte) string {
	var out strings.Builder
	for b, rest, err := batch.Next(data); err == nil; b, rest, err = batch.Next(rest) {
		fmt.Fprintf(&out, "<%d..%d epoch %d %v sequence %d", b.BaseOffset(), b.NextOffset(), b.LeaderEpoch(), b.Codec(), b.BaseSequence())
		if !b.LogAppendTime() {
			fmt.Fprintf(&out, " newest %d", b.MaxTimestamp())
		}
		invalid := b.Each(1<<24, func(r *batch.Record) error {
			fmt.Fprintf(&out, " %d:%q=%08x%q", r.Offset, r.Key, crc32.ChecksumIEEE(r.Value), r.Headers)
			return nil
		})
		fmt.Fprintf(&out, " %v %v>", b.Verify(), invalid)
	}
	return out.String()
}
