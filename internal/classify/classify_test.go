package classify

import (
	"bytes"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

func tableOf(rules ...flow.Rule) *Table {
	var entries []Entry
	for i, r := range rules {
		entries = append(entries, Entry{r, uint16(i)})
	}
	return New(entries)
}

func pick[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

func randomRule(r *rand.Rand) (flow.Rule, error) {
	tunnel := pick(r, "", "", "gre/", "erspan/", "vxlan/", "geneve/")
	text := tunnel + "udp:" + pick(r, "", "", "198.18.0.2:", "198.18.0.3:", "0.0.0.0:", "[::]:", "[fd00::2]:") +
		pick(r, "1", "2", "3", "*", "1-2", "2-3", "2-700", "3-60000", "256-511", "700", "4789", "4000-5000")
	if tunnel != "" && r.IntN(6) == 0 {
		text = tunnel[:len(tunnel)-1]
	}
	if tunnel == "vxlan/" || tunnel == "geneve/" {
		text += pick(r, "", "", ",port=4789", ",port=700")
	}
	return flow.Parse(text + pick(r, "", "", ",src=198.18.0.0/25", ",src=198.18.0.128/25", ",src=fd00::/8", ",src=198.18.0.1", ",src=0.0.0.0/0", ",src=fd00::1", ",src=fd00::/127") +
		pick(r, "", "", ",vlan=1", ",vlan=2") + pick(r, "", "", ",key=1", ",key=2"))
}

func randomSpec(r *rand.Rand) testframe.Spec {
	ends := pick(r, [2]string{"198.18.0.1", "198.18.0.2"}, [2]string{"198.18.0.200", "198.18.0.3"}, [2]string{"fd00::1", "fd00::2"},
		[2]string{"198.18.0.5", "198.18.0.2"}, [2]string{"fd00::3", "fd00::4"})
	s := testframe.Spec{
		Src: netip.AddrPortFrom(netip.MustParseAddr(ends[0]), 5), Dst: netip.AddrPortFrom(netip.MustParseAddr(ends[1]), pick[uint16](r, 1, 2, 3, 4, 300, 700, 701, 60001)),
		Tunnel:    pick(r, testframe.None, testframe.None, testframe.GRE, testframe.GREEthernet, testframe.ERSPAN2, testframe.VXLAN, testframe.Geneve, testframe.GeneveIP),
		OuterPort: pick[uint16](r, 4789, 4789, 6081, 700), OuterDst: pick(r, netip.Addr{}, netip.Addr{}, netip.MustParseAddr("fd00::2")),
		VLANs: pick(r, nil, []uint16{1}, []uint16{2, 1}), Key: pick[uint32](r, 0, 1, 2),
	}
	s.Checksum = s.Tunnel >= testframe.VXLAN // a plain rule needs one on IPv6
	return s.Filled()
}

var tunnelOf = map[testframe.Tunnel]flow.Tunnel{
	testframe.GRE: flow.GRE, testframe.GREEthernet: flow.GRE, testframe.ERSPAN2: flow.ERSPAN,
	testframe.VXLAN: flow.VXLAN, testframe.Geneve: flow.Geneve, testframe.GeneveIP: flow.Geneve,
}

// matches is the documentation of a rule, read literally.
func matches(r flow.Rule, s testframe.Spec) bool {
	tunnel := tunnelOf[s.Tunnel]
	if s.Tunnel >= testframe.VXLAN {
		if r.Tunnel == flow.NoTunnel { // the outer datagram is one like any other
			return matches(r, testframe.Spec{Src: netip.AddrPortFrom(s.OuterSrc, 1), Dst: netip.AddrPortFrom(s.OuterDst, s.OuterPort), VLANs: s.VLANs})
		}
		if r.Tunnel == flow.Geneve && tunnel == flow.VXLAN {
			// VXLAN's flags read as 32 bytes of options, followed by no known protocol.
			tunnel = map[bool]flow.Tunnel{true: flow.Geneve}[r.Everything]
		}
		if r.TunnelPort() != s.OuterPort {
			return false
		}
	}
	src, dst := s.Src.Addr(), s.Dst.Addr()
	if r.Everything {
		src = s.OuterSrc
	}
	return r.Tunnel == tunnel && (r.Port == 0 || r.Port <= s.Dst.Port() && s.Dst.Port() <= max(r.Port, r.LastPort)) &&
		(!r.Addr.IsValid() || r.Addr == dst || r.Addr.IsUnspecified() && r.Addr.Is4() == dst.Is4()) &&
		(!r.Src.IsValid() || r.Src.Contains(src)) && (r.VLAN == 0 || len(s.VLANs) > 0 && s.VLANs[0] == r.VLAN) && (!r.HasKey || r.Key == s.Key)
}

// TestRandomRules also shows that rules which do not overlap share no packet.
func TestRandomRules(t *testing.T) {
	random, buffer, hits := rand.New(rand.NewPCG(1, 1)), testutil.Mapped(t, 1<<17), 0
	for range 200 {
		var rules []flow.Rule
		for range 30 {
			if r, err := randomRule(random); err == nil && !slices.ContainsFunc(rules, r.Overlaps) {
				rules = append(rules, r)
			}
		}
		table := tableOf(rules...)
		for range 50 {
			s := randomSpec(random)
			var want, got []int
			for i, r := range rules {
				if matches(r, s) {
					want = append(want, i)
				}
			}
			var d packet.Desc
			if table.Frame(buffer[:copy(buffer, s.Build())], 0, &d) == drop.None {
				got = []int{int(d.Flow)}
				hits++
			}
			if !slices.Equal(got, want) {
				t.Fatalf("%+v went to %v, want %v, of %v", s, got, want, rules)
			}
		}
	}
	if hits < 1000 {
		t.Errorf("only %d packets found a flow", hits)
	}
}

func FuzzFrame(f *testing.F) {
	buffer := testutil.Mapped(f, 1<<17)
	tables := []*Table{
		tableOf(flow.MustParse("udp:*"), flow.MustParse("gre/udp:*"), flow.MustParse("erspan/udp:*")),
		tableOf(flow.MustParse("gre"), flow.MustParse("erspan"), flow.MustParse("vxlan"), flow.MustParse("geneve")),
		tableOf(flow.MustParse("vxlan/udp:*"), flow.MustParse("geneve/udp:*"), flow.MustParse("geneve,port=4789"), flow.MustParse("udp:6000-7000")),
	}
	for tunnel := testframe.None; tunnel <= testframe.GeneveIP; tunnel++ {
		f.Add(testframe.Spec{Tunnel: tunnel, Options: true, Checksum: true, Dst: netip.MustParseAddrPort("[fd00::2]:9")}.Build(), uint8(tunnel))
	}
	f.Fuzz(func(t *testing.T, frame []byte, trust uint8) {
		frame = buffer[:copy(buffer[:0xffff], frame)]
		for _, table := range tables {
			var d packet.Desc
			if table.Frame(frame, packet.Trust(trust), &d) != drop.None {
				continue
			}
			if id, ok := table.FlowOf(&d); !ok || id != d.Flow {
				t.Fatalf("%+v is said to meet rule %d, %v: %x", d, id, ok, frame)
			}
			whole := slices.Concat(d.Head(), d.Tail())
			if !bytes.Equal(whole, frame) || !d.Src().IsValid() || int(d.IPAt)+packet.IPv4Size > len(frame) {
				t.Fatalf("%+v does not describe %x", d, frame)
			}
		}
	})
}
