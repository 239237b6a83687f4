//go:build interop

package packages

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"ferry/test/peers"
)

// enterOverlay keeps all changes in memory, and all mounts in a namespace that ends with the process.
const enterOverlay = `mount -t tmpfs tmpfs "$1"
cd "$1"
mkdir changes work root
mount -t overlay overlay -o lowerdir=/,upperdir=changes,workdir=work root
mount -t proc proc root/proc
mount --rbind /dev root/dev
mount -t tmpfs tmpfs root/run
mount -t tmpfs tmpfs root/tmp
exec chroot root sh -c 'echo entered; exec sleep infinity'`

// root is a throwaway copy of this machine's file system, in which no systemd runs.
type root struct {
	t   *testing.T
	pid string
}

func newRoot(t *testing.T) root {
	if os.Geteuid() != 0 {
		t.Skip("a throwaway root file system needs root")
	}
	var log peers.Log
	holder := peers.Spawn(t, exec.Command("unshare", "--mount", "sh", "-ec", enterOverlay, "sh", t.TempDir()), &log)
	holder.Await(t, "the throwaway root", func() error {
		if !strings.Contains(log.String(), "entered") {
			return errors.New("not mounted yet")
		}
		return nil
	})
	return root{t, strconv.Itoa(holder.Pid())}
}

// path is how the test reaches a file of the root.
func (r root) path(name string) string { return filepath.Join("/proc", r.pid, "root", name) }

func (r root) command(words ...string) []string {
	return slices.Concat([]string{"nsenter", "--target", r.pid, "--mount", "--root", "--wd"}, words)
}

func (r root) sh(script string) string {
	r.t.Helper()
	return run(r.t, r.command("sh", "-ec", script)...)
}

func (r root) copyIn(from, to string) {
	r.t.Helper()
	run(r.t, "cp", from, r.path(to))
}

// host has the job's gateway run in the root, as a user without privileges.
func (r root) host(j *job, user, program, configFile string) {
	r.copyIn(j.pi.ConfigFile, configFile)
	must(r.t, os.Chmod(r.path(configFile), 0o644))
	j.pi.ConfigFile = configFile
	j.pi.Program = r.command("setpriv", "--reuid", user, "--regid", r.sh("id -g "+user), "--clear-groups",
		"--no-new-privs", "--pdeathsig", "keep", program)
}
