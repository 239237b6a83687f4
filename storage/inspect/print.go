package inspect

import (
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
)

// Print writes the report for a person.
func (r *Report) Print(out io.Writer) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "TOPIC\tPARTITION\tSTART\tEND\tRECORDS\tBYTES\tSEGMENTS")
	for _, p := range r.Partitions {
		records := "-"
		if r.Verified {
			records = strconv.FormatInt(p.Records, 10)
		}
		fmt.Fprintf(table, "%s\t%d\t%d\t%d\t%s\t%d\t%d\n", printable(p.Topic), p.Partition, p.Start, p.End, records, p.Bytes, p.Segments)
	}
	fmt.Fprintln(table)
	r.PrintFindings(table)
	if r.Verified && r.Whole() {
		fmt.Fprintln(table, "Every record is whole.")
	} else if !r.Verified {
		fmt.Fprintln(table, "The records were not checked.")
	}
	return table.Flush()
}

// PrintFindings writes what is wrong, if anything.
func (r *Report) PrintFindings(out io.Writer) {
	for _, finding := range r.Findings {
		fmt.Fprintln(out, "found:", printable(finding))
	}
	for _, p := range r.Partitions {
		for _, lost := range p.Lost {
			fmt.Fprintf(out, "lost: offsets %d to %d of %s-%d\n", lost.From, lost.To-1, printable(p.Topic), p.Partition)
		}
	}
}

// printable quotes text that could disturb a terminal: names come from a card of any origin.
func printable(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsPrint(r) || r == '\uFFFD' }) {
		return strconv.Quote(text)
	}
	return text
}
