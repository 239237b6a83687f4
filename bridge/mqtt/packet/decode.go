package packet

import "iter"

// Publish is a PUBLISH, or the will of a CONNECT.
type Publish struct {
	// Topic is empty only when Properties has a topic alias.
	Topic, Payload []byte
	Properties     Properties
	ID             uint16
	QoS            byte
	Retain, Dup    bool
}

// Decode reads a PUBLISH from its fixed header's flags and its body.
func (p *Publish) Decode(v Version, flags byte, body []byte) error {
	r := reader{rest: body}
	p.QoS, p.Retain, p.Dup = flags>>1&3, flags&flagRetain != 0, flags&flagDup != 0
	if p.QoS == 3 {
		r.fail(MalformedPacket, "a PUBLISH has QoS 3")
	}
	p.Topic, p.ID = r.topicName(), 0
	if p.QoS > 0 {
		p.ID = r.packetID()
	}
	p.Properties = r.properties(v, inPublish)
	if len(p.Topic) == 0 && !p.Properties.Has(TopicAlias) {
		r.fail(ProtocolError, "a PUBLISH has no topic")
	}
	p.Payload = r.take(len(r.rest))
	return r.err
}

// Connect is a CONNECT.
type Connect struct {
	Version Version
	// Bridge is set by a Mosquitto bridge, which does not want its own messages back.
	Bridge     bool
	CleanStart bool
	// KeepAlive is in seconds; zero turns it off.
	KeepAlive  uint16
	Properties Properties
	// Username and Password are nil when absent.
	ClientID, Username, Password []byte
	HasWill                      bool
	Will                         Publish
}

const (
	connectReserved   = 0x01
	connectCleanStart = 0x02
	connectWill       = 0x04
	connectWillQoS    = 0x18
	connectWillRetain = 0x20
	connectPassword   = 0x40
	connectUsername   = 0x80
	levelBridge       = 0x80
)

// Decode reads a CONNECT. After an error, Version is set if it was understood.
func (c *Connect) Decode(body []byte) error {
	*c = Connect{}
	r := reader{rest: body}
	c.decodeVersion(&r)
	flags := r.byte()
	c.checkFlags(&r, flags)
	c.CleanStart, c.HasWill = flags&connectCleanStart != 0, flags&connectWill != 0
	c.KeepAlive = r.uint16()
	c.Properties = r.properties(c.Version, inConnect)
	if c.Properties.Has(AuthData) && !c.Properties.Has(AuthMethod) {
		r.fail(ProtocolError, "authentication data comes without a method")
	}
	c.ClientID = r.text()
	if c.HasWill {
		c.Will.QoS, c.Will.Retain = flags&connectWillQoS>>3, flags&connectWillRetain != 0
		c.Will.Properties = r.properties(c.Version, inWill)
		c.Will.Topic, c.Will.Payload = r.topicName(), r.binary()
		if len(c.Will.Topic) == 0 {
			r.fail(TopicNameInvalid, "the will has no topic")
		}
	}
	// 3.1 lets the packet end although its flags announce credentials.
	present := func(flag byte) bool { return flags&flag != 0 && (c.Version != V31 || len(r.rest) > 0) }
	if present(connectUsername) {
		c.Username = r.text()
	}
	if present(connectPassword) {
		c.Password = r.binary()
	}
	return r.finish()
}

func (c *Connect) decodeVersion(r *reader) {
	name, level := r.binary(), r.byte()
	v := Version(level &^ levelBridge)
	switch {
	case string(name) == "MQIsdp" && v == V31, string(name) == "MQTT" && (v == V311 || v == V5):
		c.Version, c.Bridge = v, level&levelBridge != 0
	case string(name) == "MQIsdp", string(name) == "MQTT":
		r.fail(UnsupportedVersion, "the protocol version is not 3.1, 3.1.1 or 5.0")
	default:
		r.fail(MalformedPacket, "the protocol is not MQTT")
	}
}

