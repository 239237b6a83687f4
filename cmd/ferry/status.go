package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"
	"unicode/utf16"

	"github.com/spf13/cobra"
)

const (
	statusTimeout  = 10 * time.Second
	maxStatusBytes = 16 << 20
)

func newStatusCommand() *cobra.Command {
	var address string
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show a running gateway's backlog, links and disk",
		Long: `Show a running gateway's backlog, links, disk and memory, and what it has
dropped, refused, left unrouted or deduplicated since it started.`,
		Example: `  ferry status
  ferry status --url gw-7.local:8090
  ferry status --json | jq '.mirrors[].backlog'`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			body, err := fetchStatus(cmd.Context(), address)
			if err != nil {
				return err
			}
			var status statusReport
			if err := json.Unmarshal(body, &status); status.Process.Version == "" || err != nil && !asJSON {
				return fmt.Errorf("%q did not answer with a status that this Ferry can read; give the gateway's http.listen address with --url", address)
			}
			if asJSON {
				return writeStatusJSON(cmd.OutOrStdout(), body)
			}
			_, err = io.WriteString(cmd.OutOrStdout(), status.text())
			return err
		},
	}
	cmd.Flags().StringVar(&address, "url", "http://127.0.0.1:8090", "the gateway's HTTP `address`")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print every figure, as JSON")
	return cmd
}

func fetchStatus(ctx context.Context, address string) ([]byte, error) {
	full := strings.Replace(address, "tcp://", "http://", 1) // as http.listen has it
	if !strings.Contains(full, "://") {
		full = "http://" + full
	}
	full = strings.TrimSuffix(strings.TrimRight(full, "/"), "/api/status") + "/api/status"
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, full, nil)
	if err != nil {
		return nil, fmt.Errorf("--url: %q is not an address; write host:port", address)
	}
	request.Close = true
	response, err := (&http.Client{Timeout: statusTimeout}).Do(request)
	if failure, ok := errors.AsType[*url.Error](err); ok {
		return nil, fmt.Errorf("no gateway answers at %q (%w); start one with 'ferry serve', or give its http.listen address with --url", address, failure.Err)
	}
	defer response.Body.Close()
	body, err := io.ReadAll(io.LimitReader(response.Body, maxStatusBytes))
	if err != nil {
		return nil, fmt.Errorf("reading the status from %q: %w", address, err)
	}
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%q answered with HTTP status %d: %.200q", address, response.StatusCode, bytes.TrimSpace(body))
	}
	return body, nil
}

// writeStatusJSON also escapes the characters that JSON allows but a terminal may act on.
func writeStatusJSON(out io.Writer, body []byte) error {
	var indented, escaped bytes.Buffer
	if err := json.Indent(&indented, bytes.TrimSpace(body), "", "  "); err != nil {
		return err
	}
	for _, r := range indented.String() + "\n" {
		if r == '\n' || strconv.IsPrint(r) {
			escaped.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&escaped, `\u%04x`, unit)
		}
	}
	_, err := escaped.WriteTo(out)
	return err
}
