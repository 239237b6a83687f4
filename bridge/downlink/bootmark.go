package downlink

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cespare/xxhash/v2"

	"ferry/configs"
	"ferry/internal/mustjson"
)

// A boot mark is a copy of a ledger's serial in a file that lives in memory. No image of the card has it, so until
// the next boot it tells an old image from a restart, without a link and whatever has reached the centre.

// serial counts a ledger's runs, handovers and outcomes. Each boot begins a new series. It is zero in a ledger that has no mark.
type serial struct {
	Series uint64 `json:"series"`
	Count  int64  `json:"count"`
}

// BootMarks returns how the paths of a data folder's boot marks begin.
func BootMarks(dataDir string) string {
	absolute, _ := filepath.Abs(dataDir) // two folders that share a mark only put each other's commands in doubt
	return filepath.Join(cmp.Or(os.Getenv("RUNTIME_DIRECTORY"), "/dev/shm"), fmt.Sprintf("ferry-%x", xxhash.Sum64String(absolute)))
}

// marksOf returns how the paths of a downlink's boot marks begin.
func (s *Set) marksOf(name string) string {
	return fmt.Sprintf("%s-%x-", s.options.BootMarks, xxhash.Sum64String(name))
}

// dropMarksExcept deletes the boot marks of all other downlinks.
func (s *Set) dropMarksExcept(downlinks []configs.Downlink) {
	dir := filepath.Dir(s.options.BootMarks)
	files, _ := os.ReadDir(dir) // without the folder there are no marks
	for _, file := range files {
		path := filepath.Join(dir, file.Name())
		kept := slices.ContainsFunc(downlinks, func(d configs.Downlink) bool { return strings.HasPrefix(path, s.marksOf(d.Name)) })
		if !kept && strings.HasPrefix(path, s.options.BootMarks+"-") {
			_ = os.Remove(path) // this user has made it
		}
	}
}

// bootMark is the path of one ledger's mark, or empty if it has none.
type bootMark string

// read returns zero if there is no mark.
func (m bootMark) read() (marked serial) {
	if text, err := os.ReadFile(string(m)); err != nil || json.Unmarshal(text, &marked) != nil {
		return serial{}
	}
	return marked
}

// write replaces the mark in one step, and leaves none if it cannot, since an earlier one would vouch for an old image.
func (m bootMark) write(s serial) error {
	next := string(m) + ".new"
	_ = os.Remove(next)
	// The folder may be open to all users, so what another has put there is not followed.
	file, err := os.OpenFile(next, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err == nil {
		_, err = file.Write(mustjson.Marshal(s))
		err = cmp.Or(err, file.Close(), os.Rename(next, string(m)))
	}
	if err != nil {
		_ = os.Remove(string(m))
	}
	return err
}

// compareMark is called between load and resume.
func (t *table) compareMark(marked serial) {
	t.continuous = marked != serial{} && marked.Series == t.serial.Series && marked.Count <= t.serial.Count
	if !t.continuous {
		t.forgetful = t.forgetful || marked != serial{}
		t.serial = serial{Series: rand.Uint64() | 1}
	}
}

func (t *table) advanceSerial() {
	if t.serial.Series != 0 {
		t.serial.Count, t.unsavedSerial = t.serial.Count+1, true
	}
}
