package sockets

import (
	"errors"
	"io"
	"math"
	"slices"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestAClientThatIsNotReadFillsOnlyASmallBuffer(t *testing.T) {
	r := newRig(t, 8<<20)
	client := r.dial(1)
	stuff(client) // before it is accepted
	p := r.accept(client)
	r.connect(200, 1)
	stuff(client)
	if got := waiting(p); got == 0 || got > smallestBuffer {
		t.Errorf("%d bytes wait", got)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.timer != nil {
		t.Error("a small plant is enough to start the timer")
	}
}

func TestTheWindowGrowsBeyond64KiBForAFastSender(t *testing.T) {
	r := newRig(t, 8<<20)
	p := r.connect(1, 1)[0]
	r.transfer(p.client, p.server, 8<<20)
	go func() { _, _ = p.client.Write(noise(2 << 20)) }()
	r.await("a large window to fill", func() bool { return waiting(p) > 100<<10 })
}

func TestALargeWriteGetsALargeBuffer(t *testing.T) {
	r := newRig(t, 8<<20)
	p := r.connect(1, 1)[0]
	r.pass(time.Hour)
	r.transfer(p.server, p.client, 1<<20)
	if got := p.option(unix.SO_SNDBUF); got < 256<<10 {
		t.Errorf("the send buffer has %d bytes", got)
	}
}

func TestASlowSenderKeepsItsSmallBuffer(t *testing.T) {
	r := newRig(t, 8<<20)
	p := r.connect(1, 1)[0]
	for range 100 {
		r.pass(time.Second)
		r.transfer(p.client, p.server, 1000)
	}
	if got := p.option(unix.SO_RCVBUF); got != smallestBuffer {
		t.Errorf("the receive buffer has %d bytes", got)
	}
}

func TestBusyConnectionsShareTheAllowanceAndQuietOnesGiveItBack(t *testing.T) {
	const limit = 1 << 20
	r := newRig(t, limit)
	pairs := r.connect(8, 1)
	for range 4 {
		for _, p := range pairs {
			r.pass(rebalanceInterval)
			r.transfer(p.client, p.server, 256<<10)
		}
	}
	total := 0
	for i, p := range pairs {
		size := p.option(unix.SO_RCVBUF)
		if total += size - smallestBuffer; size != 64<<10 {
			t.Errorf("connection %d has %d bytes", i, size)
		}
	}
	if total > limit/2 {
		t.Errorf("%d bytes are granted", total)
	}

	r.pass(time.Minute)
	r.transfer(pairs[0].client, pairs[0].server, 2<<20)
	if busy, quiet := pairs[0].option(unix.SO_RCVBUF), pairs[1].option(unix.SO_RCVBUF); busy < 256<<10 || quiet != smallestBuffer {
		t.Errorf("the busy one has %d bytes and a quiet one %d", busy, quiet)
	}
	r.transfer(pairs[1].client, pairs[1].server, 1<<20)

	for _, p := range pairs {
		p.server.Close()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.granted != 0 || len(r.conns) != 0 {
		t.Errorf("%d bytes and %d connections are left", r.granted, len(r.conns))
	}
}

func TestUnreadSendersAreResetOldestFirstAndADeviceIsSpared(t *testing.T) {
	const limit = 256 << 10
	r := newRig(t, limit)
	device, crowd := r.connect(1, 1)[0], r.connect(100, 1)
	_, err := device.client.Write([]byte("reading"))
	r.must(err)
	stuff(crowd[0].client)
	r.await("the bytes", func() bool { return waiting(device) > 0 && waiting(crowd[0]) > pageSize })
	r.sweepNow()
	r.pass(time.Minute)
	for _, p := range crowd[1:] {
		stuff(p.client)
	}
	r.await("the timer to act", func() bool { return r.Status().Resets > 0 && waiting(crowd...) <= limit+spared(crowd) })

	if _, err := crowd[0].server.Read(make([]byte, 1)); !errors.Is(err, errStuck) {
		t.Errorf("the oldest reads %v", err)
	}
	if _, err := crowd[0].client.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("its client reads %v", err)
	}
	if !slices.ContainsFunc(crowd, func(p pair) bool { return !p.wasReset() }) {
		t.Error("all were reset")
	}
	if n, err := device.server.Read(make([]byte, 100)); n != len("reading") {
		t.Errorf("the device's reading gives %d bytes, %v", n, err)
	}
}

func TestSendersThatWaitOutlastClientsThatDoNotRead(t *testing.T) {
	r := newRig(t, 1<<20)
	busy, fresh := r.connect(1, 1)[0], r.connect(1, 1)[0]
	r.transfer(busy.client, busy.server, 8<<20)
	r.await("their buffers to fill", func() bool {
		stuff(busy.client)
		stuff(fresh.client)
		return waiting(busy) > 100<<10 && waiting(fresh) > pageSize
	})
	r.sweepNow()
	r.pass(time.Second)
	for _, p := range r.connect(100, 2) {
		stuff(p.server.TCPConn)
	}
	if r.sweepNow(); busy.wasReset() || fresh.wasReset() || r.Status().Resets == 0 {
		t.Errorf("%d were reset; the busy sender: %v; the fresh one: %v", r.Status().Resets, busy.wasReset(), fresh.wasReset())
	}
}

func TestWritesKeepToTheLimitWithoutTheTimer(t *testing.T) {
	const limit = 256 << 10
	r := newRig(t, limit)
	crowd := r.connect(100, 1)
	r.mu.Lock()
	r.timer.Reset(time.Hour)
	r.mu.Unlock()
	for _, p := range crowd {
		p.server.Sending(mostUnsent)
		stuff(p.server.TCPConn)
		if got := waiting(crowd...); got > limit+spared(crowd)+2*mostUnsent {
			t.Fatalf("%d bytes wait", got)
		}
	}
	if r.Status().Resets == 0 {
		t.Error("the limit was never reached")
	}
}

func TestAWaitingReadingCostsNoConnectionAndIsPaidFor(t *testing.T) {
	r := newRig(t, 16*pageSize)
	plant := r.connect(64, 1)
	before, _ := r.KernelBytes()
	for _, p := range plant {
		_, err := p.client.Write([]byte("x"))
		r.must(err)
	}
	r.await("the readings", func() bool { return waiting(plant...) == len(plant) })
	r.sweepNow()
	r.pass(time.Hour)
	if r.sweepNow(); waiting(plant...) != len(plant) || before <= int64(len(plant)*pageSize) {
		t.Errorf("%d are left, and %d bytes were set aside", waiting(plant...), before)
	}
}

func TestAClosedConnectionsLastBytesArriveOrAreLetGo(t *testing.T) {
	r := newRig(t, 8<<20)
	pairs := r.connect(2, 1)
	var sent [2]int
	for i, p := range pairs {
		r.await("a backlog", func() bool {
			sent[i] += stuff(p.server.TCPConn)
			unsent, _ := unix.IoctlGetInt(int(p.server.fd), unix.SIOCOUTQNSD)
			return unsent > pageSize && sent[i] > 48<<10
		})
		r.must(p.server.Close())
	}
	if got := r.Status().Connections; got != 2 {
		t.Fatalf("%d closed connections are accounted for", got)
	}
	if n, err := io.Copy(io.Discard, pairs[0].client); int(n) != sent[0] || err != nil {
		t.Errorf("the reader got %d of %d bytes, %v", n, sent[0], err)
	}
	r.await("the first to go", func() bool { return r.Status().Connections == 1 })
	r.pass(closingTime)
	r.await("the second to go", func() bool { return r.Status().Connections == 0 })
	if _, err := io.Copy(io.Discard, pairs[1].client); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the late reader got %v", err)
	}
}

func settle(pairs []pair) []pair {
	for _, p := range pairs {
		p.server.Settle()
	}
	return pairs
}

func TestStrangersAndThenTheLargestCrowdGiveWayToAShortage(t *testing.T) {
	r := newRig(t, 8<<20)
	r.SetMargin(0, true)
	strangers, crowd, devices := r.connect(newcomers+50, 1), settle(r.connect(400, 2)), settle(r.connect(100, 1))
	if r.Fit(0); r.Status().Evictions != 0 || r.Status().LimitBytes != 2<<20 {
		t.Fatalf("with just enough memory: %+v", r.Status())
	}
	shortage := -int64(len(strangers)+100-evictionBatch) * (heapCost + socketCost)
	if r.Fit(shortage); r.Status().Evictions != 0 {
		t.Fatalf("after one small shortage: %+v", r.Status())
	}
	r.Fit(shortage)
	var evicted []pair
	for _, p := range slices.Concat(strangers, crowd, devices) {
		if p.wasReset() {
			evicted = append(evicted, p)
		}
	}
	if want := slices.Concat(strangers[:50], crowd[300:]); !slices.Equal(evicted, want) {
		t.Errorf("%d were evicted, want the 50 oldest strangers and the crowd's 100 newest", len(evicted))
	}
	if _, err := crowd[399].server.Write([]byte("x")); !errors.Is(err, errEvicted) {
		t.Errorf("an evicted connection writes %v", err)
	}

	var late []pair
	for range 2*evictionBatch + 1 {
		late = append(late, settle(r.connect(1, 3))...)
	}
	if !crowd[299].wasReset() {
		t.Error("arrivals did not take the place of others")
	}
	if slices.ContainsFunc(slices.Concat(late, devices), pair.wasReset) {
		t.Error("a smaller group gave way")
	}
	r.Fit(-1 << 40)
	if left := slices.DeleteFunc(slices.Concat(crowd, devices, late), pair.wasReset); len(left) != leastCapacity-evictionBatch {
		t.Errorf("%d are left by the worst shortage", len(left))
	}
	if r.Fit(1 << 50); r.Status().LimitBytes != 8<<20 {
		t.Errorf("with plenty: %+v", r.Status())
	}
}

func TestStrangersTakeNoPlaceOfClientsThatFit(t *testing.T) {
	r := newRig(t, 8<<20)
	devices := settle(r.connect(300, 1))
	r.Fit(0)
	strangers := r.connect(4*newcomers, 2)
	if got := r.Status().Connections; got > len(devices)+newcomers+evictionBatch {
		t.Errorf("%d are connected", got)
	}
	if slices.ContainsFunc(slices.Concat(devices, strangers[3*newcomers:]), pair.wasReset) {
		t.Error("a device or a newcomer gave way")
	}
}

func TestABurstMayFillTheMargin(t *testing.T) {
	const devices = 100
	for _, c := range []struct {
		margin        int64
		capped, reset bool
	}{{0, false, true}, {devices * smallestBuffer, false, false}, {devices * socketCost, true, true}} {
		r := newRig(t, 256<<10)
		r.SetMargin(c.margin, c.capped)
		pairs := r.connect(devices, 1)
		for _, p := range pairs {
			stuff(p.client)
		}
		r.await("the bytes", func() bool { return r.Status().Resets > 0 || waiting(pairs...) > devices*pageSize*2 })
		if r.sweepNow(); (r.Status().Resets > 0) != c.reset {
			t.Errorf("%+v: %+v", c, r.Status())
		}
	}
}

func TestTheMachinesTotalIsReadOrMistrusted(t *testing.T) {
	for text, want := range map[string]int{
		"sockets: used 9\nTCP: inuse 4 orphan 0 tw 0 alloc 5 mem 17\nUDP: inuse 0 mem 3\n": 17,
		"sockets: used 9\nTCP: inuse 4 orphan 0 tw 0 alloc 5 mem 1":                        -1,
		"sockets: used 9\nTCP: inuse 4\nUDP: inuse 0 mem 3\n":                              -1,
		"": -1,
	} {
		if got, ok := tcpPages([]byte(text)); ok != (want >= 0) || ok && got != want {
			t.Errorf("%q gives %d, %v", text, got, ok)
		}
	}
	if machineHolds() == math.MaxInt64 {
		t.Error("this machine's total cannot be read")
	}
}
