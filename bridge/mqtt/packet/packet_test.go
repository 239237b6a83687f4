package packet

import (
	"bytes"
	"errors"
	"fmt"
	"testing"

	oracle "github.com/eclipse/paho.golang/packets"
)

// decode runs the decoder that the server would on one whole packet.
func decode(v Version, wire []byte) (any, error) {
	h, err := ParseHeader(wire)
	if err != nil {
		return nil, err
	}
	if h.Size > len(wire) {
		return nil, ErrShort
	}
	if err := h.Check(v); err != nil {
		return nil, err
	}
	body := wire[h.Body:h.Size]
	switch h.Type {
	case TypeConnect:
		p := new(Connect)
		return p, p.Decode(body)
	case TypePublish:
		p := new(Publish)
		return p, p.Decode(v, h.Flags, body)
	case TypeSubscribe, TypeUnsubscribe:
		p := new(Subscribe)
		return p, p.Decode(v, h.Type, body)
	case TypeDisconnect:
		p := new(Disconnect)
		return p, p.Decode(v, body)
	case TypePingreq:
		return nil, nil
	default:
		p := new(Ack)
		return p, p.Decode(v, body)
	}
}

func frame(first byte, body string) []byte {
	return append(appendVarint([]byte{first}, len(body)), body...)
}

const good Reason = 0xFF

