package selftest

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/wire/packet"
	"github.com/millrace-io/millrace/internal/wire/reference"
)

// parsingChecks ask how the card steers, hashes and verifies unusual frames.
func parsingChecks() (checks []check) {
	const gre, moreFragments, experimental = reference.GRE, 0x20, 253
	ipv4 := func(at int, value byte) func(probe) { return func(f probe) { f.withIPv4(at, value) } }
	serviceTag := func(f probe) { be.PutUint16(f.bytes[packet.EthernetSize-2:], packet.TypeQinQ) }
	for _, c := range []struct {
		name, rule string
		spec       frameSpec
		change     func(probe)
	}{
		{"gre_checksum_field", "gre/udp:9000", frameSpec{tunnel: gre, greChecksum: true}, nil},
		{"gre_sequence_field", "gre/udp:9000", frameSpec{tunnel: gre, greSequence: true}, nil},
		{"gre_all_fields", "gre/udp:9000,key=7", frameSpec{tunnel: gre, greChecksum: true, key: 7, greSequence: true}, nil},
		{"ipv4_options", "udp:9000", frameSpec{options: true}, nil},
		{"ipv6_extensions", "udp:9000", frameSpec{v6: true, options: true}, nil},
		{"ipv6_extensions_inner", "gre/udp:9000", frameSpec{tunnel: gre, v6: true, options: true}, nil},
		{"vlan_802.1ad", "udp:9000,vlan=7", frameSpec{vlans: []uint16{7}}, serviceTag},
		{"vlan_two_tags", "udp:9000,vlan=7", frameSpec{vlans: []uint16{7, 8}}, nil},
		{"first_fragment_inner", "gre", gre4, ipv4(ipFragmentAt, moreFragments)},
		{"tcp", "udp:9000", plain4, ipv4(ipProtocolAt, unix.IPPROTO_TCP)},
		{"other_protocol", "udp:9000", plain4, ipv4(ipProtocolAt, experimental)},
		{"other_protocol_inner", "gre", gre4, ipv4(ipProtocolAt, experimental)},
	} {
		checks = append(checks, observation(c.name, func(r *rig) (string, error) {
			if c.spec.tunnel != reference.None && !r.has("gre_offload") {
				return "", errNoGRE
			}
			if err := r.steer(c.rule); err != nil {
				return "", err
			}
			frame := r.frame(c.spec)
			if c.change != nil {
				c.change(frame)
			}
			a := r.one(frame)
			if !a.came {
				return neverCame, nil
			}
			verb := map[bool]string{true: "takes", false: "leaves"}[a.steered]
			return fmt.Sprintf("%s %s it; hashed %s; %s", c.rule, verb, r.hashed(a, c.spec, frame), a.bits()), r.returned(a, frame.bytes)
		}))
	}
	return append(checks, observation("short_frame", observePadding))
}

func observePadding(r *rig) (string, error) {
	frame, _ := r.engineFrame(plain4, labelSize, sendring.NoOffload)
	if a := r.one(frame); a.came {
		return fmt.Sprintf("a frame of %d bytes came back with %d", len(frame.bytes), len(a.Frame)), nil
	}
	return neverCame, nil
}
