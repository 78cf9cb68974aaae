package mlx5_test

import (
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend/mlx5"
	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
)

func parsed(texts ...string) (rules []flow.Rule) {
	for _, text := range texts {
		rules = append(rules, testutil.Must(flow.Parse(text)))
	}
	return rules
}

// fragments returns a frame's first IP packet as a first fragment and as a later one.
func fragments(s spec) (frames [][]byte) {
	for _, offsetAndFlags := range [][2][]byte{{{0x20, 0}, {0, 1}}, {{0, 100}, {3, 32}}} {
		frame := s.Build()
		if frame[14]>>4 == 4 {
			copy(frame[20:], offsetAndFlags[0])
		} else {
			frame = slices.Insert(frame, 54, frame[20], 0, offsetAndFlags[1][0], offsetAndFlags[1][1], 0, 0, 0, 9)
			frame[19] += 8
			frame[20] = unix.IPPROTO_FRAGMENT
		}
		frames = append(frames, frame)
	}
	return frames
}

func TestFragmentsStayWithTheKernel(t *testing.T) {
	v6 := addr("fd00::2")
	for _, cfg := range []softnic.Config{{}, {FirstFragments: true}, {NoGRE: true}, {NoMatchers: true}} {
		r := start(t, cfg, 1)
		for rule, frames := range map[string][]spec{
			"udp:*": {{}, {Dst: at("[fd00::2]:9000")}}, "udp:9000": {{}}, "udp:1-65535": {{}},
			"gre": {{Tunnel: gre}, {Tunnel: gre, OuterDst: v6}}, "gre,key=0": {{Tunnel: gre}}, "gre/udp:*": {{Tunnel: gre}},
			"erspan": {{Tunnel: testframe.ERSPAN2}}, "vxlan": {{Tunnel: vxlan}}, "geneve,key=0": {{Tunnel: geneve, OuterDst: v6}},
		} {
			testutil.Check(t, r.steer(rule))
			for _, s := range frames {
				for _, frame := range fragments(s) {
					if r.card.Receive(frame) != softnic.Unsteered {
						t.Errorf("%s on %+v took the fragment %x", rule, cfg, frame)
					}
				}
			}
		}
		if warned := len(r.Info().Warnings) > 0; warned != cfg.NoMatchers {
			t.Errorf("%+v warns %q", cfg, r.Info().Warnings)
		}
	}
}

func TestAVLANRuleTakesAServiceTag(t *testing.T) {
	frame := spec{VLANs: []uint16{7}}.Build()
	copy(frame[12:], "\x88\xa8")
	start(t, softnic.Config{}, 1, "udp:9000,vlan=7").receive(frame, softnic.Queued)
	// Specifications ask for an 802.1Q tag, whatever they are given.
	start(t, softnic.Config{NoMatchers: true}, 1, "udp:9000,vlan=7").receive(frame, softnic.Unsteered)
}

func TestRangesTakeJustTheirPorts(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	r := start(t, softnic.Config{}, 1)
	for round := range 40 {
		first := 1 + random.IntN(65534)
		last := min(first+1+random.IntN(1<<(round%17)), 65535)
		testutil.Check(t, r.steer(fmt.Sprintf("udp:0.0.0.0:%d-%d", first, last)))
		ports := []int{first - 1, first, first + 1, last - 1, last, last + 1, first + random.IntN(last-first), random.IntN(65536)}
		for _, port := range ports {
			if port > 0 && port <= 65535 && r.takes(uint16(port)) != (first <= port && port <= last) {
				t.Fatalf("%d-%d is wrong about port %d", first, last, port)
			}
		}
		if n := r.card.Rules(); n > 30 {
			t.Fatalf("%d-%d takes %d rules", first, last, n)
		}
	}
}

// tilesOf returns the tiles that get a frame from 32 source ports.
func (r *rig) tilesOf(s spec) (tiles []int) {
	r.t.Helper()
	for port := range uint16(32) {
		s.Src = netip.AddrPortFrom(addr("198.18.0.1"), 1000+port)
		r.receive(s.Build(), softnic.Queued)
	}
	got := r.drain()
	if len(got) != 32 {
		r.t.Fatalf("%d of 32 packets were delivered", len(got))
	}
	for _, d := range got {
		tiles = append(tiles, d.tile)
	}
	return slices.Compact(tiles)
}

func TestUDPTunnelsAreSpreadByTheirInnerHeaders(t *testing.T) {
	r := start(t, softnic.Config{}, 3, "vxlan", "geneve/udp:9000,key=7")
	for _, s := range []spec{{Tunnel: vxlan, OuterSrcPort: 5}, {Tunnel: geneve, Key: 7, OuterSrcPort: 5}} {
		if tiles := r.tilesOf(s); len(tiles) != 3 {
			t.Errorf("%+v went to tiles %v", s, tiles)
		}
	}
}

