//go:build interop

package clients

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"syscall"
	"testing"

	paho "github.com/eclipse/paho.mqtt.golang"
	"github.com/eclipse/paho.mqtt.golang/packets"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/sasl/plain"

	"ferry/test/peers"
)

var errRefused = errors.New("refused")

// visit is one attempt to use a listener. An empty user sends no credentials.
type visit struct {
	scheme, addr   string
	tls            *tls.Config
	user, password string
}

func TestEveryListenerDemandsCredentials(t *testing.T) {
	t.Parallel()
	f := startSecuredFerry(t)
	protocols := map[string]func(visit, context.Context) error{"kafka": visit.kafka, "mqtt": visit.mqtt, "http": visit.http}
	ctx, cancel := context.WithTimeout(t.Context(), peers.Patience)
	defer cancel()
	var visits sync.WaitGroup // side by side, since Ferry takes a second over each wrong password
	for listener, addr := range f.listeners {
		protocol, scheme, _ := strings.Cut(listener, " ")
		for _, attempt := range []struct {
			name, user, password string
			want                 error
		}{
			{"right password", user, password, nil},
			{"wrong password", user, wrongPassword, errRefused},
			{"unknown user", "line2", password, errRefused},
			{"no credentials", "", "", errRefused},
		} {
			v := visit{scheme, addr, f.authority.Client(""), attempt.user, attempt.password}
			visits.Go(func() {
				if err := protocols[protocol](v, ctx); !errors.Is(err, attempt.want) {
					t.Errorf("%s, %s: got %v, want %v", listener, attempt.name, err, attempt.want)
				}
			})
		}
	}
	visits.Wait()
}

func (v visit) kafka(ctx context.Context) error {
	options := []kgo.Opt{kgo.SeedBrokers(v.addr), kgo.RequestRetries(0)}
	if v.scheme == "tls" {
		options = append(options, kgo.DialTLSConfig(v.tls))
	}
	if v.user != "" {
		options = append(options, kgo.SASL(plain.Auth{User: v.user, Pass: v.password}.AsMechanism()))
	}
	client, err := kgo.NewClient(options...)
	if err != nil {
		return err
	}
	defer client.Close()
	_, err = kmsg.NewPtrMetadataRequest().RequestWith(ctx, client.SeedBrokers()[0])
	// Like Kafka, Ferry hangs up on a client that skips SASL.
	hungUp := errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET)
	if errors.Is(err, kerr.SaslAuthenticationFailed) || v.user == "" && hungUp {
		return errRefused
	}
	return err
}

func (v visit) mqtt(context.Context) error {
	client := paho.NewClient(paho.NewClientOptions().AddBroker(v.scheme + "://" + v.addr).SetTLSConfig(v.tls).
		SetProtocolVersion(4).SetUsername(v.user).SetPassword(v.password))
	token := client.Connect()
	token.Wait()
	switch err := token.Error(); {
	case errors.Is(err, packets.ErrorRefusedBadUsernameOrPassword), errors.Is(err, packets.ErrorRefusedNotAuthorised):
		return errRefused
	case err != nil:
		return err
	}
	client.Disconnect(100)
	return nil
}

func (v visit) http(ctx context.Context) error {
	scheme := map[string]string{"tcp": "http", "tls": "https"}[v.scheme]
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, scheme+"://"+v.addr+"/api/status", nil)
	if err != nil {
		return err
	}
	if v.user != "" {
		request.SetBasicAuth(v.user, v.password)
	}
	response, err := (&http.Transport{TLSClientConfig: v.tls, DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	switch response.StatusCode {
	case http.StatusOK:
		return nil
	case http.StatusUnauthorized:
		return errRefused
	}
	return fmt.Errorf("the status is %s", response.Status)
}
