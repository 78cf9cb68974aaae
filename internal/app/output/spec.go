package output

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"go.uber.org/zap"
)

// Help is the help text of the --output flag.
const Help = "send every flow to an `output` (repeatable): count (the default), echo, verify, json[:FILE],\n" +
	"udp:HOST:PORT[+HOST:PORT...] with any of ,keep-source ,ttl=N ,interface=IF ,queue=SIZE\n" +
	"or pcap:FILE with any of ,decap ,rotate-size=SIZE ,rotate-time=D ,keep=N ,overwrite ,queue=SIZE;\n" +
	"a FILE of - is standard output"

// A kind is one sort of output. A new one needs an entry in kinds, and words in Help.
type kind struct {
	name, form string
	// parse reads what follows the name and its colon. It is nil if nothing may.
	parse func(s *Spec, text string) error
	open  func(context.Context, Spec, Env) (Output, error)
}

var kinds = []kind{
	{"count", "count", nil, openCount},
	{"verify", "verify", nil, openVerify},
	{"echo", "echo", nil, openEcho},
	{"json", "json[:FILE]", parseJSON, openJSON},
	{"pcap", "pcap:FILE", parsePcap, openPcap},
	{"udp", "udp:HOST:PORT", parseUDP, openUDP},
}

// A Spec describes an output. Specs are comparable: texts that mean the same
// give equal ones.
type Spec struct {
	Kind string
	File string // what it writes; "-" is standard output

	destinations string // sorted, and joined by +
	keepSource   bool
	ttl          int
	hasTTL       bool
	link         string

	decap, overwrite bool
	rotateSize       int64
	rotateTime       time.Duration
	keep             int

	queueSize int64 // 0 for the default
}

// Parse reads an output's text form.
func Parse(text string) (Spec, error) {
	s, err := parse(text)
	if err != nil {
		return Spec{}, fmt.Errorf("output %q: %w", text, err)
	}
	return s, nil
}

func parse(text string) (Spec, error) {
	name, rest, hasRest := strings.Cut(text, ":")
	var forms []string
	for _, k := range kinds {
		s := Spec{Kind: name}
		switch {
		case k.name != name:
			forms = append(forms, k.form)
			continue
		case hasRest && (rest == "" || k.parse == nil):
			return s, errors.New("want " + k.form)
		case k.parse == nil:
			return s, nil
		}
		err := k.parse(&s, rest)
		return s, err
	}
	return Spec{}, errors.New("want one of " + strings.Join(forms, ", "))
}

// String returns the text form, which also names the output in statistics.
func (s Spec) String() string {
	text := s.Kind
	if target := s.File + s.destinations; target != "" && (target != "-" || s.Kind != "json") {
		text += ":" + target
	}
	for _, o := range options {
		if value, isSet := o.get(&s); isSet && o.value == "" {
			text += "," + o.name
		} else if isSet {
			text += "," + o.name + "=" + value
		}
	}
	return text
}

// NeedsNetRaw reports whether Open takes CAP_NET_RAW. An open output needs none.
func (s Spec) NeedsNetRaw() bool { return s.keepSource }

// KeepsNetRaw reports whether the running output may need CAP_NET_RAW again.
func (s Spec) KeepsNetRaw() bool { return s.keepSource && s.link != "" }

// Open prepares an output and commits it.
func (s Spec) Open(env Env) (Output, error) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	out, err := s.Prepare(ctx, env)
	if err == nil {
		out.Commit()
	}
	return out, err
}

// Prepare does all that can fail, and leaves no mark.
func (s Spec) Prepare(ctx context.Context, env Env) (Output, error) {
	if env.Group == nil {
		env.Group = new(Group)
	}
	env.Log = env.Log.With(zap.Stringer("output", s))
	for _, k := range kinds {
		if k.name == s.Kind {
			return k.open(ctx, s, env)
		}
	}
	return nil, fmt.Errorf("unknown output %q", s.Kind)
}
