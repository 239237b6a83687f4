package broker

import (
	"errors"

	"ferry/storage"
)

// Errors that callers tell apart with errors.Is. Produce also returns those of package batch.
var (
	ErrUnknownTopic      = storage.ErrDeleted
	ErrTopicExists       = errors.New("topic already exists")
	ErrInvalidTopic      = errors.New("invalid topic name")
	ErrInvalidPartitions = errors.New("invalid partition count")
	ErrInvalidSetting    = errors.New("invalid setting")
	ErrLimit             = errors.New("limit reached")

	// ErrFull and ErrUnavailable pass: nothing was stored, and WaitWritable says when to try again.
	ErrFull        = storage.ErrFull
	ErrUnavailable = storage.ErrUnavailable
	ErrClosed      = storage.ErrClosed

	ErrTooLarge           = storage.ErrTooLarge
	ErrInvalidRecord      = errors.New("invalid record")
	ErrOutOfOrderSequence = errors.New("out of order sequence number")
	ErrProducerFenced     = errors.New("producer epoch is older than the current one")
	ErrOffsetOutOfRange   = storage.ErrOutOfRange

	ErrOverBudget = errors.New("more than the whole memory budget")
)

// ShortBufferError says that the first batch to be read needs a larger buffer.
type ShortBufferError = storage.ShortBufferError

func passing(err error) bool { return errors.Is(err, ErrFull) || errors.Is(err, ErrUnavailable) }