func TestAPlacedRuleLeadsToItsTile(t *testing.T) {
	group := spec{Dst: at("239.1.2.3:9000"), DstMAC: net.HardwareAddr{1, 0, 0x5e, 1, 2, 3}}
	for _, cfg := range []softnic.Config{{DEVX: true}, {NoMatchers: true}} {
		r := start(t, cfg, 3)
		unplaced := parsed("udp:*", "udp:239.1.2.3:*", "gre/udp:*", "vxlan")
		testutil.Check(t, r.Add(unplaced))
		for rule, s := range map[string]spec{"udp:9000": {}, "udp:239.1.2.3:9000": group, "gre": {Tunnel: gre}, "vxlan/udp:9000": {Tunnel: vxlan}} {
			testutil.Check(t, r.steer())
			for _, tile := range []int{2, 0} {
				testutil.Check(t, r.steer(fmt.Sprintf("%s,tile=%d", rule, tile)))
				if tiles := r.tilesOf(s); !slices.Equal(tiles, []int{tile}) {
					t.Errorf("%s,tile=%d went to tiles %v", rule, tile, tiles)
				}
			}
		}
	}
}

func TestPlacementsThatTheCardCannotKeepAreRefused(t *testing.T) {
	r := start(t, softnic.Config{}, 2, "udp:239.1.2.3:9000,tile=0", "erspan,key=1,tile=0")
	installed := r.card.Rules()
	wantError(t, r.Add(parsed("udp:1,tile=1", "udp:2,tile=2")), nil, "there are 2 tiles")
	wantError(t, r.Add(parsed("udp:*,tile=1")), nil, "the same tile=")
	wantError(t, r.Add(parsed("erspan,key=2,tile=1")), nil, "the same tile=")
	if r.card.Rules() != installed {
		t.Error("a refusal left rules behind")
	}
	testutil.Check(t, r.Add(parsed("udp:1-2,tile=0", "udp:239.1.2.4:9000,tile=1")))
}

func TestAMoveBetweenTilesSurvivesAnyFailure(t *testing.T) {
	for n := 1; n <= 8; n++ {
		r := start(t, softnic.Config{}, 2, "udp:0.0.0.0:9000,tile=0")
		testutil.Check(t, r.Add(parsed("udp:0.0.0.0:9000,tile=1")))
		r.card.FailCall(r.card.Calls()+n, unix.ENOSPC)
		_ = r.Remove(r.rules) // whether it fails depends on n
		r.card.FailCall(r.card.Calls()+1, 0)
		r.tilesOf(spec{})
		r.card.FailCall(r.card.Calls()+2, 0)
		if err := r.Remove(nil); err != nil {
			testutil.Check(t, r.Remove(nil))
		}
		if tiles := r.tilesOf(spec{}); !slices.Equal(tiles, []int{1}) {
			t.Errorf("after call %d failed, packets go to tiles %v", n, tiles)
		}
	}
}

func TestMatchedCounts(t *testing.T) {
	r := start(t, softnic.Config{DEVX: true}, 1, "udp:9000", "udp:1-2", "erspan/udp:1", "erspan/udp:2")
	want := func(packets uint64, known bool, rules ...string) {
		t.Helper()
		if got, ok := r.Matched(parsed(rules...)); got != packets || ok != known {
			t.Errorf("%q matched %d, %v; want %d, %v", rules, got, ok, packets, known)
		}
	}
	r.receive(spec{Tunnel: testframe.ERSPAN2}.Build(), softnic.Queued)
	r.receive(spec{Dst: at("[fd00::2]:2")}.Build(), softnic.Queued)
	for range ringSize {
		r.card.Receive(spec{}.Build()) // the last two find no room
	}
	want(ringSize, true, "udp:9000")
	want(ringSize+1, true, "udp:9000", "udp:1-2")
	want(1, true, "erspan/udp:1", "erspan/udp:2")
	want(0, false, "erspan/udp:1")
	want(0, false, "udp:3")

	r.drain()
	narrower := hostScope
	narrower.Addrs = narrower.Addrs[:1]
	testutil.Check(t, r.steerIn(narrower, "udp:1-2", "erspan/udp:2"))
	r.receive(spec{Tunnel: testframe.ERSPAN2}.Build(), softnic.Queued)
	want(1, true, "udp:1-2")
	want(1, true, "erspan/udp:2")

	many := portRules(300)[2:]
	testutil.Check(t, r.Add(many))
	if _, ok := r.Matched(many); ok {
		t.Error("the counters have no limit")
	}
	off := open(t, newCard(t, softnic.Config{DEVX: true}), 1, mlx5.Options{NoFlowCounters: true}, "udp:1")
	if _, ok := off.Matched(off.rules); ok {
		t.Error("NoFlowCounters did nothing")
	}
}
