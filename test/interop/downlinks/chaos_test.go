//go:build interop

package downlinks

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"ferry/internal/clock"
	"ferry/internal/faultproxy"
	"ferry/test/gateway"
	"ferry/test/loopdisk"
	"ferry/test/peers"
)

const (
	expiry, shortExpiry = 3 * time.Second, time.Second
	commandEvery        = 25 * time.Millisecond
	pumps               = 4
)

// storm is a gateway that never has the right time, with its devices and a centre that keeps sending.
type storm struct {
	*centre
	t        *testing.T
	random   *rand.Rand
	disk     *loopdisk.Disk // nil where none can be mounted
	ferry    *gateway.Gateway
	pumps    []*pump
	sent     atomic.Int64
	restores []restoration
}

// restoration goes from when an image of the card was taken to when it ran again. The centre had so many receipts at each end.
type restoration struct {
	span
	receiptsBefore, receiptsAfter int
}

func (c *centre) chaos(t *testing.T) {
	t.Parallel()
	seed, _ := strconv.ParseUint(os.Getenv("FERRY_SEED"), 10, 64)
	rounds, commands := 1, int64(200)
	if long() {
		rounds, commands = 24, 8000
	}
	c.createTopic(t, "commands", 2)
	c.createTopic(t, "desired.storm", 1)
	s := &storm{centre: c, t: t, random: rand.New(rand.NewPCG(seed, 0))}
	dir := t.TempDir()
	disk, err := loopdisk.Try(t, 512<<20)
	if err == nil {
		s.disk, dir = disk, disk.Dir
	} else {
		t.Logf("a power cut is only a SIGKILL and a new clock here, since %v", err)
	}
	s.ferry = gateway.New(t, fmt.Sprintf(`
node: {name: storm}
data_dir: %s/data
storage: {max_bytes: 100MiB}
mirrors: [{name: central, brokers: [%q], rename: "{node}.{topic}", linger: 0s, max_backoff: 200ms, stall_timeout: 1s, idle_timeout: 1s}]
downlinks:
  - {name: commands, mirror: central, topic: commands, publish: ["set/#"], expiry: %v}
  - {name: desired, mirror: central, topic: "desired.{node}", publish: ["want/+"], retain: true}`, dir, c.link.Addr(), expiry))
	s.boot()
	for i := range pumps {
		s.pumps = append(s.pumps, startPump(t, s.ferry.MQTTAddr, fmt.Sprint("pump-", i)))
	}
	sending, stop := context.WithCancel(t.Context())
	var sender sync.WaitGroup
	defer sender.Wait()
	defer stop()
	sender.Go(func() { s.keepSending(sending, rand.New(rand.NewPCG(seed, 1))) })
	s.awaitDelivery()

	faults, began := s.faults(), time.Now()
	for range rounds {
		names := slices.Sorted(maps.Keys(faults))
		s.random.Shuffle(len(names), func(i, j int) { names[i], names[j] = names[j], names[i] })
		for _, name := range names {
			t.Logf("%s %s", time.Now().Format("15:04:05.000"), name)
			faults[name]()
			if s.random.IntN(3) > 0 { // otherwise the next fault meets the recovery from this one
				s.awaitDelivery()
			}
			s.pause(300 * time.Millisecond)
		}
	}
	for s.awaitDelivery(); s.sent.Load() < commands && !t.Failed(); {
		time.Sleep(commandEvery)
	}
	stop()
	sender.Wait()
	t.Logf("seed %d: %d faults in %v", seed, rounds*len(faults), time.Since(began).Round(time.Second))
	s.judge()
}

func (s *storm) pause(most time.Duration) { time.Sleep(s.upTo(most)) }

func (s *storm) upTo(most time.Duration) time.Duration {
	return time.Duration(s.random.Int64N(int64(most)))
}

// outage is mostly short, and now and then outlasts every command.
func (s *storm) outage() time.Duration {
	if s.random.IntN(8) == 0 {
		return expiry + s.upTo(time.Second/2)
	}
	return s.upTo(3 * shortExpiry / 2)
}

// wrongness is never zero. Errors of seconds are the ones that look right.
func (s *storm) wrongness() time.Duration {
	sizes := []time.Duration{2 * expiry, time.Hour, 30 * 24 * time.Hour}
	return (1 + s.upTo(sizes[s.random.IntN(len(sizes))])) * time.Duration(1-2*s.random.IntN(2))
}

func (s *storm) boot() {
	s.ferry.Reboot()
	s.ferry.ClockOffset = s.wrongness()
	s.ferry.Start()
}

func (s *storm) cutPower() {
	if s.disk != nil {
		s.disk.CutPower()
		defer s.disk.Remount()
	}
	s.ferry.Kill()
	s.link.Cut() // a real link does not keep bytes for as long as a boot takes
}

