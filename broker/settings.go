package broker

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Settings are a topic's settings as they take effect.
type Settings struct {
	Delete, Compact   bool
	Retention         time.Duration // negative: for ever
	RetentionBytes    int64         // for each partition; negative: no limit
	SegmentBytes      int64
	SegmentAge        time.Duration
	MaxMessageBytes   int
	LogAppendTime     bool
	MinInsyncReplicas int
	GUIDHeader        string // identifies records in place of ferry-guid where present

	TombstoneRetention time.Duration
	MinCompactionLag   time.Duration
	MaxCompactionLag   time.Duration
	MinDirtyRatio      float64
}

// Names that the broker itself sets.
const (
	settingRetention       = "retention.ms"
	settingRetentionBytes  = "retention.bytes"
	settingMaxMessageBytes = "max.message.bytes"
	// settingPartitions is the one node-wide default that is not a topic setting.
	settingPartitions = "num.partitions"
)

// setting is one topic setting, under Kafka's name and with Kafka's type.
type setting struct {
	name, kind, fallback, doc string
	parse                     func(s *Settings, value string) error
}

var settingTable = []setting{
	{"cleanup.policy", "list", "delete", "delete, compact, or both.", parseCleanup},
	{"compression.type", "string", "producer", "Batches keep their producer's codec.",
		func(_ *Settings, v string) error { return oneOf(v, "producer") }},
	{"delete.retention.ms", "long", "86400000", "How long compaction keeps a tombstone.",
		func(s *Settings, v string) error { return parseMillis(&s.TombstoneRetention, v, 0) }},
	{"ferry.guid.header", "string", HeaderGUID, "The header by which repeats are recognised.", parseGUIDHeader},
	{"max.compaction.lag.ms", "long", "9223372036854775807", "The longest that a record waits for compaction.",
		func(s *Settings, v string) error { return parseMillis(&s.MaxCompactionLag, v, 1) }},
	{settingMaxMessageBytes, "int", "", "The largest batch, at most the node's max_message_bytes.",
		func(s *Settings, v string) error { return parseNumber(&s.MaxMessageBytes, v, 0, math.MaxInt32) }},
	{"message.timestamp.type", "string", "CreateTime", "CreateTime or LogAppendTime.",
		func(s *Settings, v string) error {
			s.LogAppendTime = v == "LogAppendTime"
			return oneOf(v, "CreateTime", "LogAppendTime")
		}},
	{"min.cleanable.dirty.ratio", "double", "0.5", "The uncompacted share of a partition at which compaction runs.", parseDirtyRatio},
	{"min.compaction.lag.ms", "long", "0", "The least that a record waits for compaction.",
		func(s *Settings, v string) error { return parseMillis(&s.MinCompactionLag, v, 0) }},
	{"min.insync.replicas", "int", "1", "How many replicas acks=all needs.",
		func(s *Settings, v string) error { return parseNumber(&s.MinInsyncReplicas, v, 1, math.MaxInt32) }},
	{settingRetentionBytes, "long", "-1", "The size beyond which a partition's oldest segments go.",
		func(s *Settings, v string) error {
			return parseNumber(&s.RetentionBytes, v, math.MinInt64, math.MaxInt64)
		}},
	{settingRetention, "long", "604800000", "The running time after which segments go.",
		func(s *Settings, v string) error { return parseMillis(&s.Retention, v, -1) }},
	{"segment.bytes", "int", "16777216", "The size by which a segment has rolled.",
		func(s *Settings, v string) error { return parseNumber(&s.SegmentBytes, v, 1024, math.MaxInt32) }},
	{"segment.ms", "long", "604800000", "The running time after which a segment rolls.",
		func(s *Settings, v string) error { return parseMillis(&s.SegmentAge, v, 1) }},
}

func parseNumber[N int | int64](into *N, value string, least, most int64) error {
	n, err := strconv.ParseInt(value, 10, 64)
	switch {
	case err != nil || n > most:
		return fmt.Errorf("want a whole number of at most %d", most)
	case n < least:
		return fmt.Errorf("want at least %d", least)
	}
	*into = N(n)
	return nil
}

func parseMillis(into *time.Duration, value string, least int64) error {
	var ms int64
	err := parseNumber(&ms, value, least, math.MaxInt64)
	*into = time.Duration(min(ms, math.MaxInt64/int64(time.Millisecond))) * time.Millisecond
	return err
}

func oneOf(value string, allowed ...string) error {
	if !slices.Contains(allowed, value) {
		return fmt.Errorf("want %s", strings.Join(allowed, " or "))
	}
	return nil
}

func parseCleanup(s *Settings, value string) error {
	for policy := range strings.SplitSeq(value, ",") {
		policy = strings.TrimSpace(policy)
		if err := oneOf(policy, "delete", "compact"); err != nil {
			return err
		}
		s.Delete = s.Delete || policy == "delete"
		s.Compact = s.Compact || policy == "compact"
	}
	return nil
}

func parseDirtyRatio(s *Settings, value string) (err error) {
	s.MinDirtyRatio, err = strconv.ParseFloat(value, 64)
	if inRange := s.MinDirtyRatio >= 0 && s.MinDirtyRatio <= 1; err != nil || !inRange {
		return fmt.Errorf("want a number from 0 to 1")
	}
	return nil
}