var samples = []struct {
	name    string
	version Version
	first   byte
	body    string
	want    Reason
}{
	{"connect 3.1", V31, 0x10, "\x00\x06MQIsdp\x03\x02\x00\x3c\x00\x01a", good},
	{"connect 3.1 that omits announced credentials", V31, 0x10, "\x00\x06MQIsdp\x03\xc2\x00\x3c\x00\x01a", good},
	{"connect with will and credentials", V311, 0x10, "\x00\x04MQTT\x04\xee\x00\x3c\x00\x01a\x00\x01t\x00\x01p\x00\x01u\x00\x01w", good},
	{"connect of a bridge", V311, 0x10, "\x00\x04MQTT\x84\x00\x00\x3c\x00\x01a", good},
	{"connect 5.0 with will", V5, 0x10, "\x00\x04MQTT\x05\x06\x00\x00\x03\x21\x00\x05\x00\x00\x05\x18\x00\x00\x00\x01\x00\x01t\x00\x00", good},
	{"connect of another protocol", V311, 0x10, "\x00\x04HTTP\x04\x02\x00\x3c\x00\x00", MalformedPacket},
	{"connect of a later version", V311, 0x10, "\x00\x04MQTT\x06\x02\x00\x3c\x00\x00", UnsupportedVersion},
	{"connect with reserved flag", V311, 0x10, "\x00\x04MQTT\x04\x03\x00\x3c\x00\x00", MalformedPacket},
	{"connect with will QoS 3", V311, 0x10, "\x00\x04MQTT\x04\x1e\x00\x3c\x00\x00\x00\x01t\x00\x00", MalformedPacket},
	{"connect with will retain alone", V311, 0x10, "\x00\x04MQTT\x04\x22\x00\x3c\x00\x00", MalformedPacket},
	{"connect with password alone", V311, 0x10, "\x00\x04MQTT\x04\x42\x00\x3c\x00\x00\x00\x00", MalformedPacket},
	{"connect with wildcard will", V311, 0x10, "\x00\x04MQTT\x04\x06\x00\x3c\x00\x00\x00\x01#\x00\x00", TopicNameInvalid},
	{"connect with trailing bytes", V311, 0x10, "\x00\x04MQTT\x04\x02\x00\x3c\x00\x00x", MalformedPacket},
	{"connect with receive maximum 0", V5, 0x10, "\x00\x04MQTT\x05\x02\x00\x00\x03\x21\x00\x00\x00\x00", ProtocolError},
	{"connect with auth data alone", V5, 0x10, "\x00\x04MQTT\x05\x02\x00\x00\x03\x16\x00\x00\x00\x00", ProtocolError},
	{"publish", V311, 0x32, "\x00\x03a/b\x00\x01payload", good},
	{"publish by alias", V5, 0x30, "\x00\x00\x03\x23\x00\x01x", good},
	{"publish with user properties", V5, 0x30, "\x00\x01a\x0e\x26\x00\x01k\x00\x01v\x26\x00\x01k\x00\x01w", good},
	{"publish QoS 3", V311, 0x36, "\x00\x01a\x00\x01", MalformedPacket},
	{"publish with id 0", V311, 0x32, "\x00\x01a\x00\x00", ProtocolError},
	{"publish without topic", V311, 0x30, "\x00\x00", ProtocolError},
	{"publish to a wildcard", V311, 0x30, "\x00\x03a/+", TopicNameInvalid},
	{"publish with null", V311, 0x30, "\x00\x02a\x00", MalformedPacket},
	{"publish with a surrogate", V311, 0x30, "\x00\x03\xed\xa0\x80", MalformedPacket},
	{"publish with topic past the end", V311, 0x30, "\xff\xffa", MalformedPacket},
	{"publish with alias 0", V5, 0x30, "\x00\x01a\x03\x23\x00\x00", TopicAliasInvalid},
	{"publish with repeated property", V5, 0x30, "\x00\x01a\x04\x01\x01\x01\x01", ProtocolError},
	{"publish with subscription id", V5, 0x30, "\x00\x01a\x02\x0b\x01", MalformedPacket},
	{"publish with unknown property", V5, 0x30, "\x00\x01a\x02\xf0\x01", MalformedPacket},
	{"publish with properties past the end", V5, 0x30, "\x00\x01a\xff\xff\xff\x7f", MalformedPacket},
	{"publish with wildcard response topic", V5, 0x30, "\x00\x01a\x04\x08\x00\x01#", ProtocolError},
	{"puback with reason", V5, 0x40, "\x00\x01\x80\x04\x1f\x00\x01x", good},
	{"puback 3.1.1 with reason", V311, 0x40, "\x00\x01\x80", MalformedPacket},
	{"pubrel resent in 3.1", V31, 0x6a, "\x00\x01", good},
	{"pubrel with wrong flags", V311, 0x60, "\x00\x01", MalformedPacket},
	{"subscribe", V5, 0x82, "\x00\x01\x02\x0b\x07\x00\x01#\x2e\x00\x01a\x00", good},
	{"subscribe without filters", V311, 0x82, "\x00\x01", ProtocolError},
	{"subscribe cut before options", V311, 0x82, "\x00\x01\x00\x01a", MalformedPacket},
	{"subscribe with 5.0 options in 3.1.1", V311, 0x82, "\x00\x01\x00\x01a\x04", MalformedPacket},
	{"subscribe with retain handling 3", V5, 0x82, "\x00\x01\x00\x00\x01a\x30", MalformedPacket},
	{"unsubscribe", V311, 0xa2, "\x00\x01\x00\x01a\x00\x01b", good},
	{"ping", V311, 0xc0, "", good},
	{"ping with body", V311, 0xc0, "x", MalformedPacket},
	{"disconnect with expiry", V5, 0xe0, "\x04\x05\x11\x00\x00\x00\x09", good},
	{"connack from a client", V311, 0x20, "\x00\x00", ProtocolError},
	{"type 0", V311, 0x00, "", ProtocolError},
}

func TestDecodeAcceptsOrNamesTheFault(t *testing.T) {
	for _, s := range samples {
		_, err := decode(s.version, frame(s.first, s.body))
		got := good
		if fault := (*Error)(nil); errors.As(err, &fault) {
			got = fault.Reason
		} else if err != nil {
			t.Fatalf("%s: %v", s.name, err)
		}
		if got != s.want {
			t.Errorf("%s: reason %#x (%v), want %#x", s.name, got, err, s.want)
		}
	}
}

