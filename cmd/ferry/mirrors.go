package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"unicode"

	"github.com/spf13/cobra"

	"ferry/bridge/mirror"
)

func newMirrorsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "mirrors",
		Short: "Resend a mirror's dead letters, or forget a mirror",
		Long:  "Act on the mirrors of a running gateway. 'ferry status' shows them.",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	base := cmd.PersistentFlags().String("url", "http://127.0.0.1:8090", "the gateway's HTTP listener")
	cmd.AddCommand(&cobra.Command{
		Use:   "resend NAME",
		Short: "Send a mirror's dead letters upstream again",
		Long: `Send the records that upstream rejected again, once the cause is cured.
Those that an earlier resend delivered are left out. The exit status is 1 if
upstream still rejects any.`,
		Args: oneMirror,
		RunE: func(cmd *cobra.Command, args []string) error { return resendLetters(cmd, *base, args[0]) },
	}, &cobra.Command{
		Use:   "forget NAME",
		Short: "Stop keeping records for a mirror that has left the configuration",
		Long: `Stop keeping records for a mirror that has left the configuration.
Retention may then delete what it was still owed.`,
		Args: oneMirror,
		RunE: func(cmd *cobra.Command, args []string) error { return forgetMirror(cmd, *base, args[0]) },
	})
	return cmd
}

func oneMirror(_ *cobra.Command, args []string) error {
	if len(args) != 1 || args[0] == "" {
		return errors.New("name one mirror; 'ferry status' lists them")
	}
	return nil
}

func resendLetters(cmd *cobra.Command, base, name string) error {
	var result mirror.Resent
	if err := postToMirror(cmd, base, name, "resend", &result); err != nil {
		return err
	}
	fmt.Fprintf(cmd.OutOrStdout(), "Delivered %s.\n", counted(result.Delivered, "dead letter"))
	if result.Rejected > 0 {
		return fmt.Errorf("upstream still rejects %s: %q", counted(result.Rejected, "dead letter"), result.Reason)
	}
	return nil
}

func forgetMirror(cmd *cobra.Command, base, name string) error {
	var result mirror.Forgotten
	if err := postToMirror(cmd, base, name, "forget", &result); err != nil {
		return err
	}
	fmt.Fprintf(cmd.OutOrStdout(), "Forgot mirror %s, whose backlog was %d.\n", name, result.Backlog)
	return nil
}

func postToMirror(cmd *cobra.Command, base, name, action string, result any) error {
	if !strings.Contains(base, "://") {
		base = "http://" + base
	}
	target := strings.TrimRight(base, "/") + "/api/mirrors/" + url.PathEscape(name) + "/" + action
	request, err := http.NewRequestWithContext(cmd.Context(), http.MethodPost, target, nil)
	if err != nil {
		return fmt.Errorf("--url is not valid: %w", err)
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return fmt.Errorf("no gateway answered; check that it runs, and --url: %w", err)
	}
	defer response.Body.Close()
	body := io.LimitReader(response.Body, 4<<10)
	if response.StatusCode != http.StatusOK {
		text, _ := io.ReadAll(body)
		return errors.New(strings.Map(printableOnly, strings.TrimSpace(string(text))))
	}
	if err := json.NewDecoder(body).Decode(result); err != nil {
		return fmt.Errorf("the answer is not a gateway's; check --url: %w", err)
	}
	return nil
}

// printableOnly keeps what upstream said from steering the terminal.
func printableOnly(r rune) rune {
	if unicode.IsPrint(r) {
		return r
	}
	return ' '
}
