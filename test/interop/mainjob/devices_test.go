//go:build interop

package mainjob

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	paho "github.com/eclipse/paho.mqtt.golang"

	"ferry/internal/readings"
)

const (
	inFlight = 16
	pause    = 20 * time.Millisecond
)

// fleet is a set of devices that publish to one MQTT broker at QoS 1.
type fleet struct {
	devices [][]readings.Reading
	total   int64
	acked   atomic.Int64
	// allowed is the percentage of its readings that each device has taken so far.
	allowed atomic.Int64
}

// splitFleet deals whole devices to two fleets, so that each has about half the readings.
func splitFleet(all []readings.Reading) (*fleet, *fleet) {
	a, b := &fleet{}, &fleet{}
	for _, device := range readings.ByTopic(all) {
		smaller := a
		if b.total < a.total {
			smaller = b
		}
		smaller.devices = append(smaller.devices, device)
		smaller.total += int64(len(device))
	}
	return a, b
}

// start connects every device. They run until all their readings are acknowledged or the test ends.
func (f *fleet) start(t *testing.T, addr string) {
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	for i, all := range f.devices {
		d := &device{fleet: f, id: fmt.Sprint("device-", i), addr: addr, readings: all}
		running.Go(func() { d.run(t.Context()) })
	}
}

// reached returns nil as soon as that percentage of the fleet's readings is acknowledged, or an
// error after a few seconds.
func (f *fleet) reached(percent int64) error {
	var want int64
	for _, all := range f.devices {
		want += int64(len(all)) * percent / 100
	}
	for began := time.Now(); f.acked.Load() < want; time.Sleep(time.Millisecond) {
		if time.Since(began) > 5*time.Second {
			return fmt.Errorf("%d of %d readings are acknowledged", f.acked.Load(), want)
		}
	}
	return nil
}

// device keeps each reading until it is acknowledged. After a reconnect it sends what it still
// holds, oldest first, so the broker may get a reading twice but never out of order.
type device struct {
	fleet    *fleet
	id, addr string
	readings []readings.Reading
	acked    int
}

func (d *device) run(ctx context.Context) {
	for ctx.Err() == nil && d.session(ctx) != nil {
		time.Sleep(pause)
	}
}

// session publishes over one connection, until it breaks or nothing is left.
func (d *device) session(ctx context.Context) error {
	ctx, lost := context.WithCancel(ctx)
	defer lost()
	client := paho.NewClient(paho.NewClientOptions().AddBroker("tcp://" + d.addr).SetClientID(d.id).
		SetProtocolVersion(4).SetAutoReconnect(false).SetWriteTimeout(2 * time.Second).
		SetConnectionLostHandler(func(paho.Client, error) { lost() }))
	if err := wait(ctx, client.Connect()); err != nil {
		return err
	}
	defer client.Disconnect(100)

	var window []paho.Token
	for d.acked < len(d.readings) {
		next, taken := d.acked+len(window), len(d.readings)*int(d.fleet.allowed.Load())/100
		switch {
		case ctx.Err() != nil:
			return errors.New("the connection was lost")
		case next < taken && len(window) < inFlight:
			window = append(window, client.Publish(d.readings[next].Topic, 1, false, d.readings[next].Payload))
		case len(window) > 0:
			if err := wait(ctx, window[0]); err != nil {
				return err
			}
			window = window[1:]
			d.acked++
			d.fleet.acked.Add(1)
		default:
			time.Sleep(pause)
		}
	}
	return nil
}

func wait(ctx context.Context, token paho.Token) error {
	select {
	case <-token.Done():
		return token.Error()
	case <-ctx.Done():
		return ctx.Err()
	}
}
