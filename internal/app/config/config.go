// Package config reads the daemon's TOML file, and lays flags over it.
package config

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/app/daemon"
	"github.com/millrace-io/millrace/internal/app/output"
	"github.com/millrace-io/millrace/internal/app/sources"
)

const (
	version   = 1
	maxErrors = 10
)

// Flags are what the command line says.
type Flags struct {
	// Values has those of the flags for which Given is true. Its flows, if any,
	// replace the file's.
	Values daemon.Config
	Given  func(flag string) bool
	// Outputs, if any, replace those of every flow.
	Outputs []output.Spec
}

// Load returns the configuration that a file and flags make together. An empty
// path stands for an empty file. Errors in the file name their line and key.
func Load(path string, flags Flags) (cfg daemon.Config, err error) {
	var data []byte
	if path != "" {
		if data, err = ReadFile(path); err != nil {
			return cfg, err
		}
	}
	return Parse(path, data, flags)
}

// Parse is Load for a file that has been read.
func Parse(name string, data []byte, flags Flags) (cfg daemon.Config, err error) {
	f := decode(name, data)
	if len(f.errs) == 0 {
		cfg = f.merge(flags)
	}
	if len(f.errs) == 0 {
		cfg.Flows = f.mergeFlows(flags, cfg)
	}
	return cfg, errors.Join(f.errs...)
}

type file struct {
	name     string
	data     []byte
	settings settings
	given    map[string]value
	flows    []fileFlow
	names    map[string]int // indexes into flows
	errs     []error
}

func decode(name string, data []byte) *file {
	f := &file{name: name, data: Normalize(data), given: map[string]value{}, names: map[string]int{}}
	entries := f.parse()
	// Check the version first: a later one's unknown keys would hide this error.
	if i := slices.IndexFunc(entries, func(v value) bool { return v.key == "version" }); i >= 0 {
		n, err := positive(entries[i])
		if n > version {
			err = fmt.Errorf("this millrace reads version %d, not %d; upgrade it", version, n)
		}
		if f.fail(entries[i], err) {
			return f
		}
	}
	skip := "" // the entries of a table that has been refused
	for _, v := range entries {
		if f.tooManyErrors() {
			break
		}
		if (skip == "" || !strings.HasPrefix(v.key, skip)) && f.fail(v, f.take(v)) {
			skip = v.key + "."
		}
	}
	return f
}

func (f *file) take(v value) error {
	i := slices.IndexFunc(keys, func(k key) bool { return k.name == v.key })
	switch {
	case i >= 0:
		f.given[v.key] = v
		return keys[i].read(&f.settings, v)
	case v.key == "flow":
		return f.takeFlows(v)
	case slices.Contains(tables, v.key) && v.kind != unstable.Table:
		return fmt.Errorf("want a table, written [%s]", v.key)
	case slices.Contains(tables, v.key), v.key == "version":
		return nil
	}
	return unknownKey(v.key)
}

func unknownKey(name string) error {
	valid := slices.Concat([]string{"version", "flow"}, tables)
	for _, k := range keys {
		valid = append(valid, k.name)
	}
	valid = append(valid, "flow.name", "flow.rule", "flow.rules", "flow.outputs")
	if _, leaf, inTable := strings.Cut(name, "."); inTable && slices.Contains(valid, leaf) {
		return fmt.Errorf("unknown key; %s belongs at the top of the file, before the first table", leaf)
	}
	best, _ := nearest(name, valid)
	if table, leaf, inTable := strings.Cut(best, "."); table == "flow" && inTable {
		return fmt.Errorf("unknown key; the nearest is %q, under [[flow]]", leaf)
	} else if inTable {
		return fmt.Errorf("unknown key; the nearest is %q, under [%s]", leaf, table)
	}
	return fmt.Errorf("unknown key; the nearest is %q", best)
}

// fail records an error, if there is one, about a value. The zero value stands
// for the command line.
func (f *file) fail(v value, err error) bool {
	switch {
	case err == nil:
		return false
	case len(f.errs) == maxErrors:
		f.errs = append(f.errs, fmt.Errorf("%s: more errors follow", cmp.Or(f.name, "the command line")))
	case f.tooManyErrors():
	case v.kind == unstable.Invalid:
		f.errs = append(f.errs, err)
	default:
		f.errs = append(f.errs, fmt.Errorf("%s:%d: %s: %w", f.name, f.line(v), printable(v.key), err))
	}
	return true
}

func (f *file) tooManyErrors() bool { return len(f.errs) > maxErrors }

func (f *file) line(v value) int { return 1 + bytes.Count(f.data[:v.offset], []byte("\n")) }

// merge combines the file's keys with the flags. It validates after each key, so
// that an error in the result is reported at the key that caused it.
func (f *file) merge(flags Flags) settings {
	s := settings{Engine: engine.Config{Backend: engine.Auto, Overlap: engine.OverlapRefuse}, MaxSources: sources.DefaultSize}
	var fromFile []key
	for _, k := range keys {
		if k.flag != "" && flags.Given != nil && flags.Given(k.flag) {
			k.copy(&s, &flags.Values)
		} else if _, ok := f.given[k.name]; ok {
			fromFile = append(fromFile, k)
		}
	}
	var culprit value
	err := validate(s)
	for _, k := range fromFile {
		k.copy(&s, &f.settings)
		if now := validate(s); fmt.Sprint(now) != fmt.Sprint(err) {
			culprit, err = f.given[k.name], now
		}
	}
	f.fail(culprit, err)
	return s
}

func validate(s settings) error {
	if err := s.Engine.Validate(); err != nil {
		return errors.New(strings.TrimPrefix(err.Error(), engine.ErrConfig.Error()+": "))
	}
	if s.MaxSources < 0 || s.MaxSources > sources.MaxSize {
		return fmt.Errorf("max_sources is %d, and must be from 0, which tracks none, to %d", s.MaxSources, sources.MaxSize)
	}
	if s.Pprof && s.Metrics == "" {
		return errors.New("pprof is served on the metrics listener; give metrics an address")
	}
	return nil
}
