package flash

import (
	"testing"
	"testing/synctest"
)

// FuzzDataFolder writes any bytes anywhere in a journal, segment, index or label. The gateway
// must start, give back no record that it was not given, and take new ones.
func FuzzDataFolder(f *testing.F) {
	for file := range uint8(12) {
		f.Add(file, uint32(8), []byte{0x7f, 0xff, 0xff, 0xff})
	}
	f.Fuzz(func(t *testing.T, pick uint8, at uint32, patch []byte) {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(t, smallJournal)
			r.add(10, 2, 1000)
			r.checkpoint()
			r.add(3, 2, 100)
			disk := r.disk().Crash(nil)
			names := append(files(t, disk, dataDir+"/topics", ""), files(t, disk, dataDir+"/journal", "")...)
			damage(t, disk, names[int(pick)%len(names)], func(b []byte) []byte {
				copy(b[at%uint32(min(len(b), 64<<10)+1):], patch)
				return b
			})
			after := r.on(t, disk)
			after.missing(26)
			after.add(1, 1, 10)
		})
	})
}
