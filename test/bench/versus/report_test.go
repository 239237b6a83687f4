//go:build bench

package versus

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"ferry/test/bench/load"
)

var (
	rounds = flag.Int("rounds", 5, "how often each server is measured")
	only   = flag.String("only", "", "measure no server but this one, such as Ferry")
)

func wanted(server string) bool { return *only == "" || *only == server }

// series is one figure of one server, a value for each round.
type series []float64

func (s series) median() float64 { return slices.Sorted(slices.Values(s))[len(s)/2] }

func (s series) String() string {
	return fmt.Sprintf("%s (%s to %s)", figure(s.median()), figure(slices.Min(s)), figure(slices.Max(s)))
}

// figure rounds to three digits, as no run repeats more closely.
func figure(x float64) string {
	rounded, _ := strconv.ParseFloat(fmt.Sprintf("%.2e", x), 64) // its own output
	text := strconv.FormatFloat(rounded, 'f', -1, 64)
	for at := len(text) - 3; rounded >= 1000 && at > 0; at -= 3 {
		text = text[:at] + "," + text[at:]
	}
	return text
}

// table prints Markdown, a row at a time.
func table(title string, columns ...any) {
	fmt.Printf("\n%s\n\n", title)
	row(columns...)
	fmt.Printf("%s|\n", strings.Repeat("|---", len(columns)))
}

func row(cells ...any) {
	for _, cell := range cells {
		if x, ok := cell.(float64); ok {
			cell = figure(x)
		}
		fmt.Print("| ", cell, " ")
	}
	fmt.Println("|")
}

// cost is what a server made of one load.
type cost struct {
	rate, microseconds, peakMiB series
	// generatorBusy is the generator's CPU time as a percentage of one core.
	generatorBusy series
}

// meter measures a piece of work that returns how many messages it moved.
func (c *cost) meter(t testing.TB, pid int, work func() int) {
	began, serverCPU, ownCPU := time.Now(), load.CPUTime(t, pid), load.CPUTime(t, os.Getpid())
	count := float64(work())
	took := time.Since(began)
	c.rate = append(c.rate, count/took.Seconds())
	c.microseconds = append(c.microseconds, (load.CPUTime(t, pid)-serverCPU).Seconds()*1e6/count)
	c.generatorBusy = append(c.generatorBusy, 100*(load.CPUTime(t, os.Getpid())-ownCPU).Seconds()/took.Seconds())
	c.peakMiB = append(c.peakMiB, load.PeakMiB(t, pid))
}

// compare prints each server's cost beside that of the first, which is Ferry.
func compare(title string, names []string, costs []cost) {
	chart(title, names, costs)
	table(title, "", "A second", "Ferry's lead", "CPU µs each", "× Ferry's", "Peak RSS, MiB", "Generator, % of a core")
	for i, c := range costs {
		if len(c.rate) == 0 {
			continue
		}
		lead, dearer := "", ""
		if i > 0 && len(costs[0].rate) > 0 {
			lead = figure(costs[0].rate.median()/c.rate.median()) + "×"
			dearer = figure(c.microseconds.median() / costs[0].microseconds.median())
		}
		row(names[i], c.rate, lead, c.microseconds.median(), dearer, slices.Max(c.peakMiB), c.generatorBusy.median())
	}
}
