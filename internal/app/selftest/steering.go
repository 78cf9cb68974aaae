package selftest

import (
	"errors"
	"fmt"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/wire/reference"
)

const otherPort = dstPort + 1

// A form is a rule, frames that it must take, and frames that it must leave.
type form struct {
	name, rule   string
	takes, skips []frameSpec
}

func steeringChecks() (checks []check) {
	const gre, bridged, erspan = reference.GRE, reference.GREEthernet, reference.ERSPAN2
	const vxlan, geneve = reference.VXLAN, reference.Geneve
	for _, f := range []form{
		{"port", "udp:9000", []frameSpec{plain4, plain6, {vlans: []uint16{7}}},
			[]frameSpec{{dstPort: otherPort}, {v6: true, dstPort: otherPort}, {to: otherTarget}, {v6: true, to: otherTarget}, gre4}},
		{"any_port", "udp:*", []frameSpec{plain4, {v6: true, dstPort: otherPort}}, []frameSpec{{to: otherTarget}, gre4}},
		{"range", "udp:8999-9001", []frameSpec{{dstPort: dstPort - 1}, plain6, {dstPort: otherPort}}, []frameSpec{{dstPort: dstPort - 2}, {dstPort: otherPort + 1}}},
		{"address", "udp:TARGET:9000", []frameSpec{plain4}, []frameSpec{{to: otherTarget}, plain6}},
		{"address6", "udp:[TARGET6]:9000", []frameSpec{plain6}, []frameSpec{{v6: true, to: otherTarget}, plain4}},
		{"source", "udp:9000,src=SENDER/32", []frameSpec{plain4}, []frameSpec{{from: otherSender}}},
		{"source6", "udp:9000,src=SENDER6/128", []frameSpec{plain6}, []frameSpec{{v6: true, from: otherSender}}},
		{"vlan", "udp:9000,vlan=7", []frameSpec{{vlans: []uint16{7}}}, []frameSpec{{vlans: []uint16{8}}, plain4}},
		{"gre_udp", "gre/udp:9000", []frameSpec{gre4, gre6, gre4in6, gre6in6, {tunnel: gre, key: 7}},
			[]frameSpec{{tunnel: gre, dstPort: otherPort}, {tunnel: gre, outerTo: otherTarget}, plain4}},
		{"gre_ethernet", "gre/udp:9000", []frameSpec{{tunnel: bridged}, {tunnel: bridged, v6: true}}, []frameSpec{{tunnel: bridged, dstPort: otherPort}}},
		{"gre_key", "gre/udp:9000,key=7", []frameSpec{{tunnel: gre, key: 7}}, []frameSpec{{tunnel: gre, key: 8}, {tunnel: gre, key: 0x107}, gre4}},
		{"gre_addresses", "gre/udp:TARGET:9000,src=SENDER/32", []frameSpec{gre4, gre4in6},
			[]frameSpec{{tunnel: gre, to: otherTarget}, {tunnel: gre, from: otherSender}, gre6}},
		{"gre_whole", "gre", []frameSpec{gre4, gre6in6, {tunnel: bridged, dstPort: otherPort}}, []frameSpec{{tunnel: gre, outerTo: otherTarget}, plain4}},
		{"erspan_udp", "erspan/udp:9000", []frameSpec{{tunnel: erspan}}, []frameSpec{{tunnel: erspan, dstPort: otherPort}, gre4}},
		{"erspan_whole", "erspan", []frameSpec{{tunnel: reference.ERSPAN1}, {tunnel: erspan}, {tunnel: reference.ERSPAN3, outerV6: true}}, []frameSpec{gre4, plain4}},
		{"vxlan_udp", "vxlan/udp:9000,key=7", []frameSpec{{tunnel: vxlan, key: 7}, {tunnel: vxlan, key: 7, v6: true, outerV6: true}},
			[]frameSpec{{tunnel: vxlan, key: 0x107}, {tunnel: vxlan, key: 7, dstPort: otherPort}, {tunnel: vxlan, key: 7, outerTo: otherTarget}, plain4}},
		{"vxlan_port", "vxlan,port=8472", []frameSpec{{tunnel: vxlan, outerPort: 8472}}, []frameSpec{{tunnel: vxlan}}},
		{"geneve_udp", "geneve/udp:9000,key=7", []frameSpec{{tunnel: geneve, key: 7}, {tunnel: reference.GeneveIP, key: 7, v6: true}},
			[]frameSpec{{tunnel: geneve, key: 0x107}, {tunnel: geneve, key: 7, dstPort: otherPort}, plain4}},
	} {
		checks = append(checks, check{name: "steer_" + f.name, setup: threeTiles, run: f.check})
	}
	return append(checks, check{name: "steer_mac", setup: threeTiles, run: checkMAC}, check{name: "steer_tile", setup: threeTiles, run: checkTile})
}

