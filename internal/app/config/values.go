package config

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/pelletier/go-toml/v2/unstable"

	"github.com/millrace-io/millrace/internal/app/socketfile"
	"github.com/millrace-io/millrace/internal/app/units"
	"github.com/millrace-io/millrace/internal/host/affinity"
	"github.com/millrace-io/millrace/rss"
)

func text(v value) (string, error) {
	if v.kind != unstable.String {
		return "", errors.New("want text in quotes")
	}
	return v.text, nil
}

func boolean(v value) (bool, error) {
	if v.kind != unstable.Bool {
		return false, errors.New("want true or false, without quotes")
	}
	return v.text == "true", nil
}

func negated(v value) (bool, error) {
	b, err := boolean(v)
	return !b, err
}

func integer(v value) (int, error) {
	n, err := strconv.ParseInt(v.text, 0, 0)
	if v.kind != unstable.Integer || err != nil {
		return 0, errors.New("want a whole number, without quotes")
	}
	return int(n), nil
}

// positive refuses 0, which the engine would take for its default.
func positive(v value) (int, error) {
	n, err := integer(v)
	if err == nil && n < 1 {
		err = fmt.Errorf("%d must be at least 1; leave the key out for the default", n)
	}
	return n, err
}

// parsed reads text, or a bare number as its digits.
func parsed[T any](parse func(string) (T, error)) func(value) (T, error) {
	return func(v value) (result T, err error) {
		if n, err := integer(v); err == nil {
			return parse(strconv.Itoa(n))
		}
		if _, err = text(v); err != nil {
			return result, err
		}
		return parse(strings.TrimSpace(v.text))
	}
}

func oneOf[T ~string](valid ...string) func(value) (T, error) {
	return parsed(func(name string) (T, error) {
		name = strings.ToLower(name)
		if !slices.Contains(valid, name) {
			best, _ := nearest(name, valid)
			return "", fmt.Errorf("%q is not one of %s; the nearest is %q", name, strings.Join(valid, ", "), best)
		}
		return T(name), nil
	})
}

func ignoresChecksums(v value) (bool, error) {
	mode, err := oneOf[string]("verify", "ignore")(v)
	return mode == "ignore", err
}

// ParseBuffer reads the size of a socket's buffer.
func ParseBuffer(text string) (int, error) {
	const limit = 1 << 30 // the kernel doubles a request, in an int
	size, err := units.ParseSize(text)
	if err == nil && (size < 1 || size > limit) {
		err = fmt.Errorf("%q must be from 1 byte to 1GiB", text)
	}
	return int(size), err
}

func duration(text string) (time.Duration, error) {
	d, err := time.ParseDuration(strings.ReplaceAll(text, " ", ""))
	if err != nil || d <= 0 {
		return 0, fmt.Errorf(`%q must be a time above zero with a unit, such as "200us" or "5ms"`, text)
	}
	return d, nil
}

func controlPath(v value) (string, error) {
	path, err := text(v)
	if err != nil {
		return "", err
	}
	return path, socketfile.CheckPath(path)
}

func rssKey(text string) (*rss.Key, error) {
	key := new(rss.Key)
	return key, key.UnmarshalText([]byte(text))
}

func cpuList(v value) (cpus []int, err error) {
	for _, item := range list(v) {
		more, err := parsed(affinity.ParseList)(item)
		if err != nil {
			return nil, err
		}
		cpus = append(cpus, more...)
		if len(cpus) > affinity.MaxCPUs {
			return nil, fmt.Errorf("want at most %d CPUs", affinity.MaxCPUs)
		}
	}
	return cpus, nil
}

func oneInterface(v value) (string, error) {
	if v.kind == unstable.Array {
		return "", errors.New("want one name in quotes; for several, use the key interfaces")
	}
	return text(v)
}

func interfaceList(v value) (names []string, err error) {
	for _, item := range list(v) {
		name, err := text(item)
		if err != nil {
			return nil, err
		}
		name = strings.TrimSpace(name)
		if name == "" || strings.ContainsFunc(name, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
			return nil, fmt.Errorf(`%q is not one interface's name; write a list, such as ["eth0", "eth1"]`, name)
		}
		names = append(names, name)
	}
	return names, nil
}

// list returns an array's elements, and takes any other value as an array of one.
func list(v value) []value {
	if v.kind == unstable.Array {
		return v.items
	}
	return []value{v}
}
