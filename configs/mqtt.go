package configs

const mqttPort = "1883"

// MQTT configures the built-in MQTT listener and the brokers that Ferry subscribes to.
type MQTT struct {
	Listen  []Listener `mapstructure:"listen"`
	Sources []Source   `mapstructure:"sources"`
}

func defaultMQTT() MQTT {
	return MQTT{Listen: []Listener{{URL: "tcp://127.0.0.1:" + mqttPort}}}
}

func (m *MQTT) validate(r report) {
	listeners := protocol{port: mqttPort, aliases: []string{"mqtt"}, secure: []string{"mqtts", "wss"}, webSockets: true}
	listeners.validate(r.in("listen"), m.Listen)
	validateSources(r.in("sources"), m.Sources)
}
