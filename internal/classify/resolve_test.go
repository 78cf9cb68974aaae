package classify

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// Among thousands of rules some share a bucket, which the small random tables seldom do.
func TestResolveInACrowd(t *testing.T) {
	const size, frameSize = 3000, 64
	random := rand.New(rand.NewPCG(5, 6))
	// Consecutive addresses would each get a bucket of their own.
	source := func(n int) netip.Addr {
		scattered := mix(uint64(n*n), root3)
		return netip.AddrFrom4([4]byte{byte(scattered), byte(scattered >> 8), byte(n >> 8), byte(n)})
	}
	ruleFor := func(n int) flow.Rule { return flow.Rule{Port: 9, Src: netip.PrefixFrom(source(n), 32)} }
	table, memory := New(crowdOf(ruleFor, size)), testutil.Mapped(t, 2*size*frameSize+HeadSize)
	frame := testframe.Spec{Dst: netip.AddrPortFrom(host(1), 9)}.Build()
	l, g := layoutOf(frame, testframe.None), table.overIP[flow.NoTunnel].ports[0].groupsAt(9)
	var descs []packet.Desc
	for i, n := range append(random.Perm(size), size, 0) { // no rule has the last but one
		copy(frame[l.IPAt+src4At:], source(n).AsSlice())
		copy(memory[i*frameSize:], frame)
		descs = append(descs, packet.Desc{Frame: mem.Addr(memory[i*frameSize:]), Flow: searchGroups})
	}
	inGo, inRounds := slices.Clone(descs), slices.Clone(descs)
	n, flows := table.resolveOnePort(&l, table.PortsOf(&l), descs)
	nInGo, flowsInGo := resolveGroup4InGo(inGo, uintptr(l.IPAt)+src4At, g.addrMask4, g.scope, table.hash.pages)
	for some := range slices.Chunk(inRounds, searchSize) {
		table.searchMany(&l, table.PortsOf(&l), some)
	}
	if n != size || nInGo != n || flows != flowsInGo || !slices.Equal(descs, inGo) || !slices.Equal(descs[:n], inRounds[:n]) {
		t.Fatalf("resolved %d with flows %#x, and in Go %d with %#x", n, flows, nInGo, flowsInGo)
	}
	for _, d := range descs[:n] {
		if src := head(&d)[l.IPAt+src4At:]; d.Flow != be.Uint16(src[2:]) {
			t.Fatalf("%v went to flow %d", src[:4], d.Flow)
		}
	}
}

// BenchmarkFrame gives the cost of the general path.
func BenchmarkFrame(b *testing.B) {
	memory := testutil.Mapped(b, 4096)
	for rule, s := range map[string]testframe.Spec{
		"udp:9000":             {},
		"udp:9000,vlan=5":      {VLANs: []uint16{5}},
		"udp:[fd00::2]:9000":   {Dst: netip.MustParseAddrPort("[fd00::2]:9000")},
		"gre/udp:9000":         {Tunnel: testframe.GRE},
		"vxlan/udp:9000,key=0": {Tunnel: testframe.VXLAN},
	} {
		table := tableOf(flow.MustParse(rule))
		b.Run(rule, func(b *testing.B) {
			frame := memory[:copy(memory, s.Build())]
			var d packet.Desc
			for b.Loop() {
				if reason := table.Frame(frame, 0, &d); reason != drop.None {
					b.Fatal(reason)
				}
			}
		})
	}
}

// BenchmarkResolve gives the time for one packet, of a random mix that is too long
// for the processor to learn.
func BenchmarkResolve(b *testing.B) {
	v6 := func(a netip.Addr) netip.Addr {
		return netip.AddrFrom16([16]byte(append([]byte{0xfd, 11: 0}, a.AsSlice()...)))
	}
	from := func(a netip.Addr, bits int) flow.Rule {
		return flow.Rule{Port: 9000, Src: netip.PrefixFrom(a, bits).Masked()}
	}
	for name, ruleFor := range map[string]func(a netip.Addr, n int) flow.Rule{
		"sources":  func(a netip.Addr, _ int) flow.Rule { return from(a, 32) },
		"sources6": func(a netip.Addr, _ int) flow.Rule { return from(v6(a), 128) },
		"prefixes": func(a netip.Addr, n int) flow.Rule { return from(a, 32-2*(n%3)) },
		"ports":    func(a netip.Addr, n int) flow.Rule { return flow.Rule{Addr: a, Port: uint16(5000 + n)} },
	} {
		for _, size := range []int{1024, 10240} {
			b.Run(fmt.Sprintf("%s/%d", name, size), func(b *testing.B) {
				random := rand.New(rand.NewPCG(1, 2))
				var entries []Entry
				for n, at := range random.Perm(1 << 16)[:size] {
					entries = append(entries, Entry{Rule: ruleFor(host(at), n)})
				}
				benchmarkResolve(b, random, entries)
			})
		}
	}
}

func benchmarkResolve(b *testing.B, random *rand.Rand, entries []Entry) {
	const burst, frameSize = 64, 64
	table, memory := New(entries), testutil.Mapped(b, len(entries)*frameSize+HeadSize)
	for i, e := range entries {
		s := testframe.Spec{Src: netip.AddrPortFrom(e.Rule.Src.Addr(), 1)}
		if !e.Rule.Src.IsValid() {
			s = testframe.Spec{Dst: netip.AddrPortFrom(e.Rule.Addr, e.Rule.Port)}
		}
		copy(memory[i*frameSize:], s.Build())
	}
	l := layoutOf(memory, testframe.None)
	order, descs := make([]uint16, 1<<18), make([]packet.Desc, burst)
	for i := range order {
		order[i] = uint16(random.IntN(len(entries)))
	}
	b.ResetTimer()
	for done := 0; done < b.N; done += burst {
		for i, n := range order[done%len(order):][:burst] {
			descs[i].Frame = mem.Addr(memory) + uintptr(n)*frameSize
			descs[i].Flow = searchGroups
		}
		if n, _, _ := table.Resolve(&l, descs); n != burst {
			b.Fatalf("packet %d found no flow", n)
		}
	}
}
