package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"time"
	"unicode/utf16"

	"github.com/spf13/cobra"
)

const statusTimeout = 10 * time.Second

func newStatusCommand() *cobra.Command {
	var gateway gatewayClient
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
			ctx, cancel := context.WithTimeout(cmd.Context(), statusTimeout)
			defer cancel()
			body, err := gateway.call(ctx, http.MethodGet, "/api/status")
			if err != nil {
				return err
			}
			var status statusReport
			if err := json.Unmarshal(body, &status); status.Process.Version == "" || err != nil && !asJSON {
				return fmt.Errorf("%q did not answer with a status that this Ferry can read; give the gateway's http.listen address with --url", gateway.shown())
			}
			if asJSON {
				return writeStatusJSON(cmd.OutOrStdout(), body)
			}
			_, err = io.WriteString(cmd.OutOrStdout(), status.text())
			return err
		},
	}
	gateway.addFlags(cmd.Flags())
	cmd.Flags().BoolVar(&asJSON, "json", false, "print every figure, as JSON")
	return cmd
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
