// Command golang drives sarama, kafka-go and franz-go. Its first argument names the client, and
// drivers_test.go describes the rest. It is a module apart to keep these clients out of Ferry's.
package main

import (
	"bufio"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"log"
	"os"
	"strings"
	"time"
)

const (
	sessionTimeout = 6 * time.Second
	heartbeat      = 500 * time.Millisecond
	commitInterval = 200 * time.Millisecond
)

var mechanism, username, password = os.Getenv("SASL_MECHANISM"), os.Getenv("SASL_USERNAME"), os.Getenv("SASL_PASSWORD")

// trust returns nil for a broker without TLS.
func trust() *tls.Config {
	if mechanism == "" {
		return nil
	}
	pem, err := os.ReadFile(os.Getenv("CA_FILE"))
	if err != nil {
		log.Fatal(err)
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(pem)
	return &tls.Config{RootCAs: roots}
}

type record struct{ key, value []byte }

type driver struct {
	produce func(broker, topic, codec string, records []record) error
	consume func(broker, topic, group string) error
}

var drivers = map[string]driver{
	"sarama":   {saramaProduce, saramaConsume},
	"kafka-go": {kafkaGoProduce, kafkaGoConsume},
	"franz-go": {franzProduce, franzConsume},
}

func main() {
	client, command, broker, topic := drivers[os.Args[1]], os.Args[2], os.Args[3], os.Args[4]
	if command == "consume" {
		log.Fatal(client.consume(broker, topic, os.Args[5]))
	}
	for codec, records := range readInput() {
		if err := client.produce(broker, topic, codec, records); err != nil {
			log.Fatalf("%s: %v", codec, err)
		}
	}
}

func readInput() map[string][]record {
	byCodec := map[string][]record{}
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		fields := strings.Fields(lines.Text())
		byCodec[fields[0]] = append(byCodec[fields[0]], record{[]byte(fields[1]), []byte(fields[2])})
	}
	return byCodec
}

func show(partition int32, offset int64, key, value []byte) {
	fmt.Printf("%d %d %s %s\n", partition, offset, key, value)
}
