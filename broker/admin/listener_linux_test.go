package admin

import (
	"io"
	"net"
	"net/http"
	"testing"
	"time"
)

func TestTheKernelHoldsLittleForAClientThatDoesNotRead(t *testing.T) {
	s, address := start(t)
	taken := make(chan int)
	s.Handle("GET /endless", http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		total := 0
		for err := error(nil); err == nil; total += 4096 {
			_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(200 * time.Millisecond))
			_, err = w.Write(make([]byte, 4096))
		}
		taken <- total
	}))
	conn, err := net.Dial("tcp", address)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	_, _ = io.WriteString(conn, "GET /endless HTTP/1.1\r\nHost: localhost\r\n\r\n")
	if total := <-taken; total > 1<<20 {
		t.Errorf("the sockets took %d bytes", total)
	}
}
