package mirror

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"ferry/storage/state"
)

var errUnknownMirror = errors.New("there is no such mirror")

// Forgotten is the result of forgetting a mirror.
type Forgotten struct {
	Backlog int64 `json:"backlog"` // what it was still owed
}

// Handler serves the operator's commands. A result is JSON, and an error is plain text.
//
//	POST /api/mirrors/{name}/forget   Forgotten
//	POST /api/mirrors/{name}/resend   Resent
func (s *Set) Handler() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("POST /api/mirrors/{name}/forget", command(s.forget))
	mux.Handle("POST /api/mirrors/{name}/resend", command(s.resend))
	return mux
}

func command[Result any](run func(ctx context.Context, name string) (Result, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).SetWriteDeadline(time.Time{}) // a resend takes as long as the link does
		result, err := run(r.Context(), r.PathValue("name"))
		switch {
		case errors.Is(err, errUnknownMirror):
			http.Error(w, err.Error(), http.StatusNotFound)
		case err != nil:
			http.Error(w, err.Error(), http.StatusConflict)
		default:
			w.Header().Set("Content-Type", "application/json")
			_ = json.NewEncoder(w).Encode(result)
		}
	}
}

// resend sends a mirror's dead letters upstream again, except those that an earlier call delivered.
func (s *Set) resend(ctx context.Context, name string) (Resent, error) {
	m := named(s.running(), name)
	if m == nil {
		return Resent{}, fmt.Errorf("%w in the configuration: %q", errUnknownMirror, name)
	}
	result, err := m.resend(ctx)
	if err != nil {
		err = fmt.Errorf("the resend stopped with %d delivered: %w", result.Delivered, err)
	}
	return result, err
}

// forget stops keeping records for a mirror that has left the configuration.
func (s *Set) forget(ctx context.Context, name string) (Forgotten, error) {
	s.changing.Lock()
	defer s.changing.Unlock()
	hold := s.broker.Hold(name)
	if hold == nil {
		return Forgotten{}, fmt.Errorf("%w: %q", errUnknownMirror, name)
	}
	if !hold.Orphaned() {
		return Forgotten{}, fmt.Errorf("mirror %q is still in the configuration; remove it there and reload first", name)
	}
	var ops []state.Op
	err := s.broker.State().Scan(statePrefix(name), func(key string, _ []byte) error {
		ops = append(ops, state.Op{Key: key})
		return nil
	})
	if err != nil {
		return Forgotten{}, err
	}
	for some := range slices.Chunk(ops, 256) {
		if _, err := s.broker.State().Write(ctx, some...); err != nil {
			return Forgotten{}, err
		}
	}
	result := Forgotten{Backlog: orphanStatus(s.broker, hold).Backlog}
	if err := s.forgetShared(ctx, hold); err != nil {
		return Forgotten{}, err
	}
	return result, s.broker.ForgetHold(ctx, name)
}
