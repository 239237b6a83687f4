package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"

	"github.com/spf13/cobra"

	"ferry/bridge/mirror"
)

func newMirrorsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "mirrors",
		Short:   "Resend a mirror's dead letters, or forget a mirror",
		Long:    "Act on the mirrors of a running gateway. 'ferry status' shows them.",
		Example: "  ferry mirrors resend central\n  ferry mirrors forget old-centre",
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	gateway := new(gatewayClient)
	gateway.addFlags(cmd.PersistentFlags())
	cmd.AddCommand(&cobra.Command{
		Use:   "resend NAME",
		Short: "Send a mirror's dead letters upstream again",
		Long: `Send the records that upstream rejected again, once the cause is cured.
Those that an earlier resend delivered are left out. The exit status is 1 if
upstream still rejects any.`,
		Example: "  ferry mirrors resend central",
		Args:    oneMirror,
		RunE:    func(cmd *cobra.Command, args []string) error { return resendLetters(cmd, gateway, args[0]) },
	}, &cobra.Command{
		Use:   "forget NAME",
		Short: "Stop keeping records for a mirror that has left the configuration",
		Long: `Stop keeping records for a mirror that has left the configuration.
Retention may then delete what it was still owed.`,
		Example: "  ferry mirrors forget old-centre",
		Args:    oneMirror,
		RunE:    func(cmd *cobra.Command, args []string) error { return forgetMirror(cmd, gateway, args[0]) },
	})
	return cmd
}

func oneMirror(_ *cobra.Command, args []string) error {
	if len(args) != 1 || args[0] == "" {
		return errors.New("name one mirror; 'ferry status' lists them")
	}
	return nil
}

func resendLetters(cmd *cobra.Command, gateway *gatewayClient, name string) error {
	var result mirror.Resent
	if err := postToMirror(cmd, gateway, name, "resend", &result); err != nil {
		return err
	}
	fmt.Fprintf(cmd.OutOrStdout(), "Delivered %s.\n", counted(result.Delivered, "dead letter"))
	if result.Rejected > 0 {
		return fmt.Errorf("upstream still rejects %s: %q", counted(result.Rejected, "dead letter"), result.Reason)
	}
	return nil
}

func forgetMirror(cmd *cobra.Command, gateway *gatewayClient, name string) error {
	var result mirror.Forgotten
	if err := postToMirror(cmd, gateway, name, "forget", &result); err != nil {
		return err
	}
	fmt.Fprintf(cmd.OutOrStdout(), "Forgot mirror %s, whose backlog was %d.\n", name, result.Backlog)
	return nil
}

func postToMirror(cmd *cobra.Command, gateway *gatewayClient, name, action string, result any) error {
	body, err := gateway.call(cmd.Context(), http.MethodPost, "/api/mirrors/"+url.PathEscape(name)+"/"+action)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(body, result); err != nil {
		return fmt.Errorf("the answer is not a gateway's; check --url: %w", err)
	}
	return nil
}
