package configs

const httpPort = "8090"

// HTTP configures the listener for health and status.
type HTTP struct {
	Listen []Listener `mapstructure:"listen"`
}

func defaultHTTP() HTTP {
	return HTTP{Listen: []Listener{{URL: "tcp://127.0.0.1:" + httpPort}}}
}

func (h *HTTP) validate(r report) {
	protocol{port: httpPort, aliases: []string{"http"}, secure: []string{"https"}}.validate(r.in("listen"), h.Listen)
}
