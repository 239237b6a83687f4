// Package simulation runs a seeded workload on a broker whose disk loses power,
// fails and fills at any call, and checks each recovery against a model.
//
// To look into a failure, run its seed alone with -v, which also prints each
// write, fault and crash: go test ./test/simulation -run 'Crashes/^17$' -v
package simulation

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path"
	"strings"
	"testing"
	"testing/synctest"

	"ferry/storage/vfs"
)

func planFor(seed uint64) plan {
	rng := rand.New(rand.NewPCG(seed, 0))
	oneIn := func(n int) bool { return rng.IntN(n) == 0 }
	p := plan{
		steps: 80, imageRate: 0.008,
		journalBytes: []int64{64 << 10, 128 << 10, 256 << 10, 2 << 20}[rng.IntN(4)],
		segmentBytes: 1 << (11 + 2*rng.IntN(3)), recordBytes: []int{50, 500, 2000}[rng.IntN(3)], hugeEvery: 40,
		tight: oneIn(3), dropOldest: oneIn(2), linkDown: oneIn(3),
		failures: oneIn(2), squeezes: oneIn(4), racy: oneIn(4),
	}
	if p.tight {
		p.recordBytes, p.hugeEvery = 2000, 5
	}
	return p
}

func (p plan) long() plan {
	p.steps, p.imageRate = 200, 0.04
	return p
}

func simulate(t *testing.T, r *run, seed uint64) (err error) {
	synctest.Test(t, func(*testing.T) { err = r.simulate(seed) })
	return err
}

func TestCrashesLoseNothingAcknowledged(t *testing.T) {
	long, seeds := os.Getenv("FERRY_LONG") != "", 200
	if long {
		seeds = 1250
	}
	alone := strings.Contains(flag.Lookup("test.run").Value.String(), "/")
	var total tally
	t.Cleanup(func() {
		t.Logf("%d seeds", seeds)
		if !alone {
			checkCoverage(t, &total, long)
		}
	})
	for seed := range uint64(seeds) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			r := &run{plan: planFor(seed), tally: &total}
			if long {
				r.plan = r.plan.long()
			}
			if alone && testing.Verbose() {
				r.log = t.Logf
			}
			if err := simulate(t, r, seed); err != nil {
				t.Fatalf("%v\nplan: %+v", err, r.plan)
			}
		})
	}
}

// These seeds of the long run once found a fault, and stop doing so if the
// workload changes.
func TestSeedsThatFoundFaults(t *testing.T) {
	for seed, fault := range map[uint64]string{
		79:  "GUIDs that a kill left unsynced counted as saved",
		161: "the same, after a kill in mid-checkpoint",
		562: "a half-removed topic failed every checkpoint",
		916: "a nearly full journal was freed without saving GUIDs",
		968: "a checkpoint on a full disk forgot a segment's removal",
	} {
		if err := simulate(t, &run{plan: planFor(seed).long(), tally: new(tally)}, seed); err != nil {
			t.Errorf("seed %d (%s): %v", seed, fault, err)
		}
	}
}

// checkCoverage keeps the simulation from passing by doing nothing.
func checkCoverage(t *testing.T, total *tally, long bool) {
	crashes := int64(1000)
	if long {
		crashes = 100_000
	}
	for _, c := range []struct {
		what       string
		got, least int64
	}{
		{"crash points", total.crashes.Load(), crashes},
		{"of them during recovery", total.duringRecovery.Load(), 100},
		{"failed calls", total.failedCalls.Load(), 100},
		{"refusals", total.refusals.Load(), 100},
		{"records rightly gone", total.removed.Load(), 100},
		{"records dropped for space", total.dropped.Load(), 10},
		{"segments packed", total.packed.Load(), 10},
		{"segments compacted", total.compacted.Load(), 10},
	} {
		if t.Log(c.got, c.what); c.got < c.least {
			t.Errorf("want at least %d", c.least)
		}
	}
}

func TestTheSimulationNoticesAMissingSync(t *testing.T) {
	for name, c := range map[string]struct {
		op      vfs.Op
		pattern string
	}{
		"journal":           {vfs.OpSync, "journal/*"},
		"segment":           {vfs.OpSync, "topics/*/*.log"},
		"rewritten segment": {vfs.OpSync, "topics/*/*.log.tmp"},
		"state":             {vfs.OpSync, "state/*"},
		"journal folder":    {vfs.OpSyncDir, "journal"},
		"partition folder":  {vfs.OpSyncDir, "topics/*"},
		"topics folder":     {vfs.OpSyncDir, "topics"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			for seed := range uint64(200) {
				r := &run{plan: planFor(seed), tally: new(tally)}
				r.plan.imageRate, r.plan.racy = 0.01, false
				r.plan.dropSync = func(op vfs.Op, name string) bool {
					matched, _ := path.Match("/var/data/"+c.pattern, name)
					return matched && op == c.op
				}
				if err := simulate(t, r, seed); err != nil {
					t.Logf("seed %d: %v", seed, err)
					return
				}
			}
			t.Error("every seed passed without it")
		})
	}
}
