package configs

import (
	"path"
	"strings"
	"unicode"
	"unicode/utf8"
)

const (
	// Anonymous is the user whose permissions strangers get.
	Anonymous = "anonymous"
	// UserPlaceholder stands for the user's name in a permission.
	UserPlaceholder = "{user}"

	// MaxPassword is the length of the longest password, in bytes.
	MaxPassword = 1024

	maxUserName = 128
)

// Auth says who may connect to Ferry's listeners, and what each may do.
type Auth struct {
	AllowAnonymous bool   `mapstructure:"allow_anonymous"`
	Users          []User `mapstructure:"users"`
}

// User is one entry of the list that serves Kafka, MQTT and HTTP alike.
type User struct {
	Name         string `mapstructure:"name"`
	Password     string `mapstructure:"password" ferry:"secret"`
	PasswordFile string `mapstructure:"password_file" ferry:"path"`
	PasswordHash string `mapstructure:"password_hash" ferry:"secret"`
	Allow        *Allow `mapstructure:"allow"` // nil: everything
}

// Allow is what a user may do. Whatever it omits is denied.
type Allow struct {
	MQTT    MQTTAllow  `mapstructure:"mqtt"`
	Kafka   KafkaAllow `mapstructure:"kafka"`
	Admin   bool       `mapstructure:"admin"`
	Monitor bool       `mapstructure:"monitor"`
}

// MQTTAllow holds topic filters.
type MQTTAllow struct {
	Publish   []string `mapstructure:"publish"`
	Subscribe []string `mapstructure:"subscribe"`
}

// KafkaAllow holds globs of topics and of groups.
type KafkaAllow struct {
	Write  []string `mapstructure:"write"`
	Read   []string `mapstructure:"read"`
	Groups []string `mapstructure:"groups"`
}

// Exposes reports whether the listener would be open to the network without the operator having said so.
func (a Auth) Exposes(l Listener) bool {
	return !a.AllowAnonymous && len(a.Users) == 0 && !l.Loopback()
}

// validateExposure refuses to open a listener to the network unless the operator said who is welcome.
func (a Auth) validateExposure(r report, l Listener) {
	if a.Exposes(l) {
		r.add("", l.URL, "lets anyone on the network read and write without a password; add auth.users, "+
			"listen on 127.0.0.1, or set auth.allow_anonymous to true (--allow-anonymous) if the network is trusted")
	}
}

func (a *Auth) validate(r report, clientCertificates bool) {
	seen := names{}
	for i := range a.Users {
		user, entry := &a.Users[i], r.in("users").at(i)
		// These would widen a permission that has the name in it, or split it in HTTP.
		if user.Name == "" || len(user.Name) > maxUserName || !utf8.ValidString(user.Name) ||
			strings.ContainsAny(user.Name, `/+#*?[\:`) || strings.ContainsFunc(user.Name, unicode.IsControl) {
			entry.add("name", user.Name, `must be 1 to %d bytes, without control characters or any of / + # * ? [ \ :`, maxUserName)
		} else {
			seen.checkUnique(entry, user.Name)
		}
		user.validateCredentials(entry, clientCertificates)
		if user.Name == Anonymous && !a.AllowAnonymous {
			entry.add("name", user.Name, "is what strangers may do, but they are not let in; set auth.allow_anonymous to true, or remove this user")
		}
		if user.Allow != nil {
			user.Allow.validate(entry.in("allow"))
		}
	}
	if a.AllowAnonymous && len(a.Users) > 0 && !seen[Anonymous] {
		r.add("allow_anonymous", true, "lets strangers do what the user %q may, and there is no such user; add one, or set this to false", Anonymous)
	}
}

func (u *User) validateCredentials(r report, clientCertificates bool) {
	given := u.Password != "" || u.PasswordFile != ""
	resolvePassword(r, &u.Password, &u.PasswordFile)
	switch {
	case given && u.PasswordHash != "":
		r.add("password_hash", nil, "is given together with a password; keep one of them")
	case len(u.Password) > MaxPassword:
		r.add("password", nil, "is longer than %d bytes", MaxPassword)
	case u.Name == Anonymous && (given || u.PasswordHash != ""):
		r.add("name", u.Name, "stands for strangers, who give no password; remove the password, or choose another name")
	case u.Name != Anonymous && !given && u.PasswordHash == "" && !clientCertificates:
		r.add("", nil, "could never sign in; give a password, password_file or password_hash, or set tls.client_ca_file")
	}
}

func (a *Allow) validate(r report) {
	for _, list := range []struct {
		key      string
		patterns []string
		valid    func(string) bool
		form     string
	}{
		{"mqtt.publish", a.MQTT.Publish, validAllowedFilter, filterForm},
		{"mqtt.subscribe", a.MQTT.Subscribe, validAllowedFilter, filterForm},
		{"kafka.write", a.Kafka.Write, validAllowedGlob, globForm},
		{"kafka.read", a.Kafka.Read, validAllowedGlob, globForm},
		{"kafka.groups", a.Kafka.Groups, validAllowedGlob, globForm},
	} {
		for i, pattern := range list.patterns {
			switch plain := strings.ReplaceAll(pattern, UserPlaceholder, "u"); {
			case strings.ContainsAny(plain, "{}"):
				r.in(list.key).at(i).add("", pattern, "has an unknown placeholder; the only one is %s", UserPlaceholder)
			case plain == "" || !list.valid(plain):
				r.in(list.key).at(i).add("", pattern, "is not %s", list.form)
			}
		}
	}
}

const (
	filterForm = "an MQTT topic filter; + stands for one whole level, and # for all the rest"
	globForm   = "a glob such as telemetry* or *"
)

func validAllowedFilter(filter string) bool {
	levels := strings.Split(filter, "/")
	for i, level := range levels {
		if strings.ContainsAny(level, "+#") && level != "+" && (level != "#" || i != len(levels)-1) {
			return false
		}
	}
	return true
}

func validAllowedGlob(glob string) bool {
	_, err := path.Match(glob, "")
	return err == nil
}
