package route

import (
	"bytes"
	"math"
	"strconv"
	"time"
)

const (
	// A smaller number (before March 1973) is an uptime or an unset clock, not a date.
	minEpochSeconds = 1e8
	// Each unit covers 1973 to the year 5138, where the next begins.
	maxEpochSeconds = 1e11
)

// parseTimestamp reads RFC 3339 or an epoch number, and returns milliseconds.
// It may change text.
func parseTimestamp(text []byte) (int64, bool) {
	text = bytes.TrimSpace(text)
	if len(text) > len(time.DateOnly) && text[4] == '-' {
		return parseDate(text)
	}
	if len(text) == 0 || text[0] < '0' || text[0] > '9' || bytes.ContainsAny(text, "xX_") {
		return 0, false
	}
	return parseEpoch(view(text))
}

// parseDate takes RFC 3339 with the variants that its notes allow, and ISO
// 8601's zone without a colon. A time with no zone is refused, not guessed at.
func parseDate(text []byte) (int64, bool) {
	if separator := &text[len(time.DateOnly)]; *separator == ' ' || *separator == 't' {
		*separator = 'T'
	}
	if last := &text[len(text)-1]; *last == 'z' {
		*last = 'Z'
	}
	layout := time.RFC3339
	switch n := len(text); {
	case text[n-1] == 'Z', text[n-6] == '+', text[n-6] == '-':
	case text[n-5] == '+', text[n-5] == '-':
		layout = "2006-01-02T15:04:05-0700"
	case text[n-3] == '+', text[n-3] == '-':
		layout = "2006-01-02T15:04:05-07"
	default:
		return 0, false
	}
	t, err := time.Parse(layout, view(text))
	return t.UnixMilli(), err == nil && t.UnixMilli() >= 0
}

// parseEpoch tells seconds, milliseconds, microseconds and nanoseconds apart by size.
func parseEpoch(text string) (int64, bool) {
	number, err := strconv.ParseFloat(text, 64)
	switch {
	case err != nil || number < minEpochSeconds || number >= math.MaxInt64:
		return 0, false
	case number < maxEpochSeconds:
		return int64(math.Round(number*1e6)) / 1e3, true
	case number < maxEpochSeconds*1e3:
		return int64(number), true
	}
	whole, err := strconv.ParseInt(text, 10, 64) // a float has too few digits here
	if err != nil {
		whole = int64(number)
	}
	if number < maxEpochSeconds*1e6 {
		return whole / 1e3, true
	}
	return whole / 1e6, true
}
