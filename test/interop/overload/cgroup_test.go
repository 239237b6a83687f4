//go:build interop

package overload

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"ferry/test/gateway"
)

// cgroup caps a gateway as the systemd unit does: the kernel's memory for its sockets and files counts too.
type cgroup struct {
	dir      string
	version1 bool

	mu   sync.Mutex
	peak usage
}

// usage is the memory that the kernel cannot reclaim, in bytes.
type usage struct{ process, buffers, objects int64 }

func (u usage) total() int64 { return u.process + u.buffers + u.objects }

func (u usage) String() string {
	mib := func(n int64) float64 { return float64(n) / (1 << 20) }
	return fmt.Sprintf("%.1f MiB (process %.1f, socket buffers %.1f, kernel objects %.1f)",
		mib(u.total()), mib(u.process), mib(u.buffers), mib(u.objects))
}

// capGateway returns nil unless FERRY_CGROUP names a control group in which the test may make its own.
func capGateway(t *testing.T, g *gateway.Gateway) *cgroup {
	parent := os.Getenv("FERRY_CGROUP")
	if parent == "" {
		return nil
	}
	dir, err := os.MkdirTemp(parent, "ferry-")
	must(t, err)
	t.Cleanup(func() { _ = os.Remove(dir) })
	c := &cgroup{dir: dir}
	c.version1 = c.number("memory.limit_in_bytes") > 0
	settings := map[string]int{"memory.max": memoryMax, "memory.swap.max": 0}
	if c.version1 { // It counts socket buffers apart from the rest, and only once they have a limit.
		settings = map[string]int{"memory.limit_in_bytes": memoryMax, "memory.kmem.tcp.limit_in_bytes": 8 * memoryMax, "memory.swappiness": 0}
	}
	for file, value := range settings {
		must(t, os.WriteFile(filepath.Join(dir, file), fmt.Append(nil, value), 0))
	}

	program := g.Program[0]
	evict(t, program)
	g.Program = []string{"/bin/sh", "-c", `echo $$ >"$0/cgroup.procs" && exec "$@"`, dir, program}

	var sampling sync.WaitGroup
	t.Cleanup(sampling.Wait)
	sampling.Go(func() {
		for ; t.Context().Err() == nil; time.Sleep(10 * time.Millisecond) {
			c.sample()
		}
	})
	return c
}

// evict drops a file from the page cache, where its pages are charged to whoever read them first.
func evict(t *testing.T, path string) {
	file, err := os.Open(path)
	must(t, err)
	defer file.Close()
	must(t, cmp.Or(file.Sync(), unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED)))
}

func (c *cgroup) counters(file string) map[string]int64 {
	text, _ := os.ReadFile(filepath.Join(c.dir, file))
	counters := map[string]int64{}
	for line := range strings.Lines(string(text)) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		counters[name], _ = strconv.ParseInt(value, 10, 64)
	}
	return counters
}

func (c *cgroup) number(file string) int64 {
	text, _ := os.ReadFile(filepath.Join(c.dir, file))
	n, _ := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	return n
}

func (c *cgroup) sample() {
	stat := c.counters("memory.stat")
	now := usage{process: stat["anon"], buffers: stat["sock"], objects: stat["kernel"]}
	if c.version1 {
		now = usage{process: stat["rss"], buffers: c.number("memory.kmem.tcp.usage_in_bytes"), objects: c.number("memory.kmem.usage_in_bytes")}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if now.total() > c.peak.total() {
		c.peak = now
	}
}

// report logs the peak since the last report. That the cap is in force shows in the group's own use of memory.
func (c *cgroup) report(t *testing.T) {
	c.sample()
	c.mu.Lock()
	defer c.mu.Unlock()
	t.Logf("under the cap, the peak was %v", c.peak)
	if c.peak.process == 0 {
		t.Error("the gateway is not in its control group")
	}
	if c.peak.total() > memoryMax {
		t.Error("the gateway and its sockets do not fit the cap")
	}
	if c.counters("memory.events")["oom_kill"]+c.counters("memory.oom_control")["oom_kill"] > 0 {
		t.Error("the kernel killed the gateway for its memory")
	}
	c.peak = usage{}
}
