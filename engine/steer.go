package engine

import (
	"errors"
	"fmt"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/host/claim"
	"github.com/millrace-io/millrace/internal/wire/header"
)

func (e *Engine) publishRules() {
	entries := make([]classify.Entry, len(e.flows))
	for i, f := range e.flows {
		entries[i] = classify.Entry{Rule: f.rule, Flow: f.id}
	}
	e.rules.Store(classify.New(entries))
}

func (e *Engine) flowRules(withClosing bool) []flow.Rule {
	rules := make([]flow.Rule, 0, len(e.flows))
	for _, f := range e.flows {
		if withClosing || !f.closing.Load() {
			rules = append(rules, f.rule)
		}
	}
	return rules
}

func (e *Engine) steerFlows() error { return e.steer(e.flowRules(false)) }

// steer takes the ports, which are the locks, before it takes their traffic.
func (e *Engine) steer(rules []flow.Rule) error {
	if e.kernel != nil {
		if err := e.kernel.Steer(rules, e.scope); err != nil {
			return err
		}
		e.noteWarnings(e.kernel)
	}
	if e.bypass == nil || e.withdrawing {
		return nil
	}
	if e.claims != nil {
		if err := e.claims.Add(e.claimed(rules)); err != nil {
			return err
		}
	}
	defer e.noteWarnings(e.bypass)
	return e.bypass.Steer(rules, e.scope)
}

// claimed returns the rules as widely as the device steers them.
func (e *Engine) claimed(rules []flow.Rule) (wide []flow.Rule) {
	d, ok := e.bypass.(interface{ Claim(flow.Rule) []flow.Rule })
	if !ok {
		return rules
	}
	for _, r := range rules {
		wide = append(wide, d.Claim(r)...)
	}
	return wide
}

// retireUnused frees the sockets and claims of flows that have been drained.
func (e *Engine) retireUnused() {
	rules := e.flowRules(true)
	if e.kernel != nil {
		e.kernel.Retire(rules)
	}
	if e.claims != nil {
		e.claims.Retain(e.claimed(rules))
	}
}

func (e *Engine) findInterface() ([]host.Link, host.Link, error) {
	links, err := e.system.Links()
	if err != nil {
		return nil, host.Link{}, err
	}
	link, err := host.LinkByName(links, e.cfg.Interface)
	return links, link, err
}

// followInterface keeps the rules in step with the interface's addresses.
func (e *Engine) followInterface() error {
	if e.cfg.Interface == "" {
		return nil
	}
	watcher, err := e.system.WatchLinks(e.linksChanged)
	if err != nil {
		return err
	}
	e.resources.Push(watcher.Close)
	links, link, err := e.findInterface()
	if err != nil {
		return err
	}
	e.carrier = link.Carrier
	e.adopt(links, link)
	if !link.Carrier {
		e.warn(fmt.Sprintf("%s has no link; check the cable, and ip link set %[1]s up", link.Name))
	}
	if e.bypass == nil {
		return nil
	}
	if len(e.scope.Addrs) == 0 && !e.cfg.Promiscuous {
		e.warn(link.Name + " has no address, so a rule that names none takes nothing; for a mirror port, turn promiscuous on")
	}
	if !e.info.Simulated {
		e.claims = claim.NewSet(link.Name)
	}
	return e.holdPromiscuous(link)
}

// adopt takes on the interface's present state, and reports whether the rules
// must follow.
func (e *Engine) adopt(links []host.Link, link host.Link) (mustSteer bool) {
	before, recreated := e.scope, link.Index != e.linkIndex // groups must then be joined again
	e.scope, e.linkIndex = backend.NewScope(links, link, e.cfg.Promiscuous), link.Index
	e.own.Store(&header.Own{MAC: link.MAC, MTU: link.MTU, Addrs: link.Addrs})
	return recreated || !before.Equal(e.scope)
}

func (e *Engine) holdPromiscuous(link host.Link) (err error) {
	if !e.cfg.Promiscuous || e.info.Simulated {
		return nil
	}
	hold, err := host.HoldPromiscuous(link)
	if err == nil {
		err = e.promiscuous.Run()
		e.promiscuous.Push(hold.Close)
	}
	return err
}

func (e *Engine) linksChanged() {
	e.mu.Lock()
	defer e.mu.Unlock()
	links, link, err := e.findInterface() // under the lock, so that an older reading cannot win
	if e.state >= closing || err != nil && !errors.Is(err, host.ErrNoLink) {
		return
	}
	if link.Carrier != e.carrier {
		kind := backend.LinkDown
		if e.carrier = link.Carrier; e.carrier {
			kind = backend.LinkUp
		}
		e.events.report(backend.Event{Kind: kind, Tile: -1})
	}
	if link.Index != e.linkIndex && e.bypass != nil && !e.withdrawing {
		e.events.report(backend.Event{Kind: backend.DeviceLost, Tile: -1, Err: fmt.Errorf("interface %s was removed", e.cfg.Interface)})
		return
	}
	if err == nil && e.adopt(links, link) {
		if err := e.steerFlows(); err != nil {
			e.events.report(backend.Event{Kind: backend.SteeringStale, Tile: -1, Err: err})
		}
	}
}
