package broker

import (
	"testing"
	"time"
)

const (
	testInterval = 50 * time.Millisecond
	testSync     = time.Millisecond
)

// syncsFor counts the syncs that one sender causes in a minute. next gives the
// time of its next message, from that of its last and of the pending ack.
func syncsFor(syncTime func(nth int) time.Duration, next func(sent, ack time.Duration) time.Duration) (syncs, messages int) {
	var p Pacer
	began, ack := -testInterval, time.Duration(0)
	for now := time.Second; now < time.Minute+time.Second; now = next(now, ack) {
		if ack != 0 && ack <= now {
			p.ackedAt(ack)
			ack = 0
		}
		hurried := p.blocked(now)
		if ack == 0 {
			began, syncs = max(now, began+testInterval), syncs+1
		}
		if hurried {
			began = min(began, now)
		}
		ack, messages = began+syncTime(syncs), messages+1
	}
	return syncs, messages
}

func evenSyncs(int) time.Duration { return testSync }

func TestPacerHurriesASenderThatWaitsForEachAck(t *testing.T) {
	for _, roundTrip := range []time.Duration{50 * time.Microsecond, time.Millisecond, 10 * time.Millisecond} {
		_, messages := syncsFor(evenSyncs, func(_, ack time.Duration) time.Duration { return ack + roundTrip })
		if possible := int(time.Minute / (testSync + roundTrip)); messages < possible*95/100 {
			t.Errorf("round trip %v: %d of %d possible messages", roundTrip, messages, possible)
		}
	}
}

func TestPacerLetsASteadyStreamShareSyncs(t *testing.T) {
	for _, period := range []time.Duration{2 * time.Millisecond, 5 * time.Millisecond, 17 * time.Millisecond} {
		syncs, _ := syncsFor(evenSyncs, func(sent, _ time.Duration) time.Duration { return sent + period })
		// A new connection has the benefit of the doubt once.
		if most := int(time.Minute/testInterval+pacerTrust/period) + 10; syncs > most {
			t.Errorf("period %v: %d syncs, want at most %d", period, syncs, most)
		}
	}
}

func TestPacerIsNotFooledByASlowSyncNowAndThen(t *testing.T) {
	const period = 10 * time.Millisecond
	uneven := func(nth int) time.Duration {
		if nth%20 == 0 {
			return period * 9 / 10 // so the next message follows its ack at once
		}
		return testSync
	}
	syncs, _ := syncsFor(uneven, func(sent, _ time.Duration) time.Duration { return sent + period })
	if most := int(time.Minute/testInterval+pacerTrust/period) + 10; syncs > most {
		t.Errorf("%d syncs, want at most %d", syncs, most)
	}
}
