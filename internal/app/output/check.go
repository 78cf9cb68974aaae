package output

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/app/output/file"
	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/internal/app/output/loop"
	"github.com/millrace-io/millrace/internal/app/output/resolve"
	"github.com/millrace-io/millrace/internal/host"
)

// FlowOutputs is a flow and where its packets go.
type FlowOutputs struct {
	Name    string
	Rule    flow.Rule
	Rules   []flow.Rule // in place of Rule, if there are any
	Outputs []Spec
}

// A CheckError blames flows[Flow].Outputs[Output].
type CheckError struct {
	Flow, Output int
	Err          error
}

func (e *CheckError) Error() string { return e.Err.Error() }
func (e *CheckError) Unwrap() error { return e.Err }

// Check refuses outputs that would feed a flow back into itself, or spoil each
// other's files. Flows may share an equal Spec. It looks up no name. The error
// is a *CheckError.
func Check(flows []FlowOutputs) error {
	if err := checkFiles(flows); err != nil {
		return err
	}
	if err := checkNames(flows); err != nil {
		return err
	}
	return checkLoops(flows, destinationsOf(flows), nil)
}

// Warnings looks up the names that Check does not, for a few seconds at most. It
// returns those that fail, a loop that the others would make, and pools that need a name.
func Warnings(ctx context.Context, flows []FlowOutputs) (warnings []error) {
	destinations := destinationsOf(flows)
	for _, text := range slices.Sorted(maps.Keys(destinations)) {
		if s, err := Parse(text); err == nil {
			if warning := s.checkLength(len(destinations[text])); warning != nil {
				warnings = append(warnings, warning)
			}
		}
	}
	var hosts []string
	for _, list := range destinations {
		for _, d := range list {
			hosts = append(hosts, d.Host)
		}
	}
	results := resolve.All(ctx, hosts)
	for _, name := range slices.Sorted(maps.Keys(results)) {
		if err := results[name].Err; err != nil {
			warnings = append(warnings, err)
		}
	}
	if err := checkLoops(flows, destinations, results); err != nil {
		warnings = append(warnings, err)
	}
	return warnings
}

// CommaWarnings finds targets with a comma. Some kinds allow one, so a misspelt
// option, and every option before it, becomes part of a file's name.
func CommaWarnings(flows []FlowOutputs) (warnings []error) {
	seen := map[Spec]bool{}
	for _, f := range flows {
		for _, spec := range f.Outputs {
			if seen[spec] {
				continue
			}
			seen[spec] = true
			s, err := parse(spec.String())
			if err != nil || !s.kind.CommaInTarget {
				continue
			}
			target := s.description.Target
			if comma := strings.LastIndexByte(target, ','); comma >= 0 {
				warnings = append(warnings, fmt.Errorf("output %v: %q is not an option, so the file is named %q; %s takes %s",
					spec, target[comma+1:], target, s.kind.Name, s.optionForms()))
			}
		}
	}
	return warnings
}

func blame(flows []FlowOutputs, f, o int, err error) error {
	return &CheckError{f, o, fmt.Errorf("output %v: %w", flows[f].Outputs[o], err)}
}

// checkNames refuses two outputs whose counts would be added up.
func checkNames(flows []FlowOutputs) error {
	named := map[string]Spec{}
	for f := range flows {
		for o, s := range flows[f].Outputs {
			if other, taken := named[s.Name()]; taken && other != s {
				return blame(flows, f, o, fmt.Errorf("output %v is called %q too; give each a name of its own", other, s.Name()))
			}
			named[s.Name()] = s
		}
	}
	return nil
}

func checkFiles(flows []FlowOutputs) error {
	seen := map[Spec]bool{}
	writers := map[file.Place]Spec{}
	for f := range flows {
		for o, s := range flows[f].Outputs {
			if slices.Contains(flows[f].Outputs[:o], s) {
				return blame(flows, f, o, errors.New("the flow has it twice; remove one"))
			}
			if s.File == "" || s.File == os.DevNull || seen[s] {
				continue
			}
			seen[s] = true
			place := file.PlaceOf(s.File)
			if other, taken := writers[place]; taken {
				what := "that file"
				if file.IsStdout(s.File) {
					what = "standard output"
				}
				return blame(flows, f, o, fmt.Errorf("output %v writes to %s too; give each a file of its own", other, what))
			}
			writers[place] = s
		}
	}
	return nil
}

// destinationsOf returns them by the text of their output.
func destinationsOf(flows []FlowOutputs) map[string][]kind.Destination {
	destinations := map[string][]kind.Destination{}
	for _, f := range flows {
		for _, s := range f.Outputs {
			if _, done := destinations[s.String()]; done {
				continue
			}
			if parsed, err := parse(s.String()); err == nil { // Prepare refuses a Spec that Parse did not make
				destinations[s.String()] = parsed.description.Destinations
			}
		}
	}
	return destinations
}

func checkLoops(flows []FlowOutputs, destinations map[string][]kind.Destination, resolved map[string]resolve.Result) error {
	targets := map[string][]*loop.Target{}
	for text, list := range destinations {
		for _, d := range list {
			addr, known := resolve.Static(d.Host)
			if !known {
				addr = resolved[d.Host].Addr
			}
			targets[text] = append(targets[text], &loop.Target{Addr: netip.AddrPortFrom(addr, d.Port), KeepSource: d.KeepSource})
		}
	}
	if len(targets) == 0 {
		return nil
	}
	// If the host cannot be read, only loopback is known here. The running
	// daemon's monitor reports that, and its guard stops what this misses.
	links, _ := host.Linux{}.Links()
	found := loop.Find(loopFlows(flows), targets, links)
	if found == nil {
		return nil
	}
	return blame(flows, found.Flow, found.Output, fmt.Errorf(
		"it would feed a flow back into itself, in the loop %s; send to another port, or narrow the rule to an address", found.Path))
}

func loopFlows(flows []FlowOutputs) []loop.Flow {
	all := make([]loop.Flow, len(flows))
	for i, f := range flows {
		all[i] = loop.Flow{Name: f.Name, Rules: f.Rules}
		if len(f.Rules) == 0 {
			all[i].Rules = []flow.Rule{f.Rule}
		}
		for _, s := range f.Outputs {
			all[i].Outputs = append(all[i].Outputs, s.String())
		}
	}
	return all
}
