package configs

const kafkaPort = "9092"

// Kafka configures the Kafka listener.
type Kafka struct {
	Listen           []Listener `mapstructure:"listen"`
	AutoCreateTopics bool       `mapstructure:"auto_create_topics"`
}

func defaultKafka() Kafka {
	return Kafka{Listen: []Listener{{URL: "tcp://127.0.0.1:" + kafkaPort}}, AutoCreateTopics: true}
}

func (k *Kafka) validate(r report) {
	protocol{port: kafkaPort, aliases: []string{"kafka", "plaintext"}, advertises: true}.validate(r.in("listen"), k.Listen)
}
