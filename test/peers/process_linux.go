package peers

import (
	"os/exec"
	"syscall"
)

// dieWithParent covers the ends that skip a test's clean-up: a panic, a time-out, a signal.
func dieWithParent(cmd *exec.Cmd) {
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Pdeathsig = syscall.SIGKILL
}
