package downlink

import (
	"cmp"
	"fmt"
)

// Status describes one downlink on this node.
type Status struct {
	Name   string `json:"name"`
	Mirror string `json:"mirror,omitempty"`
	Topic  string `json:"topic"`
	Source string `json:"source,omitempty"`
	Retain bool   `json:"retain"`

	// Running is false on the nodes of a cluster that leave it to another.
	Running bool `json:"running"`
	// Reading says that new commands are seen as they come.
	Reading bool `json:"reading"`
	// Problem says what holds commands or receipts up, and LinkDown that this is the way to upstream.
	Problem  string `json:"problem,omitempty"`
	LinkDown bool   `json:"link_down,omitempty"`
	Waiting  int    `json:"waiting"` // read, and without a receipt yet

	Counts
	Last *Receipt `json:"last_receipt,omitempty"`
}

// Counts begin when the gateway starts.
type Counts struct {
	Delivered    int64 `json:"delivered"`
	Expired      int64 `json:"expired"`
	NoSubscriber int64 `json:"no_subscriber"`
	Refused      int64 `json:"refused"`
	Unknown      int64 `json:"unknown"`

	// Repeats had the GUID of an earlier command, and Unaddressed were on a shared topic without ferry-to.
	Repeats     int64 `json:"repeats"`
	Unaddressed int64 `json:"unaddressed"`
	// Missed are offsets that the topic's retention took before they were read.
	Missed int64 `json:"missed"`
}

func (c *Counts) add(outcome Outcome) {
	*map[Outcome]*int64{Delivered: &c.Delivered, Expired: &c.Expired, NoSubscriber: &c.NoSubscriber, Refused: &c.Refused, Unknown: &c.Unknown}[outcome]++
}

func (c *Counts) merge(more Counts) {
	*c = Counts{
		c.Delivered + more.Delivered, c.Expired + more.Expired, c.NoSubscriber + more.NoSubscriber, c.Refused + more.Refused,
		c.Unknown + more.Unknown, c.Repeats + more.Repeats, c.Unaddressed + more.Unaddressed, c.Missed + more.Missed,
	}
}

// Status describes the downlinks, in the order of the configuration.
func (s *Set) Status() []Status {
	downlinks := *s.downlinks.Load()
	all := make([]Status, len(downlinks))
	for i, d := range downlinks {
		all[i] = d.status()
	}
	return all
}

func (d *downlink) status() Status {
	d.mu.Lock()
	defer d.mu.Unlock()
	s := Status{
		Name: d.Name, Mirror: d.Mirror, Topic: d.topic, Source: d.Source, Retain: d.Retain,
		Running: len(d.runners) > 0, Reading: len(d.runners) > 0, Problem: d.problem, Counts: d.past, Last: d.last.Load(),
	}
	for _, r := range d.runners {
		r.addStatus(&s)
	}
	return s
}

func (r *runner) addStatus(s *Status) {
	r.mu.Lock()
	defer r.mu.Unlock()
	t := r.table
	s.merge(t.counts)
	s.Waiting += len(t.open) + len(t.unread) + len(t.decided)
	s.Reading = s.Reading && r.reading
	s.Problem = cmp.Or(s.Problem, r.receiptProblem)
	if len(t.open) > 0 {
		s.Problem = cmp.Or(s.Problem, r.outletProblem)
	}
	if s.Problem == "" && r.feedProblem != "" {
		s.Problem, s.LinkDown = r.feedProblem, r.linkDown
	}
	if t.undated > 0 {
		s.Problem = cmp.Or(s.Problem, fmt.Sprintf("the age of commands cannot be told (%d wait), since the gateway does not know the time; "+
			"let a mirror write its heartbeat to ferry-status, or synchronise the clock", t.undated))
	}
}
