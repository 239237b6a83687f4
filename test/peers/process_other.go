//go:build !linux

package peers

import "os/exec"

// dieWithParent needs Linux. Elsewhere only the test's clean-up ends a child.
func dieWithParent(*exec.Cmd) {}
