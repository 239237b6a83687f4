package broker_test

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"ferry/broker"
	"ferry/broker/brokertest"
)

// damaged returns a broker whose topic has lost its first batch, which nothing has read yet.
func damaged(t *testing.T) (*brokertest.Broker, *broker.Partition) {
	b := brokertest.New(t, manual, small, mirrored)
	fill(t, b, create(t, b, "t", 1), 0, 60)
	must(t, b.Close())
	f, err := b.FS.OpenWrite("/data/topics/t-0/00000000000000000000.log")
	must(t, err)
	_, err = f.WriteAt([]byte("damage"), 200)
	must(t, errors.Join(err, f.Sync(), f.Close()))
	b = b.Restart()
	return b, first(b, "t")
}

func TestUpkeepDoesNotWaitForItselfToReportDamage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, p := damaged(t)
		_, err := b.EnsureTopic(t.Context(), broker.TopicGaps)
		must(t, err)
		wantReadings(t, p, 20, 60)
		b.FS.SetCapacity(b.FS.Counters().Used)
		began := time.Now()
		wantErr(t, b.Upkeep(t.Context()), broker.ErrFull)
		if took := time.Since(began); took > time.Second {
			t.Errorf("it kept appends from making room for %v of simulated time", took)
		}
		b.FS.SetCapacity(1 << 30)
		upkeep(t, b, 0)
		equal(t, "gaps", len(gaps(t, b)), 1)
	})
}

// Nothing would read the segment again after the power cut.
func TestAMirrorDoesNotPassDamageUnreported(t *testing.T) {
	b, p := damaged(t)
	wantReadings(t, p, 20, 60)
	deliver(t, b, p, 60, 60)
	b = b.PowerCut(1)
	upkeep(t, b, 0)
	list := gaps(t, b)
	equal(t, "gaps", len(list), 1)
	equal(t, "the gap", [2]int64{list[0].From, list[0].To}, [2]int64{0, 20})
}
