package configs

// Auth says who may connect to Ferry's listeners.
type Auth struct {
	AllowAnonymous bool `mapstructure:"allow_anonymous"`
}

// validateExposure refuses to open a listener to the network unless the operator said that strangers are welcome.
func (a Auth) validateExposure(r report, l Listener) {
	if !a.AllowAnonymous && !l.Loopback() {
		r.add("", l.URL, "lets anyone on the network read and write without a password; "+
			"listen on 127.0.0.1, or set auth.allow_anonymous to true (--allow-anonymous) if the network is trusted")
	}
}
