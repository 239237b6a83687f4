package main

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"

	"ferry/configs"
)

// noCap stands for the cap of a process that has none.
const noCap configs.Size = 0

// memoryCap is the lowest memory.max of the process's control group and those above it.
func memoryCap(root fs.FS) configs.Size {
	groups, _ := fs.ReadFile(root, "proc/self/cgroup") // without these files there is no cap to know of
	_, group, _ := strings.Cut("\n"+string(groups), "\n0::")
	group, _, _ = strings.Cut(group, "\n")
	lowest := noCap
	for group = path.Join("/", group); ; group = path.Dir(group) {
		text, _ := fs.ReadFile(root, path.Join("sys/fs/cgroup", group, "memory.max"))
		if most, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64); err == nil && (lowest == noCap || configs.Size(most) < lowest) {
			lowest = configs.Size(most)
		}
		if group == "/" {
			return lowest
		}
	}
}

// memoryCapWarnings catches a memory_limit that was raised without the cap.
func memoryCapWarnings(memoryLimit, most configs.Size) []string {
	// The kernel rounds a cap down to whole pages.
	if most == noCap || most+configs.Size(os.Getpagesize()) > memoryLimit {
		return nil
	}
	return []string{fmt.Sprintf("memory_limit: is %v, but the kernel kills this process at %v; "+
		"raise MemoryMax with 'systemctl edit ferry', or the container's limit", memoryLimit, most)}
}
