//go:build !linux

package kafka

import "net"

func limitUnsent(net.Conn) {}
