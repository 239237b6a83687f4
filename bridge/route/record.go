package route

import (
	"fmt"
	"slices"

	"ferry/broker"
	"ferry/storage/batch"
)

const (
	// maxKeyBytes keeps a key taken from the payload from doubling a large record.
	maxKeyBytes   = 4096
	maxProperties = 1024
	// userPrefix goes before a user property that has the name of one of Ferry's headers.
	userPrefix = "user-"
)

var (
	headerTopic    = []byte("mqtt-topic")
	headerRetained = []byte("mqtt-retained")
	valueTrue      = []byte("true")
)

// A lapse is a way in which a stored message fell short of what its route asks.
type lapse uint8

const (
	noKey lapse = iota
	noGUID
	noTimestamp
	noPartition
	noTopic
	tooManyTopics
	lapseKinds
)

var lapseText = [lapseKinds]string{
	noKey:         "the key cannot be filled in, so it is the MQTT topic",
	noGUID:        "the guid cannot be filled in, so one is minted and a redelivery would be stored again",
	noTimestamp:   "the timestamp is missing, or is neither RFC 3339 with a zone nor an epoch time after 1973, so it is the time of arrival",
	noPartition:   "the topic lacks the route's partition, so the record is placed by its key",
	noTopic:       "the route's topic cannot be named or cannot take the record, so it goes to " + fallbackTopic,
	tooManyTopics: "no more topics may be created (see max_topics), so the record goes to " + fallbackTopic,
}

type lapseSet uint8

func (s *lapseSet) add(l lapse)      { *s |= 1 << l }
func (s *lapseSet) has(l lapse) bool { return *s&(1<<l) != 0 }

// draft is a record that has yet to be given its partition.
type draft struct {
	rule       *rule
	mqttTopic  []byte
	topic      []byte // a template's result; nil for a constant topic, or if a field is missing
	record     batch.Record
	guid       []byte
	lapses     lapseSet
	expendable bool
	replayed   bool // by a source, so it is no sign of life
}

// arena holds what drafts refer to. Growing it leaves earlier slices valid.
type arena struct {
	bytes   []byte
	headers []batch.Header
	scratch []byte
}

// keep adopts grown, an extension of a.bytes, and returns what was added, never nil.
func (a *arena) keep(grown []byte) []byte {
	added := grown[len(a.bytes):len(grown):len(grown)]
	a.bytes = grown
	return orEmpty(added)
}

func orEmpty(b []byte) []byte {
	if b == nil {
		return []byte{}
	}
	return b
}

// fill applies d.rule to m, which arrived at the given epoch millisecond.
func (a *arena) fill(d *draft, m *Message, arrival int64) error {
	if len(m.Properties) > maxProperties {
		return fmt.Errorf("%w: %d user properties, the limit is %d", broker.ErrTooLarge, len(m.Properties), maxProperties)
	}
	f := fieldsOf(m)
	d.mqttTopic, d.replayed = m.Topic, m.Retained
	d.record = batch.Record{Timestamp: arrival, Value: orEmpty(m.Payload)}
	a.fillHeaders(d, m)
	a.fillTopic(d, &f)
	a.fillKey(d, &f)
	a.fillTimestamp(d, &f)
	if d.guid == nil && len(d.rule.guid) > 0 {
		a.fillGUID(d, &f)
	}
	return nil
}

func (a *arena) fillHeaders(d *draft, m *Message) {
	const own = 3 // the topic, the retained mark and the broker's GUID
	start, room := len(a.headers), own+len(m.Properties)
	a.headers = slices.Grow(a.headers, room)[:start+room]
	headers := append(a.headers[start:start:start+room], batch.Header{Key: headerTopic, Value: m.Topic})
	if m.Retained {
		headers = append(headers, batch.Header{Key: headerRetained, Value: valueTrue})
	}
	for _, property := range m.Properties {
		switch string(property.Key) {
		case broker.HeaderGUID:
			if len(property.Value) > 0 {
				d.guid = property.Value
			}
			continue
		case "mqtt-topic", "mqtt-retained", "ferry-origin", "ferry-time":
			property.Key = a.keep(append(append(a.bytes, userPrefix...), property.Key...))
		}
		headers = append(headers, batch.Header{Key: property.Key, Value: orEmpty(property.Value)})
	}
	d.record.Headers = headers
}

func (a *arena) fillTopic(d *draft, f *fields) {
	if d.rule.topic.Constant() {
		return
	}
	if grown, ok := f.topicName(a.bytes, d.rule.topic); ok {
		d.topic = a.keep(grown)
	} else {
		d.lapses.add(noTopic)
	}
}

func (a *arena) fillKey(d *draft, f *fields) {
	switch d.rule.Key {
	case "":
	case defaultRoute.Key:
		d.record.Key = d.mqttTopic
	default:
		grown, ok := f.render(a.bytes, d.rule.key)
		if ok && len(grown)-len(a.bytes) <= maxKeyBytes {
			d.record.Key = a.keep(grown)
			return
		}
		d.record.Key = d.mqttTopic
		d.lapses.add(noKey)
	}
}

func (a *arena) fillTimestamp(d *draft, f *fields) {
	if len(d.rule.timestamp) == 0 {
		return
	}
	a.scratch, _ = f.render(a.scratch[:0], d.rule.timestamp)
	if ms, ok := parseTimestamp(a.scratch); ok {
		d.record.Timestamp = ms
	} else {
		d.lapses.add(noTimestamp)
	}
}

// fillGUID hashes the topic and payload too, so that a counter which restarts
// never hides a different reading.
func (a *arena) fillGUID(d *draft, f *fields) {
	if a.scratch, _ = f.render(a.scratch[:0], d.rule.guid); len(a.scratch) == 0 {
		d.lapses.add(noGUID)
		return
	}
	d.guid = a.keep(broker.DeriveGUID(a.bytes, a.scratch, d.mqttTopic, d.record.Value))
}

// partition chooses among count. A record with no key goes by its MQTT topic,
// which keeps a device in order.
func (d *draft) partition(count int32) int32 {
	if fixed := d.rule.Partition; fixed != nil && !d.fallsBack() {
		if *fixed < count {
			return *fixed
		}
		d.lapses.add(noPartition)
	}
	if d.record.Key == nil {
		return broker.PartitionFor(d.mqttTopic, count)
	}
	return broker.PartitionFor(d.record.Key, count)
}

func (d *draft) fallsBack() bool { return d.lapses.has(noTopic) || d.lapses.has(tooManyTopics) }
