package config

import (
	"errors"
	"fmt"
	"slices"

	"github.com/pelletier/go-toml/v2/unstable"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/app/daemon"
	"github.com/millrace-io/millrace/internal/classify"
)

// The engine's limits.
const (
	maxFlowRules = classify.MaxFlows
	maxRules     = 1 << 16
)

// takeRules reads the key rule, which has one, or rules, which has a list.
func (f *file) takeRules(ff *fileFlow, v value) (failed bool) {
	items := list(v)
	switch {
	case len(ff.rules) > 0:
		return f.fail(v, errors.New("a flow has either rule or rules; put them all in rules"))
	case v.key == "flow.rule" && v.kind == unstable.Array:
		return f.fail(v, errors.New("want text in quotes; for a list, use the key rules"))
	case len(items) > maxFlowRules:
		return f.fail(v, fmt.Errorf("this flow has %d rules, and the limit is %d; split it", len(items), maxFlowRules))
	}
	ff.rules = items
	for _, item := range items {
		rule, err := parsed(flow.Parse)(item)
		if f.tooManyErrors() {
			return true
		}
		if err != nil {
			failed = f.fail(item, suggest(err, item.text, ruleWords))
		}
		ff.Rules = append(ff.Rules, rule)
	}
	if len(ff.Rules) == 1 {
		ff.Rule = ff.Rules[0]
		ff.Rules = nil
	}
	return failed
}

// CheckRules is what Load asks of the rules, for flows that come from flags alone.
func CheckRules(cfg daemon.Config) error {
	f := &file{flows: flagFlows(cfg.Flows)}
	f.checkRules(cfg)
	return errors.Join(f.errs...)
}

// checkRules comes after the merge, as a flag may allow overlaps or add an interface.
func (f *file) checkRules(cfg daemon.Config) {
	type identity struct {
		match classify.Match
		link  string
	}
	identify := func(r flow.Rule) identity { return identity{classify.Lower(r), r.Interface} }
	written := map[identity]value{}
	table := classify.New(nil).Edit()
	interfaces := cfg.Interfaces()
	tiles := max(cfg.Engine.Tiles, len(cfg.Engine.CPUs), 1)
	conflict := func(rule flow.Rule, at value) error {
		if other, found := written[identify(rule)]; found {
			return fmt.Errorf("%s overlaps %s, which takes the very same packets; remove one, and give the other all the outputs", f.cite(rule, at, false), f.cite(rule, other, true))
		}
		if cfg.Engine.Overlap == engine.OverlapSpecific {
			return nil
		}
		if other, found := table.Overlapping(rule); found {
			return fmt.Errorf(`%s overlaps %s; a packet can belong to only one flow, so narrow one of the rules, or let the more specific take it with overlap = "specific" (--overlap specific)`,
				f.cite(rule, at, false), f.cite(other.Rule, written[identify(other.Rule)], true))
		}
		return nil
	}
	for _, ff := range f.flows {
		for i, rule := range ff.AllRules() {
			at := ff.rules[i]
			if f.tooManyErrors() {
				return
			}
			if len(written) == maxRules {
				f.fail(at, fmt.Errorf("the limit is %d rules in all", maxRules))
				return
			}
			f.fail(at, checkInterface(rule, interfaces))
			if rule.HasTile && rule.Tile >= tiles {
				f.fail(at, fmt.Errorf("%v names a tile that is not there, as they count from 0; set tiles to %d or more", rule, rule.Tile+1))
			}
			if f.fail(at, conflict(rule, at)) {
				continue
			}
			written[identify(rule)] = at
			table.Add(classify.Entry{Rule: rule})
			if f.fail(at, table.Err()) {
				return
			}
		}
	}
}

// cite names a rule in an error.
func (f *file) cite(rule flow.Rule, at value, withLine bool) string {
	switch {
	case at.key == "":
		return "--flow " + rule.String()
	case withLine:
		return fmt.Sprintf("%v on line %d", rule, f.line(at))
	}
	return rule.String()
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
