package wire

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
)

// tlsAlert is the first byte of what a TLS server says to a client that speaks no TLS.
const tlsAlert = 21

// Causes that a caller may act on.
var (
	ErrUnsupported = errors.New("upstream is too old, or lacks a request that Ferry needs")
	ErrHungUp      = errors.New("upstream closed the connection")
)

var errStalled = errors.New("the link made no progress")

var (
	errIdle     = errors.New("closed while idle")
	errWantsTLS = errors.New("upstream speaks TLS; give the mirror a tls section")
	errNotKafka = errors.New("the reply is not Kafka's; check the port")
)

// LinkError is the failure of a connection. Whether upstream acted on a request is unknown.
type LinkError struct {
	Addr string
	Err  error
}

func (e *LinkError) Error() string { return fmt.Sprintf("%s: %v", e.Addr, e.Err) }

func (e *LinkError) Unwrap() error { return e.Err }

// newLinkError drops local ports from the cause, so that one fault always reads the same.
func newLinkError(addr string, err error) error {
	if _, ok := errors.AsType[*LinkError](err); ok {
		return err
	}
	if dns, ok := errors.AsType[*net.DNSError](err); ok {
		err = errors.New("the name cannot be resolved")
		if dns.IsNotFound {
			err = errors.New("no such host")
		}
	} else if call, ok := errors.AsType[*os.SyscallError](err); ok {
		err = call.Err
	} else if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, os.ErrDeadlineExceeded) {
		err = ErrHungUp
	}
	return &LinkError{Addr: addr, Err: err}
}
