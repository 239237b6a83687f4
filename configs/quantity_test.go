package configs

import (
	"strings"
	"testing"
	"time"
)

func TestSizes(t *testing.T) {
	for text, want := range map[string]Size{
		"64MB": 64_000_000, "64mb": 64_000_000, "64 MiB": 64 << 20, "64\u00a0MIB": 64 << 20, "64m": 64 << 20, "64Mi": 64 << 20,
		"1.5G": 3 << 29, ".5k": 512, "1.1kB": 1100, "20kB/s": 20_000, "8 TB": 8e12,
		"0": 0, "20000.0": 20_000, "100B": 100, "1_048_576": 1 << 20, "010k": 10 << 10,
	} {
		got, err := parseSize(text, []string{"s"})
		if got != want || err != nil {
			t.Errorf("%q: got %d, %v; want %d", text, got, err, want)
		}
		if again, err := parseSize(want.String(), nil); again != want || err != nil {
			t.Errorf("%v reads back as %d, %v", want, again, err)
		}
	}
	for text, want := range map[string]string{
		"64": "no unit", "1,5G": "comma", "-1G": "negative", "64XB": "unknown unit", "32kbit/s": "bits", "1Mbps": "bits",
		"20kB/h": "period", "1024.5": "whole number", "99999999TiB": "too large", "": "not a size", "10%": "not a size",
	} {
		if _, err := parseSize(text, []string{"s"}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestDurations(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"7d": 168 * time.Hour, "7 Days": 168 * time.Hour, "1w": 168 * time.Hour, "36H": 36 * time.Hour, "1d 12h": 36 * time.Hour,
		"1H30M": 90 * time.Minute, "5m": 5 * time.Minute, "5 mins": 5 * time.Minute, "50MS": 50 * time.Millisecond,
		"0.05s": 50 * time.Millisecond, "0": 0,
	} {
		if got, err := parseDuration(text); got != want || err != nil {
			t.Errorf("%q: got %v, %v; want %v", text, got, err, want)
		}
	}
	for text, want := range map[string]string{
		"50": "no unit", "1h30": "no unit", "1M": "months", "1y": "unknown unit", "-5s": "negative", "1,5h": "comma",
		"": "not a duration", "soon": "not a duration", "999999d": "too large", "100000d 100000d": "too large",
	} {
		if _, err := parseDuration(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}
