package main

import (
	"strings"
	"testing"

	"github.com/spf13/cobra"
)

func TestEveryCommandHasExamplesWithRealFlags(t *testing.T) {
	for commands := []*cobra.Command{newRootCommand()}; len(commands) > 0; commands = commands[1:] {
		cmd := commands[0]
		commands = append(commands, cmd.Commands()...)
		if !strings.Contains(cmd.Example, cmd.CommandPath()) {
			t.Errorf("%s has no example", cmd.CommandPath())
		}
		meant := cmd
		words := strings.Fields(cmd.Example)
		for i, word := range words {
			if word == "ferry" {
				meant, _, _ = cmd.Root().Find(words[i+1 : min(i+3, len(words))])
			} else if flag, is := strings.CutPrefix(word, "--"); is && meant.Flag(strings.Split(flag, "=")[0]) == nil {
				t.Errorf("an example of %s has the unknown flag %s", cmd.CommandPath(), word)
			}
		}
	}
}
