// Package admin is Ferry's HTTP interface: health, status, the page and operator commands.
package admin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"ferry/broker/auth"
)

const healthPath = "/healthz"

const (
	headerTimeout  = 5 * time.Second
	requestTimeout = 30 * time.Second
	idleTimeout    = time.Minute
	stopTimeout    = 2 * time.Second
	maxHeaderBytes = 16 << 10
	maxBodyBytes   = 64 << 10
)

// Server serves any number of listeners. Its methods are safe for concurrent use, also while it serves.
type Server struct {
	log         *slog.Logger
	users       *auth.Guard
	mux         *http.ServeMux
	connections connections
	ready       atomic.Bool
	serving     sync.WaitGroup

	mu       sync.Mutex
	sections map[string]func() any
	status   func(context.Context) (map[string]any, error)
	servers  []*http.Server
}

// New returns a server that is not ready and has no listener yet.
func New(log *slog.Logger, users *auth.Guard) *Server {
	s := &Server{log: log, users: users, mux: http.NewServeMux(), sections: map[string]func() any{}}
	s.mux.HandleFunc("GET "+healthPath, s.serveHealth)
	s.mux.HandleFunc("GET /api/status", s.serveStatus)
	s.mux.HandleFunc("GET /{$}", servePage)
	s.mux.HandleFunc("GET /page/{file}", servePage)
	s.status = func(context.Context) (map[string]any, error) { return s.Sections(), nil }
	return s
}

// AddStatus adds a section to /api/status. The function is called for each request, and its result sent as JSON.
func (s *Server) AddStatus(name string, section func() any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sections[name] = section
}

// Sections asks each part for its section of /api/status.
func (s *Server) Sections(except ...string) map[string]any {
	s.mu.Lock()
	sections := maps.Clone(s.sections)
	s.mu.Unlock()
	status := make(map[string]any, len(sections))
	for name, section := range sections {
		if !slices.Contains(except, name) {
			status[name] = section()
		}
	}
	return status
}

// SetStatus has /api/status answered by a function that adds to the Sections.
func (s *Server) SetStatus(status func(context.Context) (map[string]any, error)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.status = status
}

// Handle adds a route, with a pattern as http.ServeMux reads it. One that changes anything must not be
// a GET, since only the other methods are closed to web pages.
func (s *Server) Handle(pattern string, handler http.Handler) { s.mux.Handle(pattern, handler) }

// SetReady sets what /healthz answers.
func (s *Server) SetReady(ready bool) { s.ready.Store(ready) }

// Serve starts answering on the listener, which Close will close.
func (s *Server) Serve(listener net.Listener) {
	server := &http.Server{
		Handler:           guard(s.authenticate(s.mux), listener.Addr()),
		ReadHeaderTimeout: headerTimeout,
		ReadTimeout:       requestTimeout,
		WriteTimeout:      requestTimeout,
		IdleTimeout:       idleTimeout,
		MaxHeaderBytes:    maxHeaderBytes,
		ConnContext:       withConn,
		ConnState:         s.connections.track,
		// What net/http logs is caused by clients, who could otherwise fill the log.
		ErrorLog: slog.NewLogLogger(s.log.Handler(), slog.LevelDebug),
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.servers = append(s.servers, server)
	s.serving.Go(func() {
		if err := server.Serve(meteredListener{listener, s.users.TLS()}); !errors.Is(err, http.ErrServerClosed) {
			s.log.Error("the HTTP listener stopped", "address", listener.Addr().String(), "error", err)
		}
	})
}

// Close lets running requests finish for a moment, then closes every listener and connection.
func (s *Server) Close() {
	s.SetReady(false)
	s.mu.Lock()
	servers := s.servers
	s.mu.Unlock()
	s.connections.closeWaiting()
	ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
	defer cancel()
	for _, server := range servers {
		if server.Shutdown(ctx) != nil {
			_ = server.Close()
		}
	}
	s.serving.Wait()
}

func (s *Server) serveHealth(w http.ResponseWriter, _ *http.Request) {
	if !s.ready.Load() {
		http.Error(w, "starting or stopping", http.StatusServiceUnavailable)
		return
	}
	_, _ = io.WriteString(w, "ok\n")
}

func (s *Server) serveStatus(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	collect := s.status
	s.mu.Unlock()
	sections, err := collect(r.Context())
	if err != nil {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return
	}
	status := make(map[string]json.RawMessage, len(sections))
	for name, section := range sections {
		status[name] = encodeSection(section)
	}
	WriteJSON(w, status)
}

// encodeSection keeps one section that cannot be encoded from hiding all the others.
func encodeSection(section any) json.RawMessage {
	encoded, err := json.Marshal(section)
	if err != nil {
		encoded, _ = json.Marshal(map[string]string{"error": fmt.Sprint(err)})
	}
	return encoded
}
