// Command ferry is a Kafka-compatible broker and MQTT gateway for small machines.
package main

import (
	"context"
	"os"
)

func main() {
	os.Exit(run(context.Background(), os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}