func (s *storm) faults() map[string]func() {
	link := func(mode faultproxy.Mode) func() {
		return func() {
			s.link.SetMode(mode)
			time.Sleep(s.outage())
			s.link.SetMode(faultproxy.Pass)
		}
	}
	// Each crash finds commands that are sent and not acknowledged, or that wait for a device.
	unsettle := func() {
		s.pumps[s.random.IntN(pumps)].stopAcknowledging()
		s.pumps[s.random.IntN(pumps)].leave(s.outage())
		s.pause(300 * time.Millisecond)
	}
	putBack := func(image string) { restoreImage(s.t, s.ferry, image) }
	return map[string]func(){
		"cut":          s.link.Cut,
		"link down":    link(faultproxy.Down),
		"stall":        link(faultproxy.Stall),
		"lost replies": link(faultproxy.SwallowReplies),
		"clock step":   func() { s.ferry.StepClock(s.wrongness()) },
		"device away":  func() { s.pumps[s.random.IntN(pumps)].leave(s.outage()) },
		"lost acks": func() {
			p := s.pumps[s.random.IntN(pumps)]
			p.stopAcknowledging()
			s.pause(shortExpiry)
			p.leave(s.outage())
		},
		"restart": s.ferry.Restart,
		"SIGKILL": func() {
			unsettle()
			s.ferry.Kill()
			s.ferry.Start()
		},
		"power cut": func() {
			unsettle()
			s.cutPower()
			time.Sleep(s.outage())
			s.boot()
		},
		"wiped card": func() {
			unsettle()
			s.cutPower()
			must(s.t, os.RemoveAll(s.ferry.DataDir))
			s.boot()
		},
		"old image": func() { s.goBack(s.ferry.Kill, s.ferry.Start, putBack) },
		"snapshot":  func() { s.goBack(func() { freeze(s.ferry) }, s.ferry.Thaw, putBack) },
		"copied folder": func() {
			s.goBack(s.ferry.Kill, s.ferry.Start, func(image string) {
				must(s.t, errors.Join(os.RemoveAll(s.ferry.DataDir), os.CopyFS(s.ferry.DataDir, os.DirFS(image))))
			})
		},
	}
}

// goBack copies the card, and restores the copy as soon as the gateway has delivered more, when few receipts or none have got out.
func (s *storm) goBack(halt, resume func(), restore func(image string)) {
	halt()
	image, taken, before := takeImage(s.t, s.ferry), time.Now(), s.receiptCount()
	resume()
	s.awaitDelivery()
	s.ferry.Kill()
	s.link.Cut()
	restore(image)
	must(s.t, os.RemoveAll(image))
	if s.disk != nil {
		s.disk.Flush()
	}
	s.restores = append(s.restores, restoration{span{taken, time.Now()}, before, s.receiptCount()})
	s.boot()
}

// receiptCount is how many receipts the centre has.
func (s *storm) receiptCount() int {
	ends, err := s.admin.ListEndOffsets(s.t.Context(), "storm.ferry-receipts")
	must(s.t, err)
	end, _ := ends.Lookup("storm.ferry-receipts", 0)
	return int(max(end.Offset, 0))
}

// awaitDelivery waits until some device has a command that is sent from now on.
func (s *storm) awaitDelivery() {
	from := s.sent.Load()
	peers.Eventually(s.t, "a new command to reach a device", func() error {
		for _, p := range s.pumps {
			arrivals, _ := p.history()
			for _, a := range arrivals[max(len(arrivals)-5, 0):] {
				if number, _ := strconv.ParseInt(a.payload, 10, 64); number > from && strings.HasPrefix(a.topic, "set/") {
					return nil
				}
			}
		}
		return fmt.Errorf("the status is %+v", statuses(s.ferry))
	})
}

// keepSending numbers its records in their payloads. A repeat has the number and the GUID of its original.
func (s *storm) keepSending(ctx context.Context, random *rand.Rand) {
	for clock.Sleep(ctx, commandEvery) {
		number, name := fmt.Sprint(s.sent.Add(1)), fmt.Sprint("pump-", random.IntN(pumps))
		topic, key, to, life, copies := "commands", fmt.Sprint("set/", name, "/", random.IntN(2)), "storm", expiry, 1
		switch random.IntN(25) {
		case 0:
			key = "secret/" + name
		case 1:
			key = "set/" + name + "/#"
		case 2:
			key = "set/nobody"
		case 3:
			to = "another"
		case 4:
			copies = 2
		case 5, 6, 7:
			topic, key = "desired.storm", "want/"+name
		case 8, 9, 10, 11, 12, 13, 14, 15:
			life = shortExpiry
		}
		for range copies {
			r := record(topic, key, number, "ferry-to", to, "ferry-guid", number, "ferry-expiry", life.String())
			if err := s.client.ProduceSync(s.t.Context(), r).FirstErr(); err != nil {
				s.t.Errorf("sending: %v", err)
				return
			}
		}
	}
}
