package mlx5_test

import (
	"net"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5"
	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
)

type spec = testframe.Spec

var (
	at   = netip.MustParseAddrPort
	addr = netip.MustParseAddr
)

const gre, teb, vxlan, geneve = testframe.GRE, testframe.GREEthernet, testframe.VXLAN, testframe.Geneve

var ruleForms = []struct {
	rule string
	// The card steers the first two kinds, and software then refuses the second.
	delivered, refused, left []spec
}{
	{
		rule:      "udp:9000",
		delivered: []spec{{}, {Dst: at("[fd00::2]:9000"), Options: true}, {VLANs: []uint16{3, 4}, Options: true}},
		left:      []spec{{Dst: at("198.18.0.2:9001")}, {Src: at("198.18.0.1:9000"), Dst: at("198.18.0.2:1")}, {Dst: at("198.18.0.3:9000")}, {DstMAC: net.HardwareAddr{2, 0, 0, 0, 0, 3}}, {Tunnel: gre}},
	},
	{rule: "udp:*", delivered: []spec{{Dst: at("198.18.0.2:1")}, {Dst: at("[fd00::2]:65535")}}, left: []spec{{Tunnel: gre}}},
	{
		rule: "udp:8999-9002", delivered: []spec{{Dst: at("198.18.0.2:8999")}, {}, {Dst: at("[fd00::2]:9002")}},
		left: []spec{{Dst: at("198.18.0.2:8998")}, {Dst: at("198.18.0.2:9003")}},
	},
	{
		rule: "vxlan/udp:9000,key=7",
		delivered: []spec{
			{Tunnel: vxlan, Key: 7}, {Tunnel: vxlan, Key: 7, OuterDst: addr("fd00::2"), InnerVLAN: 3},
			{Tunnel: vxlan, Key: 7, Dst: at("[fd00::77]:9000")}, {Tunnel: vxlan, Key: 7, MPLS: []uint32{16}},
		},
		left: []spec{{}, {Tunnel: vxlan, Key: 7 << 8}, {Tunnel: vxlan, Key: 7, Dst: at("198.18.0.2:1")}, {Tunnel: vxlan, Key: 7, OuterPort: 8472}, {Tunnel: geneve, Key: 7}},
	},
	{rule: "vxlan", delivered: []spec{{Tunnel: vxlan}, {Tunnel: vxlan, Key: 5, MPLS: []uint32{16}}}, left: []spec{{}, {Tunnel: geneve}}},
	{rule: "vxlan,port=8472,key=7", delivered: []spec{{Tunnel: vxlan, Key: 7, OuterPort: 8472}}, refused: []spec{{Tunnel: vxlan, Key: 8, OuterPort: 8472}}, left: []spec{{Tunnel: vxlan, Key: 7}}},
	{
		rule:      "geneve/udp:9000-9001,key=7",
		delivered: []spec{{Tunnel: geneve, Key: 7}, {Tunnel: testframe.GeneveIP, Key: 7, GeneveOptions: 8, Dst: at("[fd00::77]:9001")}},
		left:      []spec{{Tunnel: geneve, Key: 8}, {Tunnel: geneve, Key: 7, Dst: at("198.18.0.2:9002")}, {Tunnel: vxlan, Key: 7}},
	},
	{rule: "udp:198.18.0.9:9000", delivered: []spec{{Dst: at("198.18.0.9:9000")}}, left: []spec{{}}},
	{rule: "udp:0.0.0.0:9000", delivered: []spec{{}}, left: []spec{{Dst: at("[fd00::2]:9000")}}},
	{rule: "udp:[::]:9000", delivered: []spec{{Dst: at("[fd00::2]:9000")}}, left: []spec{{}}},
	{rule: "udp:239.129.2.3:9000", delivered: []spec{{Dst: at("239.129.2.3:9000"), DstMAC: net.HardwareAddr{1, 0, 0x5e, 1, 2, 3}}}, left: []spec{{}}},
	{rule: "udp:[ff02::1]:5000", delivered: []spec{{Dst: at("[ff02::1]:5000"), DstMAC: net.HardwareAddr{0x33, 0x33, 0, 0, 0, 1}}}, left: []spec{{Dst: at("[fd00::2]:5000")}}},
	{rule: "udp:9000,src=198.19.0.0/17", delivered: []spec{{Src: at("198.19.127.1:1")}}, left: []spec{{Src: at("198.19.128.1:1")}, {Src: at("[fd00::1]:1")}}},
	{rule: "udp:9000,src=fd01::/16", delivered: []spec{{Src: at("[fd01::5]:1")}}, left: []spec{{Src: at("[fd00::5]:1")}, {}}},
	{rule: "udp:9000,vlan=300", delivered: []spec{{VLANs: []uint16{300}}}, left: []spec{{}, {VLANs: []uint16{44}}, {VLANs: []uint16{1, 300}}}},
	{
		rule: "gre/udp:9000",
		delivered: []spec{
			{Tunnel: gre}, {Tunnel: gre, Checksum: true, Sequence: true, Key: 5}, {Tunnel: teb, InnerVLAN: 9},
			{Tunnel: gre, OuterDst: addr("fd00::2"), Dst: at("198.19.0.1:9000")}, {Tunnel: teb, Dst: at("[fd00::77]:9000")},
		},
		left: []spec{{}, {Tunnel: gre, Dst: at("198.18.0.2:9001")}, {Tunnel: gre, OuterDst: addr("198.18.0.3")}, {Tunnel: testframe.ERSPAN2}},
	},
	{
		rule:      "gre/udp:198.19.0.2:9000,key=7,src=198.18.0.0/24",
		delivered: []spec{{Tunnel: gre, Key: 7, Dst: at("198.19.0.2:9000"), OuterSrc: addr("fd00::1")}},
		left:      []spec{{Tunnel: gre, Key: 7}, {Tunnel: gre, Key: 7 << 24, Dst: at("198.19.0.2:9000")}, {Tunnel: gre, Key: 7, Dst: at("198.19.0.2:9000"), Src: at("198.18.1.1:1")}},
	},
	{rule: "gre/udp:*,key=0", refused: []spec{{Tunnel: gre}}, left: []spec{{Tunnel: gre, Key: 1}}},
	{rule: "gre", delivered: []spec{{Tunnel: gre}, {Tunnel: teb, OuterSrc: addr("fd00::1")}}, refused: []spec{{Tunnel: testframe.ERSPAN2}}, left: []spec{{}}},
	{
		rule:      "gre,key=7,src=198.19.0.0/16",
		delivered: []spec{{Tunnel: gre, Key: 7, OuterSrc: addr("198.19.0.1")}},
		left:      []spec{{Tunnel: gre, Key: 7, Src: at("198.19.0.1:1")}, {Tunnel: gre, OuterSrc: addr("198.19.0.1")}},
	},
	{rule: "erspan", delivered: []spec{{Tunnel: testframe.ERSPAN1}, {Tunnel: testframe.ERSPAN2}, {Tunnel: testframe.ERSPAN3Platform}}, left: []spec{{Tunnel: gre}, {}}},
	{
		rule:      "erspan/udp:9000,key=5",
		delivered: []spec{{Tunnel: testframe.ERSPAN2, Key: 5}, {Tunnel: testframe.ERSPAN3, Key: 5, OuterSrc: addr("fd00::1")}},
		refused:   []spec{{Tunnel: testframe.ERSPAN2, Key: 6}, {Tunnel: testframe.ERSPAN2, Key: 5, Dst: at("198.18.0.2:1")}},
		left:      []spec{{Tunnel: gre, Key: 5}},
	},
}

