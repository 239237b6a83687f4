package kafka

import (
	"net"
	"testing"
	"testing/synctest"
	"time"

	"ferry/broker"
)

func TestStalledSendersDoNotEachGetTheirGraceInTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size, stalled = 1 << 20, 200
		q := newQueue(broker.NewBudget(12<<20), size)
		send := func(client func(net.Conn)) {
			near, far := net.Pipe()
			s := newSocket(near, &Options{RequestTimeout: time.Hour})
			s.beginRequest()
			go client(far)
			l, _ := q.enter(t.Context(), size, 0)
			defer l.release()
			q.whileReceiving(s, func() {
				for err := error(nil); err == nil; {
					_, err = s.Read(l.bytes())
				}
			})
		}
		// One on a slow link keeps its grace.
		go send(func(c net.Conn) {
			defer c.Close()
			for range senderGrace/(100*time.Millisecond) - 1 {
				time.Sleep(100 * time.Millisecond)
				if _, err := c.Write(make([]byte, 1400)); err != nil {
					t.Errorf("a sender that kept sending: %v", err)
					return
				}
			}
		})
		synctest.Wait()
		for range stalled {
			go send(func(c net.Conn) { time.AfterFunc(10*time.Minute, func() { c.Close() }) })
		}
		synctest.Wait()
		began := time.Now()
		l, _ := q.enter(t.Context(), size, 0)
		l.release()
		if waited := time.Since(began); waited > 40*time.Second {
			t.Errorf("waited for %v behind %d stalled senders", waited, stalled)
		}
		time.Sleep(time.Hour)
	})
}
