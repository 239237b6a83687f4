package configs

import (
	"os"
	"reflect"
	"strings"
	"testing"
	"unicode"
)

// FuzzLoader reads its input as a size, a duration, an address and a file of each format.
func FuzzLoader(f *testing.F) {
	for _, seed := range []string{cleanYAML, casualYAML, cleanTOML, cleanJSON, asUTF16("node: {id: 1}"), "1.5 GiB/s", "1d 12h30m", "WS://[::1]:80/a"} {
		f.Add(seed)
	}
	example, err := os.ReadFile("ferry.yaml")
	if err != nil {
		f.Fatal(err)
	}
	f.Add(strings.ReplaceAll(strings.ReplaceAll(string(example), "\n# ", "\n "), "\n#", "\n"))
	f.Add(`{auth: {users: [{name: u, password: p, allow: {mqtt: {publish: "a/#"}}}]}, mqtt: {sources: [{name: s, url: "ws://h/p"}]}}`)
	f.Fuzz(func(t *testing.T, text string) {
		checkValuesReadBack(t, text)
		for _, name := range []string{"f.yaml", "f.toml", "f.json"} {
			checkFile(t, name, text)
		}
	})
}

func checkValuesReadBack(t *testing.T, text string) {
	if size, err := parseSize(text, []string{"s"}); err == nil {
		if again, err := parseSize(size.String(), nil); again != size || err != nil {
			t.Errorf("the size %v reads back as %v, %v", size, again, err)
		}
	}
	if duration, err := parseDuration(text); err == nil && duration < 0 {
		t.Errorf("the duration overflowed to %v", duration)
	}
	if a, err := parseAddress(text); err == nil && a.port != "" {
		if again, err := parseAddress(a.String()); again != a || err != nil {
			t.Errorf("the address %#v reads back as %#v, %v", a, again, err)
		}
	}
}

// checkFile wants messages that are safe to print, and a valid configuration to stay valid in its full form.
func checkFile(t *testing.T, name, text string) {
	file, err := newDocument(name, []byte(text))
	var root *node
	if err == nil {
		root, err = file.parse()
	}
	if err != nil {
		checkPrintable(t, err)
		return
	}
	config, d := Default(), decoder{origins: map[string]string{}}
	d.decode("", root, reflect.ValueOf(config).Elem(), "")
	forgetFiles(reflect.ValueOf(config))
	config.DataDir = "data"
	config.validate(report{problems: &d.problems})
	for _, p := range d.problems {
		checkPrintable(t, p)
	}
	if len(d.problems) == 0 {
		if config.validate(report{problems: &d.problems}); len(d.problems) > 0 {
			t.Errorf("valid only once: %v", d.problems)
		}
	}
}

func checkPrintable(t *testing.T, err error) {
	if strings.ContainsFunc(err.Error(), unicode.IsControl) {
		t.Errorf("control character in %q", err.Error())
	}
}

// forgetFiles empties every path, so that validation opens no file whose name the fuzzer made up.
func forgetFiles(v reflect.Value) {
	switch v.Kind() {
	case reflect.Pointer:
		forgetFiles(v.Elem())
	case reflect.Slice:
		for i := range v.Len() {
			forgetFiles(v.Index(i))
		}
	case reflect.Struct:
		for f, value := range v.Fields() {
			if f.Tag.Get("ferry") == "path" {
				value.SetZero()
			}
			forgetFiles(value)
		}
	}
}