func TestRuleForms(t *testing.T) {
	for _, c := range ruleForms {
		t.Run(c.rule, func(t *testing.T) {
			toKernel := 0
			r := start(t, softnic.Config{ToKernel: func([]byte) { toKernel++ }}, 3, c.rule)
			for _, s := range c.delivered {
				r.receive(s.Build(), softnic.Queued)
				if got := r.drain(); len(got) != 1 || got[0].dst != s.Filled().Dst {
					t.Errorf("%+v gave %+v", s, got)
				}
			}
			for _, s := range c.refused {
				r.receive(s.Build(), softnic.Queued)
			}
			for _, s := range c.left {
				r.receive(s.Build(), softnic.Unsteered)
			}
			if got := r.drain(); len(got) != 0 || int(r.drops.Named()["no_flow"]) != len(c.refused) || toKernel != len(c.left) {
				t.Errorf("delivered %+v, dropped %v and left %d to the kernel", got, r.drops.Named(), toKernel)
			}
		})
	}
}

func TestLesserCardsDeliverTheSame(t *testing.T) {
	for _, cfg := range []softnic.Config{{NoGRE: true}, {NoUDPTunnels: true}, {NoMatchers: true}} {
		r := start(t, cfg, 3)
		for _, c := range ruleForms {
			testutil.Check(t, r.steer(c.rule))
			for _, s := range slices.Concat(c.delivered, c.refused, c.left) {
				r.card.Receive(s.Build())
			}
			if got := r.drain(); len(got) != len(c.delivered) {
				t.Errorf("%s on %+v: delivered %+v", c.rule, cfg, got)
			}
		}
	}
}

