package config

import (
	"errors"
	"fmt"
	"slices"

	"github.com/pelletier/go-toml/v2/unstable"

	"github.com/millrace-io/millrace/internal/app/daemon"
	"github.com/millrace-io/millrace/internal/app/output"
	"github.com/millrace-io/millrace/internal/classify"
)

const maxName = 256

// A fileFlow is a flow, and where each part of it was written.
type fileFlow struct {
	daemon.Flow
	name           value
	rules, outputs []value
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
	case "flow.rule", "flow.rules":
		return f.takeRules(ff, v)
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
	if len(ff.rules) == 0 {
		f.fail(table, errors.New(`this flow has no rule; add one, such as rule = "udp:9000"`))
		return
	}
	if len(f.flows) == classify.MaxFlows {
		f.fail(table, fmt.Errorf("the limit is %d flows", classify.MaxFlows))
		return
	}
	if ff.Name == "" {
		ff.Name = ff.Label()
		ff.name = ff.rules[0]
	}
	// Flows that have a name in common only because they have a rule in common are for checkRules.
	if i, found := f.names[ff.Name]; found && ff.AllRules()[0] != f.flows[i].AllRules()[0] {
		f.fail(ff.name, fmt.Errorf("the flow on line %d is also named %q; rename one", f.line(f.flows[i].name), ff.Name))
		return
	}
	f.names[ff.Name] = len(f.flows)
	f.flows = append(f.flows, ff)
}

// flagFlows returns flows whose parts have no place in the file.
func flagFlows(given []daemon.Flow) (flows []fileFlow) {
	for _, g := range given {
		flows = append(flows, fileFlow{Flow: g, rules: make([]value, len(g.AllRules())), outputs: make([]value, len(g.Outputs))})
	}
	return flows
}

func (f *file) mergeFlows(flags Flags, cfg daemon.Config) []daemon.Flow {
	if len(flags.Values.Flows) > 0 {
		f.flows = flagFlows(flags.Values.Flows)
	}
	f.checkRules(cfg)
	if len(f.errs) > 0 {
		return nil
	}
	var flows []daemon.Flow
	for i := range f.flows {
		ff := &f.flows[i]
		if len(flags.Outputs) > 0 {
			ff.Outputs, ff.outputs = flags.Outputs, make([]value, len(flags.Outputs))
		}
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