func (f form) check(r *rig) (string, error) {
	if err := r.steer(f.rule); err != nil {
		return "", err
	}
	for i, s := range f.takes {
		frame := r.frame(s)
		if err := r.delivered(r.one(frame), frame); err != nil {
			return "", fmt.Errorf("%s, frame %d to take (%v): %w", f.rule, i+1, s, err)
		}
	}
	bySoftware := 0
	for i, s := range f.skips {
		frame := r.frame(s)
		a := r.one(frame)
		err := r.returned(a, frame.bytes)
		if err == nil && a.steered {
			if bySoftware++; a.payload != nil || !r.steersWidely(s) {
				err = errors.New("the rule took it")
			}
		}
		if err != nil {
			return "", fmt.Errorf("%s, frame %d to leave (%v): %w", f.rule, i+1, s, err)
		}
	}
	detail := fmt.Sprintf("%s took %d and left %d", f.rule, len(f.takes), len(f.skips)-bySoftware)
	if bySoftware > 0 {
		detail += fmt.Sprintf("; the driver dropped %d that the card cannot tell apart", bySoftware)
	}
	return detail, nil
}

// steersWidely reports whether the card cannot see what sets s apart from the rule.
func (r *rig) steersWidely(s frameSpec) bool {
	if r.rule.Tunnel == flow.NoTunnel || s.tunnel == reference.None || s.outerTo == otherTarget {
		return false
	}
	if r.rule.TunnelPort() != 0 {
		needsMatchers := r.rule.Tunnel == flow.Geneve && !r.has("flow_matchers")
		return r.rule.OuterPort == 0 && (needsMatchers || !r.has(r.rule.Tunnel.String()+"_offload"))
	}
	return !r.has("gre_offload") || r.rule.Tunnel == flow.ERSPAN && s.tunnel >= reference.ERSPAN1
}

// checkMAC changes the rule's address, as no frame may go to another.
func checkMAC(r *rig) (string, error) {
	elsewhere := r.scope
	elsewhere.MAC[5] ^= 1
	if err := r.SteerOwn(r.rule, &elsewhere, r.fromMAC); err != nil {
		return "", err
	}
	frame := r.frame(plain4)
	a := r.one(frame)
	if a.steered {
		return "", errors.New("a rule for another Ethernet address took the frame")
	}
	return "a rule for another Ethernet address left the frame", r.returned(a, frame.bytes)
}

func checkTile(r *rig) (string, error) {
	const tile, flows = 1, 16
	if err := r.steer(fmt.Sprint("udp:9000,tile=", tile)); err != nil {
		return "", err
	}
	for i := range uint16(flows) {
		frame := r.frame(frameSpec{srcPort: srcPort + i, v6: i%2 == 1})
		a := r.one(frame)
		if err := r.delivered(a, frame); err != nil {
			return "", err
		}
		if a.tile != tile {
			return "", fmt.Errorf("a rule for tile %d gave a frame to tile %d", tile, a.tile)
		}
	}
	return fmt.Sprintf("frames from %d ports all came to the rule's tile", flows), nil
}
