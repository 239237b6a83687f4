//go:build bench

package versus

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"ferry/test/bench/load"
)

// BenchmarkScale compares the cost of a message at a usual site with that at ten times the size.
func BenchmarkScale(b *testing.B) {
	type site struct {
		name                                    string
		partitions, routes, connections, topics int
	}
	sites := []site{
		{"Usual: 16 partitions, 10 routes, 200 devices on 50 connections", 16, 10, 50, 4},
		{"160 partitions", 160, 10, 50, 4},
		{"100 routes", 16, 100, 50, 4},
		{"2,000 devices", 16, 10, 50, 40},
		{"2,000 devices on 500 connections", 16, 10, 500, 4},
	}
	costs := make([]cost, len(sites))
	for range *rounds {
		for i, s := range sites {
			// Only the last route matches, and the others share its first level.
			var routes strings.Builder
			for n := range s.routes - 1 {
				fmt.Fprintf(&routes, "{match: 'plant/{device}/signal-%d', topic: telemetry}, ", n)
			}
			config := fmt.Sprintf("%stopics: [{name: telemetry, partitions: %d}]\nroutes: [%s{match: 'plant/{device}/#', topic: telemetry, key: '{device}'}]",
				roomy, s.partitions, &routes)
			who := contender{start: func(t testing.TB) server { return ferryServer(t, startFerry(t, config)) }}
			costs[i].publish(b, who, traffic{load.Shape{Connections: s.connections, Topics: s.topics, Cycle: 256}, 16})
		}
	}
	table("Ten times the usual", "", "A second", "CPU µs each", "Against the usual", "Peak RSS, MiB")
	for i, c := range costs {
		row(sites[i].name, c.rate, c.microseconds.median(), c.microseconds.median()/costs[0].microseconds.median(), slices.Max(c.peakMiB))
	}
}
