package auth

import (
	"path"
	"slices"
	"strings"

	"ferry/configs"
)

// Identity is a client that has been let in. Each question goes by the user
// list of that moment, so a user who has been removed may do nothing.
type Identity struct {
	guard *Guard
	name  string
}

// rules are one user's permissions, with the name filled in.
type rules struct {
	everything bool
	configs.Allow
}

var (
	allowAll  = &rules{everything: true}
	allowNone = &rules{}
)

func newRules(entry configs.User) *rules {
	if entry.Allow == nil {
		return allowAll
	}
	r := &rules{Allow: *entry.Allow}
	for _, list := range []*[]string{&r.MQTT.Publish, &r.MQTT.Subscribe, &r.Kafka.Write, &r.Kafka.Read, &r.Kafka.Groups} {
		*list = slices.Clone(*list)
		for i, pattern := range *list {
			(*list)[i] = strings.ReplaceAll(pattern, configs.UserPlaceholder, entry.Name)
		}
	}
	return r
}

func (id *Identity) rules() *rules {
	r := id.guard.roster.Load()
	if len(r.users) == 0 {
		return allowAll
	}
	if u := r.users[id.name]; u != nil {
		return u.rules
	}
	return allowNone
}

// Name returns the user's name, which for a stranger is "anonymous".
func (id *Identity) Name() string { return id.name }

// Exists reports whether the user is still in the list. With no users, everyone is.
func (id *Identity) Exists() bool { return id.rules() != allowNone }

// Admin reports whether the user may manage topics and settings, and use the HTTP interface.
func (id *Identity) Admin() bool {
	r := id.rules()
	return r.everything || r.Admin
}

// Monitor reports whether the user may read the status, the metrics and the page.
func (id *Identity) Monitor() bool { return id.Admin() || id.rules().Monitor }

// MayPublish reports whether the user may publish to an MQTT topic, or leave a will for it.
func (id *Identity) MayPublish(topic []byte) bool {
	r := id.rules()
	return r.everything || anyCovers(r.MQTT.Publish, topic)
}

// MaySubscribe reports whether the user may see every topic that an MQTT filter
// matches. Given a topic, it says whether the user may be sent its messages.
func (id *Identity) MaySubscribe(filter string) bool {
	r := id.rules()
	return r.everything || anyCovers(r.MQTT.Subscribe, filter)
}

// MayWrite reports whether the user may produce to a Kafka topic.
func (id *Identity) MayWrite(topic string) bool {
	r := id.rules()
	return r.everything || anyMatches(r.Kafka.Write, topic)
}

// MayWriteAny reports whether there is any topic that the user may produce to.
func (id *Identity) MayWriteAny() bool {
	r := id.rules()
	return r.everything || len(r.Kafka.Write) > 0
}

// MayRead reports whether the user may consume a Kafka topic.
func (id *Identity) MayRead(topic string) bool {
	r := id.rules()
	return r.everything || anyMatches(r.Kafka.Read, topic)
}

// MayDescribe reports whether the user may know of a Kafka topic.
func (id *Identity) MayDescribe(topic string) bool {
	return id.Admin() || id.MayRead(topic) || id.MayWrite(topic)
}

// MayUseGroup reports whether the user may join a consumer group and commit for it.
func (id *Identity) MayUseGroup(group string) bool {
	r := id.rules()
	return r.everything || anyMatches(r.Kafka.Groups, group)
}

// Denied counts and logs that the user was refused an action, such as "publish", on a name.
func (id *Identity) Denied(action, name string) {
	g := id.guard
	g.denials.Add(1)
	g.warn("a user was denied", "user", id.name, "action", action, "name", name[:min(len(name), 256)], "denials_so_far", g.denials.Load())
}

func anyMatches(globs []string, name string) bool {
	// A group's name may hold slashes, which path.Match would not let * cross.
	name = strings.ReplaceAll(name, "/", "\x00")
	return slices.ContainsFunc(globs, func(glob string) bool {
		matched, _ := path.Match(strings.ReplaceAll(glob, "/", "\x00"), name) // the configuration has checked the glob
		return matched
	})
}

func anyCovers[T string | []byte](allowed []string, filter T) bool {
	for _, a := range allowed {
		if covers(a, filter) {
			return true
		}
	}
	return false
}

// covers reports whether allowed matches every topic that filter does. A topic
// is a filter that matches only itself.
func covers[T string | []byte](allowed string, filter T) bool {
	if len(filter) > 0 && filter[0] == '$' && !strings.HasPrefix(allowed, "$") {
		return false // a leading wildcard does not reach such topics
	}
	for {
		want, rest, more := strings.Cut(allowed, "/")
		end := 0
		for end < len(filter) && filter[end] != '/' {
			end++
		}
		level := filter[:end]
		switch {
		case want == "#":
			return true
		case string(level) == "#", want != "+" && want != string(level):
			return false
		case end == len(filter):
			return !more || rest == "#"
		case !more:
			return false
		}
		allowed, filter = rest, filter[end+1:]
	}
}