func (c *Connect) checkFlags(r *reader, flags byte) {
	switch {
	case flags&connectReserved != 0 && c.Version != V31:
		r.fail(MalformedPacket, "the reserved flag of CONNECT is set")
	case flags&connectWillQoS == connectWillQoS:
		r.fail(MalformedPacket, "the will has QoS 3")
	case flags&connectWill == 0 && flags&(connectWillQoS|connectWillRetain) != 0 && c.Version != V31:
		r.fail(MalformedPacket, "a will's QoS or retain flag is set without a will")
	case flags&(connectUsername|connectPassword) == connectPassword && c.Version != V5:
		r.fail(MalformedPacket, "a password comes without a user name")
	}
}

// Ack is a PUBACK, PUBREC, PUBREL or PUBCOMP.
type Ack struct {
	ID     uint16
	Reason Reason
}

// Decode reads the body of an acknowledgement.
func (a *Ack) Decode(v Version, body []byte) error {
	r := reader{rest: body}
	a.ID = r.packetID()
	a.Reason, _ = r.outcome(v, inAck)
	return r.finish()
}

// outcome reads the reason code and properties that may end a 5.0 packet.
func (r *reader) outcome(v Version, allowed propertySet) (reason Reason, ps Properties) {
	if v == V5 && len(r.rest) > 0 {
		reason = Reason(r.byte())
		if len(r.rest) > 0 {
			ps = r.properties(v, allowed)
		}
	}
	return reason, ps
}

// Disconnect is a DISCONNECT.
type Disconnect struct {
	Reason     Reason
	Properties Properties
}

// Decode reads the body of a DISCONNECT.
func (d *Disconnect) Decode(v Version, body []byte) error {
	r := reader{rest: body}
	d.Reason, d.Properties = r.outcome(v, inDisconnect)
	return r.finish()
}

// Options is the options byte of a subscription.
type Options byte

// The flags of Options.
const (
	NoLocal           Options = 0x04
	RetainAsPublished Options = 0x08
)

// QoS is the highest QoS that the subscriber wants.
func (o Options) QoS() byte { return byte(o & 3) }

func (o Options) retainHandling() byte { return byte(o >> 4 & 3) }

// WantsRetained reports whether subscribing sends the retained messages that match.
func (o Options) WantsRetained(isNew bool) bool {
	return o.retainHandling() == 0 || o.retainHandling() == 1 && isNew
}

func (o Options) valid(v Version) bool {
	if v != V5 {
		return o <= 2
	}
	return o < 0x40 && o.QoS() < 3 && o.retainHandling() < 3
}

// Subscribe is a SUBSCRIBE or an UNSUBSCRIBE.
type Subscribe struct {
	ID         uint16
	Properties Properties
	filters    []byte
	hasOptions bool
}

// Decode reads the body of a packet of type t. The filters are checked as strings only.
func (s *Subscribe) Decode(v Version, t Type, body []byte) error {
	r := reader{rest: body}
	allowed := inAny
	if s.hasOptions = t == TypeSubscribe; s.hasOptions {
		allowed = inSubscribe
	}
	s.ID = r.packetID()
	s.Properties = r.properties(v, allowed)
	if s.filters = r.rest; len(s.filters) == 0 {
		r.fail(ProtocolError, "the list of topic filters is empty")
	}
	for len(r.rest) > 0 {
		if _, options := s.next(&r); !options.valid(v) {
			r.fail(MalformedPacket, "a subscription has invalid options")
		}
	}
	return r.err
}

func (s *Subscribe) next(r *reader) (filter []byte, options Options) {
	filter = r.text()
	if s.hasOptions {
		options = Options(r.byte())
	}
	return filter, options
}

// Filters yields each topic filter with its options, which an UNSUBSCRIBE lacks.
func (s *Subscribe) Filters() iter.Seq2[[]byte, Options] {
	return func(yield func([]byte, Options) bool) {
		r := reader{rest: s.filters}
		for len(r.rest) > 0 {
			if !yield(s.next(&r)) {
				return
			}
		}
	}
}
