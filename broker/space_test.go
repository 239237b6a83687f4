package broker_test

import (
	"math/rand/v2"
	"testing"

	"ferry/broker"
	"ferry/broker/brokertest"
	"ferry/storage/batch"
)

func dropOldest(o *broker.Options) { o.DropOldest = true }

var incompressible = noise(rand.New(rand.NewPCG(5, 6)), 1<<20)

// bulk is the nth message of a size, which packing cannot shrink.
func bulk(p *broker.Partition, n, size int) broker.Message {
	return broker.Message{Partition: p, Record: batch.Record{Value: incompressible[n*size%(len(incompressible)-size):][:size]}}
}

func TestANewTopicDropsOnlyWhatItNeeds(t *testing.T) {
	b := brokertest.New(t, manual, small, mirrored, dropOldest)
	p := create(t, b, "t", 1)
	for n := 0; b.Status().Storage.RoomBytes > 200<<10; n++ {
		must(t, tryAppend(t, b, bulk(p, n, 50_000)))
	}
	before := p.Bytes()
	create(t, b, "new", 30)
	if dropped := before - p.Bytes(); dropped > 3<<19 {
		t.Fatalf("%d bytes of %d were dropped for 30 empty partitions", dropped, before)
	}
}
