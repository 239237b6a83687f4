package mqtt

import (
	"reflect"
	"testing"
	"time"
)

// FuzzStored reads any bytes as each of the stored forms that are not JSON.
func FuzzStored(f *testing.F) {
	encoded := appendMessage(nil, content{Topic: []byte("a"), Payload: []byte("x"), Properties: []byte{1, 1}, QoS: 2, Retain: true, expiresAt: time.Hour})
	f.Add(encoded)
	f.Add(append([]byte{formatVersion, 0, byte(len(encoded))}, encoded...))
	f.Add(appendTarget([]byte{formatVersion}, &target{session: &session{number: 7}, sequence: 1 << 40, qos: 1, identifiers: []byte{0x0B, 1}}))
	f.Fuzz(func(t *testing.T, data []byte) {
		if m, ok := decodeMessage(data); ok {
			again, ok := decodeMessage(appendMessage(nil, m))
			if m.expiresAt = m.expiresAt.Truncate(time.Millisecond); !ok || !reflect.DeepEqual(again, m) {
				t.Fatalf("%+v came back as %+v", m, again)
			}
		}
		if _, size, first, ok := decodeRetainedHead(data); ok && (size < 0 || len(first) > len(data)) {
			t.Fatalf("a head of %d bytes and size %d", len(first), size)
		}
		for logged := range loggedTargets(data) {
			key := appendTarget([]byte{formatVersion}, &target{
				session: &session{number: logged.session}, sequence: logged.sequence, qos: logged.qos, retain: logged.retain, identifiers: logged.identifiers,
			})
			for again := range loggedTargets(key) {
				if !reflect.DeepEqual(again, logged) {
					t.Fatalf("%+v came back as %+v", logged, again)
				}
			}
		}
	})
}
