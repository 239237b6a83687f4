package packet

import "encoding/binary"

// Pingresp is the whole of a PINGRESP.
const Pingresp = "\xD0\x00"

func appendVarint(dst []byte, n int) []byte { return binary.AppendUvarint(dst, uint64(n)) }

func varintSize(n int) int {
	size := 1
	for ; n >= 0x80; n >>= 7 {
		size++
	}
	return size
}

func appendBinary(dst, b []byte) []byte {
	return append(binary.BigEndian.AppendUint16(dst, uint16(len(b))), b...)
}

func appendHeader(dst []byte, t Type, flags byte, length int) []byte {
	return appendVarint(append(dst, byte(t)<<4|flags), length)
}

func (ps Properties) size(v Version) int {
	if v != V5 {
		return 0
	}
	return varintSize(len(ps)) + len(ps)
}

func (ps Properties) appendTo(dst []byte, v Version) []byte {
	if v != V5 {
		return dst
	}
	return append(appendVarint(dst, len(ps)), ps...)
}

// AppendConnack appends a CONNACK.
func AppendConnack(dst []byte, v Version, sessionPresent bool, reason Reason, ps Properties) []byte {
	var flags byte
	if sessionPresent && v != V31 {
		flags = 1
	}
	code := byte(reason)
	if v != V5 {
		code = returnCode(reason)
	}
	dst = appendHeader(dst, TypeConnack, 0, 2+ps.size(v))
	return ps.appendTo(append(dst, flags, code), v)
}

// returnCode is the nearest that a CONNACK before 5.0 comes to a reason.
func returnCode(reason Reason) byte {
	switch reason {
	case Success:
		return 0
	case UnsupportedVersion:
		return 1
	case ClientIDNotValid:
		return 2
	case BadCredentials:
		return 4
	case NotAuthorized:
		return 5
	default:
		return 3 // server unavailable
	}
}

// AppendAck appends a PUBACK, PUBREC, PUBREL or PUBCOMP. Before 5.0 these have
// no reason code, so the caller must not send one in place of a refusal.
func AppendAck(dst []byte, v Version, t Type, id uint16, reason Reason) []byte {
	first := byte(t) << 4
	if t == TypePubrel {
		first |= flagQoS1
	}
	if v != V5 || reason == Success {
		return append(dst, first, 2, byte(id>>8), byte(id))
	}
	return append(dst, first, 3, byte(id>>8), byte(id), byte(reason))
}

// AppendSuback appends a SUBACK or UNSUBACK with a reason for each filter.
func AppendSuback(dst []byte, v Version, t Type, id uint16, reasons []Reason) []byte {
	if v != V5 && t == TypeUnsuback {
		reasons = nil
	}
	var none Properties
	dst = appendHeader(dst, t, 0, 2+none.size(v)+len(reasons))
	dst = none.appendTo(binary.BigEndian.AppendUint16(dst, id), v)
	for _, reason := range reasons {
		if v != V5 && reason.Failed() {
			reason = UnspecifiedError
		}
		dst = append(dst, byte(reason))
	}
	return dst
}

// AppendDisconnect appends a DISCONNECT, which a server sends in 5.0 only.
func AppendDisconnect(dst []byte, reason Reason, ps Properties) []byte {
	dst = appendHeader(dst, TypeDisconnect, 0, 1+ps.size(V5))
	return ps.appendTo(append(dst, byte(reason)), V5)
}

func (p *Publish) length(v Version) int {
	n := 2 + len(p.Topic) + p.Properties.size(v) + len(p.Payload)
	if p.QoS > 0 {
		n += 2
	}
	return n
}

// Size is the size of the whole packet.
func (p *Publish) Size(v Version) int {
	n := p.length(v)
	return 1 + varintSize(n) + n
}

// AppendHead appends all of the packet but its payload, which the caller sends
// next and need not copy.
func (p *Publish) AppendHead(dst []byte, v Version) []byte {
	flags := p.QoS << 1
	if p.Retain {
		flags |= flagRetain
	}
	if p.Dup {
		flags |= flagDup
	}
	dst = appendBinary(appendHeader(dst, TypePublish, flags, p.length(v)), p.Topic)
	if p.QoS > 0 {
		dst = binary.BigEndian.AppendUint16(dst, p.ID)
	}
	return p.Properties.appendTo(dst, v)
}
