package kafka

import (
	"errors"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"ferry/broker/group"
)

// groupErrorCode translates the coordinator's errors, which are Kafka's own.
func groupErrorCode(err error) int16 {
	if kind, ok := errors.AsType[*kerr.Error](err); ok {
		return kind.Code
	}
	return errorCode(err)
}

// coordinatorUnless returns the coordinator if this node has it, unless the user was denied.
func (s *Server) coordinatorUnless(denied error) (*group.Coordinator, error) {
	if denied != nil {
		return nil, denied
	}
	return s.groups.Coordinator()
}

func millis(n int32) time.Duration { return time.Duration(n) * time.Millisecond }

// firstTimes returns a test that is true the first time that it sees a value.
// Repeats are not answered, or a small request could ask for a huge response.
func firstTimes[T comparable]() func(T) bool {
	seen := map[T]bool{}
	return func(value T) bool {
		first := !seen[value]
		seen[value] = true
		return first
	}
}