func parseGUIDHeader(s *Settings, value string) error {
	s.GUIDHeader = value
	if value == "" {
		return fmt.Errorf("want a header's name")
	}
	return nil
}

const maxSettingBytes = 128

// lookUp returns a setting's value in the first layer that has it, or else its built-in default.
func (o Options) lookUp(s setting, layers []map[string]string) string {
	for _, layer := range layers {
		if value, ok := layer[s.name]; ok {
			return value
		}
	}
	if s.name == settingMaxMessageBytes {
		return strconv.Itoa(o.MaxMessageBytes)
	}
	return s.fallback
}

// resolve checks layers of settings, the first of which wins.
func (o Options) resolve(layers ...map[string]string) (Settings, error) {
	var s Settings
	for _, name := range slices.Sorted(maps.Keys(layers[0])) {
		if !slices.ContainsFunc(settingTable, func(s setting) bool { return s.name == name }) {
			return s, fmt.Errorf("%w: %.128q is not a topic setting that Ferry has", ErrInvalidSetting, name)
		}
	}
	for _, entry := range settingTable {
		value := o.lookUp(entry, layers)
		err := entry.parse(&s, strings.TrimSpace(value))
		if len(value) > maxSettingBytes {
			err = fmt.Errorf("want at most %d characters", maxSettingBytes)
		}
		if err != nil {
			return s, fmt.Errorf("%w: %s is %.128q: %w", ErrInvalidSetting, entry.name, value, err)
		}
	}
	if s.MinCompactionLag > s.MaxCompactionLag {
		return s, fmt.Errorf("%w: min.compaction.lag.ms is above max.compaction.lag.ms", ErrInvalidSetting)
	}
	return s, nil
}

// checkSettings also refuses what the node could not honour. Stored settings
// are not held to this, so that lowering a node's limit never stops it starting.
func (o Options) checkSettings(layers ...map[string]string) error {
	s, err := o.resolve(layers...)
	if _, set := layers[0][settingMaxMessageBytes]; err == nil && set && s.MaxMessageBytes > o.MaxMessageBytes+recordSlack {
		return fmt.Errorf("%w: %s is %d, above the node's max_message_bytes of %d",
			ErrInvalidSetting, settingMaxMessageBytes, s.MaxMessageBytes, o.MaxMessageBytes)
	}
	if err == nil && s.MinInsyncReplicas > len(o.DataNodes) {
		if len(o.DataNodes) > 1 {
			return fmt.Errorf("%w: min.insync.replicas is %d, and the data nodes number %d", ErrInvalidSetting, s.MinInsyncReplicas, len(o.DataNodes))
		}
		return fmt.Errorf("%w: min.insync.replicas is %d, and a single node has one replica", ErrInvalidSetting, s.MinInsyncReplicas)
	}
	return err
}

// SettingSource says where a setting's value comes from.
type SettingSource int

// Sources, each of which wins over those after it.
const (
	FromTopic       SettingSource = iota // the topic's own
	FromNodeDefault                      // a node-wide default set through the API
	FromFile                             // topic_defaults
	FromBuiltIn
)

// SettingValue is what one source says of a setting.
type SettingValue struct {
	Value  string
	Source SettingSource
}

// SettingInfo describes one setting as it stands.
type SettingInfo struct {
	Name string
	Type string // Kafka's: int, long, double, string or list
	Doc  string
	// SettingValue is in effect. It is the first of Layers, which has every source that gives a value.
	SettingValue
	Layers []SettingValue
}

// DescribeSettings lists what a topic with these overrides has, by name.
func (b *Broker) DescribeSettings(overrides map[string]string) []SettingInfo {
	layers := b.layers(b.catalog.Load(), overrides)
	list := make([]SettingInfo, len(settingTable))
	for i, s := range settingTable {
		list[i] = s.describe(layers, SettingValue{b.opts.lookUp(s, nil), FromBuiltIn})
	}
	return list
}

// DescribeDefaults lists what AlterDefaults can change.
func (b *Broker) DescribeDefaults() []SettingInfo {
	partitions := setting{name: settingPartitions, kind: "int", doc: "How many partitions a new topic gets."}
	configured := SettingValue{strconv.Itoa(int(b.opts.DefaultPartitions)), FromFile}
	return append(b.DescribeSettings(nil), partitions.describe(b.layers(b.catalog.Load(), nil), configured))
}

func (s setting) describe(layers []map[string]string, last SettingValue) SettingInfo {
	var values []SettingValue
	for source, layer := range layers {
		if value, ok := layer[s.name]; ok {
			values = append(values, SettingValue{strings.TrimSpace(value), SettingSource(source)})
		}
	}
	values = append(values, last)
	return SettingInfo{Name: s.name, Type: s.kind, Doc: s.doc, SettingValue: values[0], Layers: values}
}

func (b *Broker) layers(c *catalog, overrides map[string]string) []map[string]string {
	return []map[string]string{overrides, c.defaults, b.opts.DefaultSettings}
}
