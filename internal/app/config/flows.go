package config

import (
	"errors"
	"fmt"
	"slices"

	"github.com/pelletier/go-toml/v2/unstable"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/app/daemon"
	"github.com/millrace-io/millrace/internal/app/output"
	"github.com/millrace-io/millrace/internal/classify"
)

const maxName = 256

// A fileFlow is a flow, and where each part of it was written.
type fileFlow struct {
	daemon.Flow
	name, rule value
	outputs    []value
}

func (f *file) takeFlows(array value) error {
	if array.kind != unstable.Array || slices.ContainsFunc(array.items, func(v value) bool { return v.kind != unstable.Table }) {
		return errors.New("write each flow as a table, headed [[flow]] with double brackets")
	}
	for _, table := range array.items {
		var ff fileFlow
		failed := false
		for _, v := range table.items {
			failed = f.tooManyErrors() || f.takePart(&ff, v) || failed
		}
		if !failed && !f.tooManyErrors() {
			f.add(ff, table)
		}
	}
	return nil
}

func (f *file) takePart(ff *fileFlow, v value) (failed bool) {
	var err error
	switch v.key {
	case "flow.name":
		ff.name = v
		ff.Name, err = text(v)
		if len(ff.Name) > maxName {
			err = fmt.Errorf("want at most %d bytes", maxName)
		}
	case "flow.rule":
		ff.rule = v
		if ff.Rule, err = parsed(flow.Parse)(v); err != nil {
			err = suggest(err, v.text, ruleWords)
		}
	case "flow.outputs":
		return f.takeOutputs(ff, v)
	default:
		err = unknownKey(v.key)
	}
	return f.fail(v, err) || failed
}

// takeOutputs skips an output that the flow has already.
func (f *file) takeOutputs(ff *fileFlow, v value) (failed bool) {
	seen := map[output.Spec]bool{}
	for _, item := range list(v) {
		spec, err := parsed(output.Parse)(item)
		switch {
		case f.tooManyErrors():
			return true
		case err != nil:
			failed = f.fail(item, suggest(err, item.text, outputWords))
		case !seen[spec]:
			seen[spec] = true
			ff.Outputs = append(ff.Outputs, spec)
			ff.outputs = append(ff.outputs, item)
		}
	}
	return failed
}

func (f *file) add(ff fileFlow, table value) {
	if ff.rule.key == "" {
		f.fail(table, errors.New(`this flow has no rule; add one, such as rule = "udp:9000"`))
		return
	}
	if len(f.flows) == classify.MaxFlows {
		f.fail(table, fmt.Errorf("the limit is %d flows", classify.MaxFlows))
		return
	}
	if ff.Name == "" {
		ff.Name, ff.name = ff.Label(), ff.rule
	}
	if entry, found := f.rules.Overlapping(ff.Rule); found {
		other := f.flows[entry.Flow]
		f.fail(ff.rule, fmt.Errorf("%v overlaps %v on line %d; a packet can belong to only one flow, so narrow one of the rules", ff.Rule, other.Rule, f.line(other.rule)))
		return
	}
	if i, found := f.names[ff.Name]; found {
		f.fail(ff.name, fmt.Errorf("the flow on line %d is also named %q; rename one", f.line(f.flows[i].name), ff.Name))
		return
	}
	f.rules.Add(classify.Entry{Rule: ff.Rule, Flow: uint16(len(f.flows))})
	f.names[ff.Name] = len(f.flows)
	f.flows = append(f.flows, ff)
}

// checkInterface refuses a rule whose if= is none of the configured interfaces.
func checkInterface(rule flow.Rule, interfaces []string) error {
	switch {
	case rule.Interface == "" || slices.Contains(interfaces, rule.Interface):
		return nil
	case len(interfaces) == 0:
		return fmt.Errorf("%v names an interface, and none is configured; add interfaces = [%q], or --interface %[2]q", rule, rule.Interface)
	}
	return fmt.Errorf("%v names an interface that is not configured; use one of %q, or add %q to interfaces or as another --interface", rule, interfaces, rule.Interface)
}

func (f *file) mergeFlows(flags Flags, interfaces []string) []daemon.Flow {
	if len(flags.Values.Flows) > 0 {
		f.flows = nil
		for _, given := range flags.Values.Flows {
			f.flows = append(f.flows, fileFlow{Flow: given, outputs: make([]value, len(given.Outputs))})
		}
	}
	var flows []daemon.Flow
	for i := range f.flows {
		ff := &f.flows[i]
		if len(flags.Outputs) > 0 {
			ff.Outputs, ff.outputs = flags.Outputs, make([]value, len(flags.Outputs))
		}
		f.fail(ff.rule, checkInterface(ff.Rule, interfaces))
		flows = append(flows, ff.Flow)
	}
	var blamed *output.CheckError
	switch err := daemon.Check(flows); {
	case errors.As(err, &blamed):
		f.fail(f.flows[blamed.Flow].outputs[blamed.Output], err)
	case len(flows) > 0:
		f.fail(value{}, err)
	case f.name == "":
		f.fail(value{}, errors.New("no flow to take; name one, as in --flow udp:9000, or give --config"))
	default:
		f.fail(value{}, fmt.Errorf(`%s: no flow to take; add a [[flow]] table with a rule, such as rule = "udp:9000"`, f.name))
	}
	return flows
}