func TestScopes(t *testing.T) {
	r := start(t, softnic.Config{}, 1)
	testutil.Check(t, r.steerIn(backend.Scope{Promiscuous: true}, "udp:9000", "gre/udp:9000"))
	foreign := net.HardwareAddr{2, 9, 9, 9, 9, 9}
	r.receive(spec{DstMAC: foreign, Dst: at("198.19.1.1:9000")}.Build(), softnic.Queued)
	r.receive(spec{DstMAC: foreign, Tunnel: gre, OuterDst: addr("fd77::1")}.Build(), softnic.Queued)

	tagged := hostScope
	tagged.VLAN = 7
	testutil.Check(t, r.steerIn(tagged, "udp:9000"))
	r.receive(spec{VLANs: []uint16{7}}.Build(), softnic.Queued)
	r.receive(spec{}.Build(), softnic.Unsteered)
}

func (r *rig) takes(port uint16) bool {
	defer r.drain()
	return r.card.Receive(spec{Dst: netip.AddrPortFrom(addr("198.18.0.2"), port)}.Build()) == softnic.Queued
}

func TestRulesComeAndGo(t *testing.T) {
	r := start(t, softnic.Config{}, 2, "udp:1", "erspan/udp:1", "erspan/udp:2")
	installed, calls := r.card.Rules(), r.card.Calls()
	testutil.Check(t, r.steer("udp:1", "erspan/udp:2"))
	if r.card.Rules() != installed || r.card.Calls() != calls {
		t.Error("removing a flow touched rules that another still needs")
	}
	testutil.Check(t, r.steer("udp:2"))
	if r.takes(1) || !r.takes(2) {
		t.Error("the rule was not replaced")
	}
	testutil.Check(t, r.steer())
	if r.takes(2) || r.card.Rules() != 0 {
		t.Errorf("%d rules are left", r.card.Rules())
	}
}

func TestAFailedChangeIsRolledBack(t *testing.T) {
	r := start(t, softnic.Config{}, 1, "udp:1", "udp:2")
	installed := r.card.Rules()
	testutil.Check(t, r.steer("udp:1", "udp:2", "gre")) // which leaves its matchers
	testutil.Check(t, r.steer("udp:1", "udp:2"))
	for n := 1; ; n++ {
		r.card.FailCall(r.card.Calls()+n, unix.ENOSPC)
		err := r.steer("udp:1", "udp:2", "udp:3", "gre")
		if err == nil {
			if r.card.FailCall(r.card.Calls()+1, 0); n != r.card.Rules()-installed+1 {
				t.Errorf("the change took %d calls", n-1)
			}
			return
		}
		wantError(t, err, unix.ENOSPC, "flow rule")
		if r.card.Rules() != installed || !r.takes(1) || !r.takes(2) || r.takes(3) {
			t.Fatalf("after call %d failed there are %d rules, want the first %d", n, r.card.Rules(), installed)
		}
	}
}

func TestASecondProcessIsRefusedTheSameRule(t *testing.T) {
	first := start(t, softnic.Config{}, 1, "udp:9000")
	second := open(t, first.card, 1, mlx5.Options{}, "udp:9001")
	wantError(t, second.steer("udp:9001", "udp:9000"), host.ErrInUse, "another process")
	if faults := first.card.TakeFaults(); len(faults) != 1 {
		t.Errorf("faults %q, want only the refusal", faults)
	}
	first.receive(datagram("x"), softnic.Queued)
	if len(first.drain()) != 1 || len(second.drain()) != 0 || !second.takes(9001) {
		t.Error("the refusal disturbed the rules")
	}
}

func TestWidenCoversWhatIsSteered(t *testing.T) {
	whole := func(tunnel flow.Tunnel) flow.Rule { return flow.Rule{Tunnel: tunnel, Everything: true} }
	port := func(tunnel flow.Tunnel) flow.Rule { return flow.Rule{Tunnel: tunnel, Port: 1} }
	capable, plain := start(t, softnic.Config{}, 1), start(t, softnic.Config{NoGRE: true}, 1)
	for i, c := range []struct{ got, want []flow.Rule }{
		{capable.Info().Widen(port(flow.GRE)), []flow.Rule{port(flow.GRE)}},
		{capable.Info().Widen(port(flow.ERSPAN)), []flow.Rule{whole(flow.ERSPAN)}},
		{plain.Info().Widen(port(flow.NoTunnel)), []flow.Rule{port(flow.NoTunnel)}},
		{plain.Info().Widen(port(flow.GRE)), []flow.Rule{whole(flow.GRE), whole(flow.ERSPAN)}},
	} {
		if !slices.Equal(c.got, c.want) {
			t.Errorf("case %d: got %v, want %v", i, c.got, c.want)
		}
	}
}

