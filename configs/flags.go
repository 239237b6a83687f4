package configs

import "github.com/spf13/pflag"

const (
	configFlag   = "config"
	upstreamFlag = "upstream"
	// upstreamMirror is the name of the mirror that --upstream adds.
	upstreamMirror = "upstream"
)

// flagOf names the flag that overrides a key.
var flagOf = map[string]string{
	"data_dir":             "data-dir",
	"node.name":            "node-name",
	"memory_limit":         "memory-limit",
	"kafka.listen":         "kafka-listen",
	"mqtt.listen":          "mqtt-listen",
	"http.listen":          "http-listen",
	"auth.allow_anonymous": "allow-anonymous",
	"log.level":            "log-level",
	"log.format":           "log-format",
}

// AddFileFlag adds only --config, for a command that reads the configuration but runs no gateway.
func AddFileFlag(flags *pflag.FlagSet) {
	flags.StringP(configFlag, "c", "", "configuration `file`: YAML, TOML or JSON")
}

// AddFlags adds every flag that Load reads.
func AddFlags(flags *pflag.FlagSet) {
	AddFileFlag(flags)
	flags.StringArray(upstreamFlag, nil, "mirror every topic to the Kafka cluster at this `host:port`")
	flags.String("data-dir", "", "`folder` for the data (default ./data)")
	flags.String("node-name", "", "this gateway's `name` (default: the host name)")
	flags.String("memory-limit", "", "the `size` that memory stays within (default 64MiB)")
	flags.StringArray("kafka-listen", nil, "serve Kafka on this `address`; [] for none (default 127.0.0.1:9092)")
	flags.StringArray("mqtt-listen", nil, "serve MQTT on this `address`; [] for none (default 127.0.0.1:1883)")
	flags.StringArray("http-listen", nil, "serve health and status on this `address`; [] for none (default 127.0.0.1:8090)")
	flags.Bool("allow-anonymous", false, "allow listeners beyond loopback, open to anyone")
	flags.String("log-level", "", "`level`: debug, info, warn or error (default info)")
	flags.String("log-format", "", "`format`: text or json (default text)")
}
