package configs

import (
	"fmt"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
)

const variablePrefix = "FERRY_"

// testVariables steer Ferry's own tests, which pass their environment on to the gateways that they start.
var testVariables = []string{"FERRY_LONG", "FERRY_PEERS", "FERRY_READINGS"}

// serviceVariable matches what Kubernetes and Docker set for a service whose name starts with "ferry".
var serviceVariable = regexp.MustCompile(`_(SERVICE_HOST|SERVICE_PORT|PORT)(_|$)`)

// checkVariables looks at the FERRY_ variables that name no key. The environment is shared with other programs,
// so one is an error only if it was clearly meant for Ferry; the others are returned as warnings.
func (d *decoder) checkVariables(keys []key) (warnings []string) {
	known := []string{"CONFIG", "UPSTREAM"}
	for _, k := range keys {
		known = append(known, strings.TrimPrefix(k.variable(), variablePrefix))
	}
	for _, entry := range slices.Sorted(slices.Values(os.Environ())) {
		variable, value, _ := strings.Cut(entry, "=")
		name, ours := strings.CutPrefix(variable, variablePrefix)
		if !ours || value == "" || slices.Contains(known, name) || slices.Contains(testVariables, variable) {
			continue
		}
		if advice := adviseOnVariable(name, known, keys); advice != "" && !serviceVariable.MatchString(variable) {
			d.problems = append(d.problems, Problem{Origin: printable(variable), Advice: advice})
		} else {
			warnings = append(warnings, printable(variable)+" names no configuration key and is ignored")
		}
	}
	return warnings
}

func adviseOnVariable(name string, known []string, keys []key) string {
	for _, k := range keys {
		if k.typ.Kind() == reflect.Slice && strings.HasPrefix(variablePrefix+name, k.variable()+"_") {
			return fmt.Sprintf("a variable cannot set part of a list; give all of it in %s, as YAML or JSON", k.variable())
		}
	}
	if meant := closest(name, known); meant != "" {
		return fmt.Sprintf("unknown variable; did you mean %s%s?", variablePrefix, meant)
	}
	return ""
}
