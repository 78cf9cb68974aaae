package output

import (
	"context"
	"fmt"

	"go.uber.org/zap"

	"github.com/millrace-io/millrace/internal/app/output/kind"
)

// A Spec describes an output. Specs are comparable: texts that mean the same
// give equal ones. A Spec keeps only the text, so a kind's own settings need not be.
type Spec struct {
	Kind string
	File string // what it writes; "-" is standard output

	text                     string
	needsNetRaw, keepsNetRaw bool
}

// Parse reads an output's text form.
func Parse(text string) (Spec, error) {
	s, err := parse(text)
	if err != nil {
		return Spec{}, fmt.Errorf("output %q: %w", text, err)
	}
	d := s.description
	return Spec{Kind: s.kind.Name, File: d.File, text: s.String(), needsNetRaw: d.NeedsNetRaw, keepsNetRaw: d.KeepsNetRaw}, nil
}

// String returns the text form, which also names the output in statistics.
func (s Spec) String() string {
	if s.text == "" {
		return s.Kind
	}
	return s.text
}

// NeedsNetRaw reports whether Prepare takes CAP_NET_RAW.
func (s Spec) NeedsNetRaw() bool { return s.needsNetRaw }

// KeepsNetRaw reports whether the running output may need CAP_NET_RAW again.
func (s Spec) KeepsNetRaw() bool { return s.keepsNetRaw }

// Prepare does all that can fail, and leaves no mark. The context bounds only this call.
func (s Spec) Prepare(ctx context.Context, env Env) (Output, error) {
	parsed, err := parse(s.String())
	if err != nil {
		return nil, err
	}
	if env.Group == nil {
		env.Group = new(Group)
	}
	if env.Event == nil {
		env.Event = func(string) {}
	}
	return parsed.config.Prepare(ctx, kind.Env{
		Common: parsed.common, Text: s.String(), Log: env.Log.With(zap.Stringer("output", s)),
		Stdout: env.Stdout, Lossless: env.Lossless, Event: env.Event, Host: env.Host,
		Files: &env.Group.files, Names: &env.Group.names, Loops: &env.Group.loops,
	})
}
