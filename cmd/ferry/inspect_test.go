package main

import (
	"bytes"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"ferry/broker"
	"ferry/storage/batch"
)

const inspectedSegment = "topics/a-0/00000000000000000000.log"

// inspectedFolder returns a running broker whose topic holds three batches.
func inspectedFolder(t *testing.T) *broker.Broker {
	t.Helper()
	b, err := broker.Open(broker.Options{
		DataDir: filepath.Join(t.TempDir(), "data"), MaxBytes: 32 << 20,
		Topics: []broker.TopicSpec{{Name: "a", Partitions: 1}, {Name: "b", Partitions: 1}},
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = b.Close() })
	for _, r := range []batch.Record{
		{Timestamp: 5, Key: []byte("温度"), Value: []byte("\"\\\n\x1b\u009b")},
		{Timestamp: 6, Key: []byte{}, Value: []byte("second\xff")},
		{Timestamp: 7, Headers: []batch.Header{{Key: []byte{0xfe}}}},
	} {
		commit, err := b.Append(t.Context(), []broker.Message{{Partition: b.Topic("a").Partition(0), Record: r, GUID: []byte("g")}})
		if err != nil || commit.Wait(t.Context()) != nil {
			t.Fatal(err)
		}
	}
	queue, err := b.InternalLog(t.Context(), "queue", 1<<20)
	if err != nil {
		t.Fatal(err)
	}
	if commit, err := b.Append(t.Context(), []broker.Message{{Partition: queue}}); err != nil || commit.Wait(t.Context()) != nil {
		t.Fatal(err)
	}
	return b
}

func folderContents(t *testing.T, dir string) map[string]string {
	t.Helper()
	files := map[string]string{}
	err := filepath.WalkDir(dir, func(name string, e fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		data, _ := os.ReadFile(name) // a folder has none
		info, err := e.Info()
		files[name] = info.ModTime().String() + string(data)
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return files
}

// inspectUntouched also fails the test if the folder changes.
func inspectUntouched(t *testing.T, dir string, wantStatus int, flags ...string) string {
	t.Helper()
	before := folderContents(t, dir)
	status, output := runHere(t, append([]string{"inspect", dir}, flags...)...)
	if status != wantStatus || !maps.Equal(before, folderContents(t, dir)) {
		t.Errorf("inspect %v: status %d, or the folder changed:\n%s", flags, status, output)
	}
	return output
}

func TestInspectExportsWhatOnlyTheJournalHolds(t *testing.T) {
	dir := t.TempDir()
	err := os.CopyFS(dir, os.DirFS(inspectedFolder(t).DataDir()))
	if err := errors.Join(err, os.RemoveAll(dir+"/topics/a-0"), os.Remove(dir+"/lock")); err != nil {
		t.Fatal(err)
	}
	const guid = `{"key":"ferry-guid","value":"g"}]}` + "\n"
	want := `{"topic":"a","partition":0,"offset":0,"timestamp":5,"key":"温度","value":"\"\\\u000a\u001b\u009b","headers":[` + guid +
		`{"topic":"a","partition":0,"offset":1,"timestamp":6,"key":"","value_base64":"c2Vjb25k/w==","headers":[` + guid +
		`{"topic":"a","partition":0,"offset":2,"timestamp":7,"key":null,"value":null,"headers":[{"key_base64":"/g==","value":null},` + guid
	if got := inspectUntouched(t, dir, 0, "--export"); got != want {
		t.Errorf("got:\n%swant:\n%s", got, want)
	}
	if got := inspectUntouched(t, dir, 0, "--export", "--topic", "b"); got != "" {
		t.Errorf("an empty topic gave %s", got)
	}
	if got := inspectUntouched(t, dir, 0); !regexp.MustCompile(`(?s)\na +0 +0 +3 +3 .*Every record is whole`).MatchString(got) {
		t.Error(got)
	}
}

func TestInspectReportsDamage(t *testing.T) {
	b := inspectedFolder(t)
	dir := b.DataDir()
	err := b.Close()
	data, readErr := os.ReadFile(filepath.Join(dir, inspectedSegment))
	data = bytes.Replace(data, []byte("second"), []byte("secund"), 1)
	if err := errors.Join(err, readErr, os.WriteFile(filepath.Join(dir, inspectedSegment), data, 0o600)); err != nil {
		t.Fatal(err)
	}
	expect := func(status int, want string, flags ...string) {
		t.Helper()
		if got := inspectUntouched(t, dir, status, flags...); !strings.Contains(got, want) {
			t.Errorf("inspect %v lacks %q:\n%s", flags, want, got)
		}
	}
	expect(0, "not checked", "--list")
	expect(1, "lost: offsets 1 to 1 of a-0")
	expect(1, `"lost":[{"from":1,"to":2}]`, "--json")
	expect(1, `"offset":2`, "--export")
	expect(1, `no topic "c"`, "--topic", "c")
	if err := os.WriteFile(dir+"/state/MANIFEST", []byte("garbage!"), 0o600); err != nil {
		t.Fatal(err)
	}
	expect(1, "the state database was lost", "--list")
	expect(1, `"offset":2`, "--export")
}

func TestInspectRefusesARunningGatewayAndOtherFolders(t *testing.T) {
	running := inspectedFolder(t).DataDir()
	for dir, want := range map[string]string{
		running:               "a gateway is running",
		filepath.Dir(running): "is not a data folder",
		running + "/absent":   "no such file",
	} {
		if status, output := runHere(t, "inspect", dir); status != 1 || !strings.Contains(output, want) {
			t.Errorf("%s: status %d: %s", dir, status, output)
		}
	}
}