// The card itself objects to rules that would deliver twice.
func TestOverlappingRulesDeliverOnce(t *testing.T) {
	group := spec{Dst: at("239.1.2.3:9000"), DstMAC: net.HardwareAddr{1, 0, 0x5e, 1, 2, 3}}
	for _, c := range []struct {
		frame spec
		rules []string
	}{
		{spec{}, []string{"udp:9000", "udp:*", "udp:198.18.0.2:9000", "udp:9000,src=0.0.0.0/0", "udp:9000,src=198.18.0.0/24"}},
		{group, []string{"udp:239.1.2.3:9000", "udp:239.1.2.3:*", "udp:239.1.2.3:9000,src=198.18.0.1/32"}},
		{spec{Tunnel: gre, Key: 7}, []string{"gre", "gre,key=7", "gre/udp:*", "gre/udp:9000"}},
		{spec{Tunnel: testframe.ERSPAN2}, []string{"erspan", "erspan/udp:9000"}},
		{spec{}, []string{"udp:9000", "udp:9000-9001", "udp:8999-9000", "udp:9000,tile=1"}},
		{spec{}, []string{"udp:9000,tile=0", "udp:9000,tile=1"}},
		{group, []string{"udp:239.1.2.3:9000", "udp:239.1.2.3:9000,tile=0", "udp:239.1.2.3:9000,tile=1"}},
		{spec{Tunnel: vxlan, Key: 7}, []string{"udp:4789", "vxlan", "vxlan,key=7", "vxlan/udp:*", "vxlan/udp:9000,tile=2"}},
	} {
		r := start(t, softnic.Config{}, 3)
		deliveredOnce := func(when string) {
			r.receive(c.frame.Build(), softnic.Queued)
			if got := r.drain(); len(got) != 1 {
				t.Fatalf("%s: %d deliveries", when, len(got))
			}
		}
		for _, old := range c.rules {
			for _, next := range c.rules {
				testutil.Check(t, r.steer(old))
				added := []flow.Rule{testutil.Must(flow.Parse(next))}
				testutil.Check(t, r.Add(added))
				deliveredOnce(old + " beside " + next)
				testutil.Check(t, r.steer(next))
				testutil.Check(t, r.Remove(added))
				deliveredOnce(next + " after " + old)
			}
		}
	}
}

func portRules(n int) (rules []flow.Rule) {
	for port := range uint16(n) {
		rules = append(rules, flow.Rule{Port: port + 1})
	}
	return rules
}

func TestAChangeCostsOnlyItsOwnCommands(t *testing.T) {
	r := start(t, softnic.Config{}, 1, "udp:*")
	rules := portRules(10_000)
	testutil.Check(t, r.Add(rules))
	testutil.Check(t, r.steer())
	calls := r.card.Calls()
	testutil.Check(t, r.Remove(rules[:100]))
	testutil.Check(t, r.Add(rules[:10]))
	if n := r.card.Calls() - calls; n != 110*len(hostScope.Addrs) {
		t.Errorf("%d commands", n)
	}
	if !r.takes(10) || r.takes(11) || r.takes(100) || !r.takes(101) || !r.takes(10_000) {
		t.Error("the wrong rules are installed")
	}
}

func BenchmarkAddAndRemove10000Rules(b *testing.B) {
	r := start(b, softnic.Config{}, 1)
	rules := portRules(10_000)
	for b.Loop() {
		testutil.Check(b, r.Add(rules))
		testutil.Check(b, r.Remove(rules))
	}
}

func TestEachCardHasItsOwnAddresses(t *testing.T) {
	cfg := softnic.Config{MAC: [6]byte{2, 0, 0, 0, 1, 2}, Addrs: []netip.Prefix{netip.MustParsePrefix("198.18.1.2/24")}, LinkIndex: 3}
	first := start(t, softnic.Config{}, 1, "udp:9000")
	second := start(t, cfg, 1)
	links := testutil.Must(second.card.Links())
	testutil.Check(t, second.steerIn(*backend.NewScope(links, links[0], false), "udp:9000"))
	frame := spec{DstMAC: cfg.MAC[:], Dst: at("198.18.1.2:9000")}.Build()
	first.receive(frame, softnic.Unsteered)
	second.receive(frame, softnic.Queued)
	if links[0].Index != 3 || second.Info().Netdev != second.card.Interface() {
		t.Errorf("link %+v, device %+v", links[0], second.Info())
	}
}
