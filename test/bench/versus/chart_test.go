//go:build bench

package versus

import (
	"flag"
	"fmt"
	"html"
	"os"
	"slices"
	"strings"
)

var chartFile = flag.String("chart", "", "draw the rates in this SVG file")

// panel is one comparison, a bar for each server.
type panel struct {
	title string
	names []string
	rates []float64
}

var panels []panel

func chart(title string, names []string, costs []cost) {
	p := panel{title: title}
	for i, c := range costs {
		if len(c.rate) > 0 && names[i] != sink.name {
			p.names, p.rates = append(p.names, names[i]), append(p.rates, c.rate.median())
		}
	}
	if len(p.names) > 1 {
		panels = append(panels, p)
	}
}

func drawChart() error {
	if *chartFile == "" {
		return nil
	}
	const width, line, barStart, longestBar = 680, 20, 150, 440
	var body strings.Builder
	y := 0
	for _, p := range panels {
		y += line + 8
		fmt.Fprintf(&body, `<text x="12" y="%d" font-weight="bold">%s (a second)</text>`+"\n", y, html.EscapeString(p.title))
		for i, rate := range p.rates {
			y += line
			length, colour := max(1, int(longestBar*rate/slices.Max(p.rates))), "#a8b0b8"
			if p.names[i] == ferry.name {
				colour = "#0b6fb8"
			}
			fmt.Fprintf(&body, `<text x="12" y="%[1]d">%[2]s</text><rect x="%[3]d" y="%[4]d" width="%[5]d" height="14" fill="%[6]s"/><text x="%[7]d" y="%[1]d">%[8]s</text>`+"\n",
				y, html.EscapeString(p.names[i]), barStart, y-12, length, colour, barStart+length+6, figure(rate))
		}
	}
	return os.WriteFile(*chartFile, fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13" fill="#1c2329">
<rect width="100%%" height="100%%" fill="#fff"/>
%s</svg>
`, width, y+line, &body), 0o600)
}