func TestHeaderLengths(t *testing.T) {
	for _, length := range []int{0, 127, 128, 16383, 16384, 2097151, 2097152, MaxLength} {
		wire := appendHeader(nil, TypePublish, 0, length)
		if h, err := ParseHeader(wire); err != nil || h.Body != 1+varintSize(length) || h.Size-h.Body != length {
			t.Errorf("length %d: %+v, %v", length, h, err)
		}
		if _, err := ParseHeader(wire[:len(wire)-1]); !errors.Is(err, ErrShort) {
			t.Errorf("length %d cut short: %v", length, err)
		}
	}
	if _, err := ParseHeader([]byte{0x30, 0x80, 0x80, 0x80, 0x80}); err == nil || errors.Is(err, ErrShort) {
		t.Errorf("five length bytes: %v", err)
	}
}

func TestDecodesWhatPahoEncodes(t *testing.T) {
	delay := uint32(7)
	var wire bytes.Buffer
	_, err := (&oracle.Connect{
		ProtocolName: "MQTT", ProtocolVersion: 5, ClientID: "pump", KeepAlive: 30, CleanStart: true,
		UsernameFlag: true, Username: "u", PasswordFlag: true, Password: []byte("p"), Properties: &oracle.Properties{},
		WillFlag: true, WillQOS: 2, WillRetain: true, WillTopic: "gone", WillMessage: []byte("bye"),
		WillProperties: &oracle.Properties{WillDelayInterval: &delay},
	}).WriteTo(&wire)
	if err != nil {
		t.Fatal(err)
	}
	decoded, err := decode(V5, wire.Bytes())
	if err != nil {
		t.Fatal(err)
	}
	c := decoded.(*Connect)
	gotDelay, _ := c.Will.Properties.Number(WillDelay)
	got := fmt.Sprintf("%s %d %t %s %s %s %s %d %t %d", c.ClientID, c.KeepAlive, c.CleanStart, c.Username, c.Password,
		c.Will.Topic, c.Will.Payload, c.Will.QoS, c.Will.Retain, gotDelay)
	if want := "pump 30 true u p gone bye 2 true 7"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestEncodings(t *testing.T) {
	refusal := []Reason{1, QuotaExceeded}
	for want, got := range map[string][]byte{
		"\x20\x02\x00\x00":                 AppendConnack(nil, V31, true, Success, nil),
		"\x20\x02\x01\x00":                 AppendConnack(nil, V311, true, Success, nil),
		"\x20\x02\x00\x02":                 AppendConnack(nil, V311, false, ClientIDNotValid, nil),
		"\x20\x06\x00\x00\x03\x21\x00\x09": AppendConnack(nil, V5, false, Success, Properties{}.WithNumber(ReceiveMaximum, 9)),
		"\x40\x02\x01\x02":                 AppendAck(nil, V311, TypePuback, 258, NoMatchingSubscribers),
		"\x62\x03\x00\x01\x92":             AppendAck(nil, V5, TypePubrel, 1, PacketIDNotFound),
		"\x90\x04\x00\x01\x01\x80":         AppendSuback(nil, V311, TypeSuback, 1, refusal),
		"\x90\x05\x00\x01\x00\x01\x97":     AppendSuback(nil, V5, TypeSuback, 1, refusal),
		"\xb0\x02\x00\x01":                 AppendSuback(nil, V311, TypeUnsuback, 1, refusal),
		"\xe0\x02\x8e\x00":                 AppendDisconnect(nil, SessionTakenOver, nil),
	} {
		if string(got) != want {
			t.Errorf("got %x, want %x", got, want)
		}
	}
}

func TestPublishDoesNotAllocate(t *testing.T) {
	body := []byte("\x00\x01a\x00\x01\x0a\x23\x00\x01\x26\x00\x01k\x00\x01vpayload")
	out := make([]byte, 0, 64)
	allocations := testing.AllocsPerRun(100, func() {
		var p Publish
		if err := p.Decode(V5, 2, body); err != nil || !p.Properties.Has(TopicAlias) {
			t.Fatal(err)
		}
		out = p.AppendHead(out[:0], V5)
	})
	if allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}
