// Package route turns MQTT messages into Kafka records, for the built-in
// listener and for sources alike. The first route that matches a message's
// topic gives the record its topic, key, partition, time and GUID.
package route

import (
	"errors"
	"fmt"
	"math"
	"strings"
	"sync/atomic"

	"ferry/broker"
	"ferry/configs"
	"ferry/internal/pattern"
	"ferry/internal/throttle"
)

const defaultMaxTopics = 100

// defaultRoute applies when the configuration has none.
var defaultRoute = configs.Route{Match: "#", Topic: "mqtt", Key: configs.DefaultRouteKey}

// rule is a compiled route.
type rule struct {
	configs.Route
	index                       int
	pattern                     pattern.Pattern
	topic, key, guid, timestamp pattern.Template
	maxTopics                   int
	minPartitions               int32 // enough for every fixed partition that a route gives this topic

	constantTopic atomic.Pointer[broker.Topic]
	*tally
}

// tally is what a rule has met. A reload hands it on to the same route.
type tally struct {
	matched  atomic.Int64
	lapses   [lapseKinds]atomic.Int64
	warnings [lapseKinds]throttle.Gate
}

func compileRule(index int, route configs.Route) (*rule, error) {
	match, err := pattern.Parse(route.Match)
	if err != nil {
		return nil, err
	}
	r := &rule{Route: route, index: index, pattern: match, maxTopics: defaultMaxTopics, tally: new(tally)}
	if route.MaxTopics != nil {
		r.maxTopics = *route.MaxTopics
	}
	var errs [4]error
	r.topic, errs[0] = match.TopicTemplate(route.Topic)
	r.key, errs[1] = match.Template(route.Key)
	r.guid, errs[2] = match.Template(route.GUID)
	r.timestamp, errs[3] = match.Template(route.Timestamp)
	return r, errors.Join(errs[:]...)
}

// table finds the first rule that matches a topic. It is a tree of levels, so
// the cost follows the topic's depth and not the number of rules.
type table struct {
	rules []*rule
	root  *node
}

const noRule = math.MaxInt

type node struct {
	exact map[string]*node
	plus  *node
	// Each of these is the lowest index of a rule, or noRule.
	ends  int // whose pattern ends here
	hash  int // whose pattern goes on with #
	first int // here or anywhere below
}

func newNode(first int) *node { return &node{ends: noRule, hash: noRule, first: first} }

func compile(routes []configs.Route) (*table, error) {
	if len(routes) == 0 {
		routes = []configs.Route{defaultRoute}
	}
	minPartitions := map[string]int32{}
	for _, route := range routes {
		if route.Partition != nil {
			minPartitions[route.Topic] = max(minPartitions[route.Topic], *route.Partition+1)
		}
	}
	t := &table{root: newNode(0)}
	for i, route := range routes {
		r, err := compileRule(i, route)
		if err != nil {
			return nil, fmt.Errorf("routes[%d] %w", i, err)
		}
		r.minPartitions = minPartitions[route.Topic]
		t.rules = append(t.rules, r)
		t.root.insert(r.pattern.Levels, i)
	}
	return t, nil
}

// insert must be called with rising indexes.
func (n *node) insert(levels []string, index int) {
	for _, level := range levels {
		switch level {
		case "#":
			n.hash = min(n.hash, index)
			return
		case "+":
			if n.plus == nil {
				n.plus = newNode(index)
			}
			n = n.plus
		default:
			if n.exact == nil {
				n.exact = map[string]*node{}
			}
			if n.exact[level] == nil {
				n.exact[level] = newNode(index)
			}
			n = n.exact[level]
		}
	}
	n.ends = min(n.ends, index)
}

// find returns nil if no rule matches.
func (t *table) find(topic string) *rule {
	var best int
	if strings.HasPrefix(topic, "$") {
		level, rest, more := strings.Cut(topic, "/")
		best = t.root.exact[level].search(rest, more, noRule)
	} else {
		best = t.root.search(topic, true, noRule)
	}
	if best == noRule {
		return nil
	}
	return t.rules[best]
}

// search returns the lowest index, below best, of a rule that matches the rest
// of a topic; more says whether any level is left, since one may be empty.
func (n *node) search(rest string, more bool, best int) int {
	if n == nil || n.first >= best {
		return best
	}
	best = min(best, n.hash)
	if !more {
		return min(best, n.ends)
	}
	level, rest, more := strings.Cut(rest, "/")
	best = n.exact[level].search(rest, more, best)
	return n.plus.search(rest, more, best)
}
