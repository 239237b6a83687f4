package main

import "golang.org/x/sys/unix"

// disableHugePages stops the kernel from rounding a small heap up to 2 MiB pages, which Go's limit cannot see.
func disableHugePages() { _ = unix.Prctl(unix.PR_SET_THP_DISABLE, 1, 0, 0, 0) }
