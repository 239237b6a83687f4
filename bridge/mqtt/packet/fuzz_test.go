package packet

import (
	"bytes"
	"errors"
	"reflect"
	"testing"
	"unicode/utf8"

	oracle "github.com/eclipse/paho.golang/packets"
)

// FuzzDecode feeds any bytes to every decoder. A refusal must carry a reason
// code, and what is accepted must be safe to use.
func FuzzDecode(f *testing.F) {
	for _, s := range samples {
		f.Add(byte(s.version-V31), frame(s.first, s.body))
	}
	f.Fuzz(func(t *testing.T, level byte, wire []byte) {
		v := V31 + Version(level%3)
		decoded, err := decode(v, wire)
		if err != nil {
			if fault := (*Error)(nil); !errors.Is(err, ErrShort) && (!errors.As(err, &fault) || !fault.Reason.Failed()) {
				t.Fatalf("refused without a reason code: %v", err)
			}
			return
		}
		switch p := decoded.(type) {
		case *Connect:
			checkText(t, p.ClientID)
			if p.HasWill {
				checkMessage(t, &p.Will)
			}
		case *Publish:
			checkMessage(t, p)
		case *Subscribe:
			for filter, options := range p.Filters() {
				if checkText(t, filter); options.QoS() > 2 {
					t.Fatalf("accepted options %#x", options)
				}
			}
		}
	})
}

func checkText(t *testing.T, s []byte) {
	if !utf8.Valid(s) || bytes.Contains(s, []byte{0}) {
		t.Fatalf("accepted the string %q", s)
	}
}

func checkMessage(t *testing.T, p *Publish) {
	if checkText(t, p.Topic); p.QoS > 2 || bytes.ContainsAny(p.Topic, "+#") {
		t.Fatalf("accepted %+v", p)
	}
	var again Properties
	for property := range p.Properties.All() {
		again = again.With(property)
	}
	if !bytes.Equal(again, p.Properties) {
		t.Fatalf("properties %x came back as %x", p.Properties, again)
	}
}

// FuzzForward checks that any accepted PUBLISH, encoded again as it is for a
// subscriber, means the same to this package and to paho's codec.
func FuzzForward(f *testing.F) {
	for _, s := range samples {
		if Type(s.first>>4) == TypePublish {
			f.Add(s.version == V5, s.first, []byte(s.body))
		}
	}
	f.Fuzz(func(t *testing.T, isV5 bool, flags byte, body []byte) {
		v := V311
		if isV5 {
			v = V5
		}
		var p Publish
		if p.Decode(v, flags&0x0F, body) != nil || len(p.Topic) == 0 {
			return
		}
		p.Properties = Properties{}.WithForwarded(p.Properties)
		wire := append(p.AppendHead(nil, V5), p.Payload...)
		again, err := decode(V5, wire)
		if err != nil || len(wire) != p.Size(V5) || !reflect.DeepEqual(again, &p) {
			t.Fatalf("%+v came back as %+v (%v) in %d bytes", p, again, err, len(wire))
		}
		compareWithPaho(t, &p, wire)
	})
}

func compareWithPaho(t *testing.T, p *Publish, wire []byte) {
	read, err := oracle.ReadPacket(bytes.NewReader(wire))
	if err != nil {
		t.Fatalf("paho refuses %x: %v", wire, err)
	}
	theirs := read.Content.(*oracle.Publish)
	var users []oracle.User
	for property := range p.Properties.All() {
		if property.ID == UserProperty {
			users = append(users, oracle.User{Key: string(property.Key), Value: string(property.Value)})
		}
	}
	if theirs.Topic != string(p.Topic) || !bytes.Equal(theirs.Payload, p.Payload) || theirs.QoS != p.QoS ||
		theirs.PacketID != p.ID || theirs.Retain != p.Retain || !reflect.DeepEqual(theirs.Properties.User, users) {
		t.Fatalf("paho reads %+v as %+v", p, theirs)
	}
}
