package configs

import (
	"net/http/httptest"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/pflag"
)

func readText(t *testing.T, name string) string {
	t.Helper()
	data, err := os.ReadFile(name)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// referenceKeys lists the keys as the reference names them. The keys of a type that is used in several
// places are described once, under the place given here.
func referenceKeys(prefix string, t reflect.Type) []string {
	shared := map[reflect.Type]string{reflect.TypeFor[Listener](): "kafka.listen", reflect.TypeFor[ClientTLS](): "mirrors[].tls"}
	var found []string
	for _, k := range keysOf(t) {
		name, inner, separator := prefix+k.name, k.typ, "."
		if strings.HasPrefix(name, "topic_defaults.") {
			name = "topic_defaults"
		}
		found = append(found, name)
		if inner.Kind() == reflect.Slice {
			separator = "[]."
		}
		if inner.Kind() == reflect.Slice || inner.Kind() == reflect.Pointer {
			inner = inner.Elem()
		}
		if home, ok := shared[inner]; inner.Kind() == reflect.Struct && (!ok || home == name) {
			found = append(found, referenceKeys(name+separator, inner)...)
		}
	}
	return found
}

func TestTheReferenceHasEveryKeyAndFlagAndNoOther(t *testing.T) {
	reference := readText(t, "../docs/configuration.md")
	want := referenceKeys("", reflect.TypeFor[Config]())
	flags := pflag.NewFlagSet("test", pflag.ContinueOnError)
	AddFlags(flags)
	flags.VisitAll(func(f *pflag.Flag) { want = append(want, "--"+f.Name) })
	var documented []string
	for _, row := range regexp.MustCompile("(?m)^\\| `([^` ]+)").FindAllStringSubmatch(reference, -1) {
		documented = append(documented, row[1])
		if !slices.Contains(want, row[1]) {
			t.Errorf("docs/configuration.md describes %s, which does not exist", row[1])
		}
	}
	for _, name := range want {
		if !slices.Contains(documented, name) {
			t.Errorf("docs/configuration.md has no row for %s", name)
		}
	}
}

func TestTheReferenceGivesTheRealDefaults(t *testing.T) {
	rows := regexp.MustCompile("(?m)^\\| `([a-z_.]+)` \\| `([^`]+)` \\|").FindAllStringSubmatch(readText(t, "../docs/configuration.md"), -1)
	var file strings.Builder
	for _, row := range rows {
		file.WriteString(row[1] + ": " + row[2] + "\n")
	}
	got := mustLoad(t, "f.yaml", file.String())
	got.DataDir = "./" + got.DataDir
	expectEqual(t, file.String(), got, Default())
}

func TestTheExamplesLoad(t *testing.T) {
	example, reference := readText(t, "ferry.yaml"), readText(t, "../docs/configuration.md")
	want := Default()
	want.DataDir = "data"
	expectEqual(t, "as shipped", mustLoad(t, "f.yaml", example), want)

	server := httptest.NewTLSServer(nil)
	server.Close()
	writeKeyPair(t, server, "gw.crt", "gw.key")
	writeFile(t, "devices-ca.crt", readText(t, "gw.crt"))
	writeFile(t, "operator.password", "one")
	writeFile(t, "line1.password", "two")
	writeFile(t, "f.yaml", regexp.MustCompile(`(?m)^#([a-z]|  )`).ReplaceAllString(example, "$1"))
	uncommented, err := loadArgs(t, "--config", "f.yaml")
	if err != nil {
		t.Fatal(err)
	}
	if uncommented.TLS.CertFile == "" || len(uncommented.Auth.Users) == 0 ||
		len(uncommented.Mirrors) == 0 || len(uncommented.Routes) == 0 || len(uncommented.MQTT.Sources) == 0 {
		t.Errorf("the commented blocks were not read: %+v", uncommented)
	}
	for _, block := range regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllStringSubmatch(reference, -1) {
		mustLoad(t, "f.yaml", block[1])
	}
}
