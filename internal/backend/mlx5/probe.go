package mlx5

import (
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// openSteering finds what the card's rules can ask about. No capability tells, so
// it tries rules that no frame meets.
func (d *Device) openSteering() error {
	_, inner := d.rssTable.qps[destination{innerHash | uverbs.HashIPv4, everyTile}]
	d.can.gre = inner && d.verbs.GRE
	if err := d.findMatchers(); err != nil {
		return err
	}
	for _, tunnel := range []struct {
		kind    flow.Tunnel
		offered bool
		usable  *bool
		enter   func(uverbs.Match, uint32, bool) uverbs.Match
	}{
		{flow.VXLAN, d.verbs.VXLAN, &d.can.vxlan, uverbs.Match.VXLAN},
		{flow.Geneve, d.verbs.Geneve, &d.can.geneve, uverbs.Match.Geneve},
	} {
		if inner && tunnel.offered {
			udp := d.unmatchable().UDP(flow.Rule{Tunnel: tunnel.kind}.TunnelPort())
			hasVNI := d.can.matchers || tunnel.kind == flow.VXLAN
			refusal, err := d.tryRule(anyDatagram(tunnel.enter(udp, 0, hasVNI)), nil)
			if err != nil {
				return err
			}
			*tunnel.usable = refusal == nil
			if refusal != nil {
				d.warn(tunnel.kind.String()+" is steered and spread by its outer headers only: %v", refusal)
			}
		}
		d.feature(tunnel.kind.String()+"_offload", *tunnel.usable)
	}
	d.feature("gre_offload", d.can.gre)
	d.feature("flow_matchers", d.can.matchers)
	d.info.Widen = d.can.widen
	d.placement = placement{tiles: d.cfg.Tiles, can: d.can, rules: map[netip.Addr]map[flow.Rule]int{}}
	return d.findMatchCounters()
}

func (d *Device) findMatchers() error {
	match := d.unmatchable().UDP(1)
	if d.can.gre {
		match = anyDatagram(d.unmatchable().GRE(packet.TypeIPv4, 1, true))
	}
	d.can.matchers = true
	refusal, err := d.tryRule(match, nil)
	if errors.Is(refusal, unix.EPERM) { // no other kind of rule would be allowed
		return refusal
	}
	if refusal != nil {
		d.can.matchers = false
		d.warn("rules cannot ask for whole datagrams, so a card from ConnectX-8 on, or one without GRE offload, may take fragments from the kernel, and the host's own multicast may arrive twice; run millrace selftest: %v", refusal)
	}
	return err
}

func (d *Device) findMatchCounters() error {
	d.feature("flow_counters", false)
	if !d.can.matchers || !d.verbs.DEVX || d.opts.NoFlowCounters {
		return nil
	}
	counter, refusal := d.verbs.AllocFlowCounter()
	if refusal == nil {
		var err error
		refusal, err = d.tryRule(d.unmatchable().UDP(1), &matchCounter{FlowCounter: counter})
		if err := errors.Join(err, d.verbs.FreeFlowCounter(counter)); err != nil {
			return err
		}
	}
	if refusal != nil {
		d.warn("the card does not count the packets that meet each rule: %v", refusal)
		return nil
	}
	d.matches = matchCounters{verbs: d.verbs, report: d.cfg.Report, added: map[flow.Rule]int{}, byRule: map[flow.Rule]*matchCounter{}}
	d.feature("flow_counters", true)
	return nil
}

// unmatchable asks for a source address that is a group's, and differs between processes.
func (d *Device) unmatchable() uverbs.Match {
	group := [6]byte{3, 0, 0, byte(d.tag >> 16), byte(d.tag >> 8), byte(d.tag)}
	return uverbs.Match{}.Ethernet([6]byte{2}, 0).From(group).IP(false, netip.Prefix{}, netip.Addr{}, 0)
}

func anyDatagram(tunnel uverbs.Match) uverbs.Match {
	return tunnel.IP(false, netip.Prefix{}, netip.Addr{}, 0).UDP(1)
}

// tryRule makes a rule and destroys it. Only err leaves anything behind.
func (d *Device) tryRule(m uverbs.Match, counter *matchCounter) (refusal, err error) {
	r := rule{slot: slot{m, priorityExact}, to: destination{uverbs.HashIPv4, everyTile}, counter: counter}
	if refusal := d.createRule(&d.rssTable, r); refusal != nil {
		return refusal, nil
	}
	return nil, d.destroyRule(&d.rssTable, r)
}
