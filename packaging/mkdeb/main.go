// Command mkdeb reads an nfpm configuration and writes its Debian package to standard output.
// It stands in for nfpm's own command, which would also compile every other package format.
package main

import (
	"fmt"
	"os"

	"github.com/goreleaser/nfpm/v2"
	"github.com/goreleaser/nfpm/v2/deb"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "mkdeb:", err)
		os.Exit(1)
	}
}

func run() error {
	config, err := nfpm.Parse(os.Stdin)
	if err != nil {
		return err
	}
	info, err := config.Get("deb")
	if err != nil {
		return err
	}
	return deb.Default.Package(nfpm.WithDefaults(info), os.Stdout)
}
