package classify

import (
	"cmp"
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

func namesAddr(r flow.Rule) bool { return r.Addr.IsValid() && !r.Addr.IsUnspecified() }

// rank is the package's documentation of precedence, read literally.
func rank(e Entry) []int {
	r := e.Rule
	one := func(has bool) int { return map[bool]int{true: 1}[has] }
	first, last := r.Ports()
	return []int{
		one(r.Tunnel != flow.NoTunnel), one(r.Tunnel == flow.VXLAN), one(!r.Everything), -int(last - first), -int(first),
		one(namesAddr(r)), max(r.Src.Bits(), 0), one(r.HasKey), one(r.VLAN != 0),
		one(r.Addr.IsValid() || r.Src.IsValid()), one(r.Interface != ""), -int(e.Flow),
	}
}

// reference returns the flow that takes s, or -1, by looking at every entry.
func reference(entries []Entry, s testframe.Spec) int {
	best := -1
	for i, e := range entries {
		if matches(e.Rule, s) && (best < 0 || slices.Compare(rank(e), rank(entries[best])) > 0) {
			best = i
		}
	}
	if best < 0 {
		return -1
	}
	return int(entries[best].Flow)
}

// fastReference is reference for the fast paths, which read a frame in one way only.
func fastReference(entries []Entry, s testframe.Spec) int {
	if s.Tunnel == testframe.None && slices.ContainsFunc(entries, func(e Entry) bool { return e.Rule.TunnelPort() == s.Dst.Port() }) {
		return -1
	}
	return reference(slices.DeleteFunc(slices.Clone(entries), func(e Entry) bool { return e.Rule.Tunnel != tunnelOf[s.Tunnel] }), s)
}

func orNone(id uint16, ok bool) int {
	if !ok {
		return -1
	}
	return int(id)
}

// A snapshot is a table and the entries that it should hold.
type snapshot struct {
	table   *Table
	entries []Entry
}

// editRandomly makes tables from one another, and then holds them all to the
// reference, so that an edit which changes an earlier table shows too.
func editRandomly(t *testing.T, random *rand.Rand, buffer []byte) {
	snapshots := []snapshot{{table: New(nil)}}
	editor, entries := snapshots[0].table.Edit(), []Entry(nil)
	for range 8 {
		if random.IntN(3) == 0 {
			from := pick(random, snapshots...)
			editor, entries = from.table.Edit(), slices.Clone(from.entries)
		}
		for range random.IntN(pick(random, 4, 60)) {
			entries = editOnce(t, random, editor, entries)
		}
		snapshots = append(snapshots, snapshot{editor.Table(), slices.Clone(entries)})
	}
	for _, s := range snapshots {
		fallback := pick(random, snapshots...)
		for range 10 {
			checkPacket(t, s, fallback, randomSpec(random), buffer)
		}
		checkBurst(t, random, s, buffer)
	}
}

func editOnce(t *testing.T, random *rand.Rand, editor *Editor, entries []Entry) []Entry {
	rule, err := randomRule(random)
	if err != nil {
		return entries
	}
	rule.Interface = pick(random, "", "", "a", "b")
	found, ok := editor.Overlapping(rule)
	want := slices.ContainsFunc(entries, func(e Entry) bool { return e.Rule.Overlaps(rule) })
	if ok != want || ok && (!found.Rule.Overlaps(rule) || !slices.Contains(entries, found)) {
		t.Fatalf("Overlapping(%v) = %v, %v among %v", rule, found, ok, entries)
	}
	others := slices.DeleteFunc(slices.Clone(entries), func(e Entry) bool { return !e.Rule.Overlaps(rule) })
	if all := slices.Collect(editor.AllOverlapping(rule)); len(all) != len(others) {
		t.Fatalf("AllOverlapping(%v) = %v, want %v", rule, all, others)
	}
	for _, e := range entries {
		if rule.Overlaps(e.Rule) && MoreSpecific(rule, e.Rule) != slices.Compare(rank(Entry{Rule: rule}), rank(Entry{Rule: e.Rule})) {
			t.Fatalf("MoreSpecific(%v, %v) = %d", rule, e.Rule, MoreSpecific(rule, e.Rule))
		}
	}
	entry := Entry{rule, uint16(random.IntN(MaxFlows))}
	if len(entries) > 0 && random.IntN(3) == 0 {
		entry = pick(random, entries...)
	}
	if random.IntN(3) > 0 {
		editor.Add(entry)
		return append(entries, entry)
	}
	editor.Remove(entry)
	if i := slices.Index(entries, entry); i >= 0 {
		return slices.Delete(entries, i, i+1)
	}
	return entries
}

func checkPacket(t *testing.T, s, fallback snapshot, spec testframe.Spec, buffer []byte) {
	want := reference(s.entries, spec)
	if want < 0 {
		want = reference(fallback.entries, spec)
	}
	var d packet.Desc
	table := s.table.Or(fallback.table)
	reason := table.Frame(buffer[:copy(buffer, spec.Build())], 0, &d)
	if got := orNone(d.Flow, reason == drop.None); got != want {
		t.Fatalf("%+v went to %d, want %d, of %v or %v", spec, got, want, s.entries, fallback.entries)
	}
	if want >= 0 && orNone(table.FlowOf(&d)) != want {
		t.Fatalf("FlowOf(%+v) = %d, want %d, of %v or %v", spec, orNone(table.FlowOf(&d)), want, s.entries, fallback.entries)
	}
	if spec.Tunnel != testframe.None || table.Opens(spec.Dst.Port()) != flow.NoTunnel {
		return
	}
	datagram := Datagram{Src: spec.Src.Addr(), Dst: spec.Dst.Addr(), Port: spec.Dst.Port(), VLAN: packet.FirstVLAN(buffer)}
	if got := orNone(table.Find(&datagram)); got != want {
		t.Fatalf("Find(%+v) = %d, want %d, of %v or %v", datagram, got, want, s.entries, fallback.entries)
	}
	wildcard := netip.IPv4Unspecified()
	if datagram.Dst.Is6() {
		wildcard = netip.IPv6Unspecified()
	}
	for _, bound := range []netip.Addr{datagram.Dst, wildcard} {
		if only, ok := table.OnlyFlow(bound, datagram.Port); ok && int(only) != want {
			t.Fatalf("OnlyFlow(%v) = %d, but %+v goes to %d, of %v or %v", bound, only, datagram, want, s.entries, fallback.entries)
		}
	}
}

func layoutOf(frame []byte, tunnel testframe.Tunnel) Layout {
	var h packet.Headers
	h.Parse(frame)
	keyAt := h.Outer.Next + packet.GRESize
	if tunnel >= testframe.VXLAN {
		h.Open(frame, tunnelOf[tunnel])
		keyAt = h.Outer.Next + packet.UDPSize + packet.VNIAt
	}
	l := Layout{OuterPort: h.OuterPort, Tunnel: h.Tunnel, V6: h.Inner.V6, OuterAt: uint8(h.Outer.At), IPAt: uint8(h.Inner.At), UDPAt: uint8(h.Inner.Next)}
	if h.VLAN != 0 {
		l.VLANAt = packet.EthernetSize
	}
	if h.HasKey {
		l.KeyAt = uint8(keyAt)
	}
	return l
}

// checkBurst tries what the fast paths use, on frames of one layout.
func checkBurst(t *testing.T, random *rand.Rand, s snapshot, buffer []byte) {
	first := randomSpec(random)
	for first.Tunnel == testframe.ERSPAN2 || first.OuterSrc.Is6() && first.Tunnel != testframe.None {
		first = randomSpec(random)
	}
	head := first.Build()
	l := layoutOf(head, first.Tunnel)
	id, fields, ok := s.table.Decide(&l, head)
	mask := l.Mask(fields)
	var descs []packet.Desc
	var want []int
	for spec := first; len(descs) < 12; spec = randomSpec(random) {
		spec.Tunnel, spec.OuterSrc, spec.OuterDst = first.Tunnel, first.OuterSrc, first.OuterDst
		spec.OuterPort, spec.VLANs = first.OuterPort, first.VLANs
		if random.IntN(2) == 0 {
			spec.Dst = netip.AddrPortFrom(spec.Dst.Addr(), first.Dst.Port())
		}
		frame := buffer[len(descs)*HeadSize:][:HeadSize]
		built := spec.Build()
		copy(frame, built)
		if layoutOf(built, spec.Tunnel) != l {
			continue
		}
		want = append(want, fastReference(s.entries, spec))
		descs = append(descs, packet.Desc{Frame: mem.Addr(frame), Flow: s.table.PortsOf(&l).At(spec.Dst.Port())})
		var differs byte
		for i := range head[:min(len(head), HeadSize)] {
			differs |= (head[i] ^ frame[i]) & mask[i]
		}
		if differs == 0 && orNone(id, ok) != want[len(want)-1] {
			t.Fatalf("%+v is alike to %+v, which went to %d, of %v", spec, first, orNone(id, ok), s.entries)
		}
	}
	n, anyFlows, allFlows := s.table.Resolve(&l, descs)
	ored, anded := 0, 0xffff
	for _, id := range want[:n] {
		ored |= id
		anded &= id
	}
	if int(anyFlows) != ored || int(allFlows) != anded {
		t.Fatalf("flows %v were ORed to %d and ANDed to %d", want[:n], anyFlows, allFlows)
	}
	for i := range min(n+1, len(descs)) {
		if got := orNone(descs[i].Flow, i < n); got != want[i] {
			t.Fatalf("packet %d of a burst like %+v went to %d, want %d, of %v", i, first, got, want[i], s.entries)
		}
	}
}

func TestTablesAgreeWithTheReference(t *testing.T) {
	buffer := testutil.Mapped(t, 4096)
	for seed := range uint64(80) {
		editRandomly(t, rand.New(rand.NewPCG(seed, 1)), buffer)
	}
}

// choices lets the fuzzer's bytes make the first random choices.
type choices struct {
	script []byte
	rest   rand.Source
}

func (c *choices) Uint64() uint64 {
	if len(c.script) == 0 {
		return c.rest.Uint64()
	}
	next := c.script[0]
	c.script = c.script[1:]
	return uint64(next) * golden
}

func FuzzTable(f *testing.F) {
	buffer := testutil.Mapped(f, 4096)
	f.Add([]byte("any bytes will do"), uint64(1))
	f.Fuzz(func(t *testing.T, script []byte, seed uint64) {
		editRandomly(t, rand.New(&choices{script, rand.NewPCG(seed, 2)}), buffer)
	})
}

func TestSocketsGiveMulticastOnlyToItsGroup(t *testing.T) {
	table := tableOf(flow.MustParse("udp:9"), flow.MustParse("udp:239.1.1.1:*"))
	for dst, want := range map[string]int{"198.18.0.2": 0, "239.1.1.1": 1, "239.1.1.2": -1, "ff02::1": -1} {
		d := Datagram{Dst: netip.MustParseAddr(dst), Port: 9}
		if got, only := orNone(table.FindOnSocket(&d)), orNone(table.OnlyFlow(d.Dst, 9)); got != want || only != want {
			t.Errorf("%s: flow %d, only flow %d; want %d", dst, got, only, want)
		}
	}
}

func TestKeyWidthsAgreeWithValidate(t *testing.T) {
	for kind := flow.GRE; int(kind) < len(packet.Tunnels); kind++ {
		widest := flow.Rule{Tunnel: kind, Everything: true, HasKey: true, Key: uint32(uint64(1)<<packet.Tunnels[kind].KeyBits - 1)}
		beyond := widest
		beyond.Key = cmp.Or(widest.Key+1, widest.Key)
		if widest.Validate() != nil || beyond != widest && beyond.Validate() == nil {
			t.Errorf("%v: %d bits is not the widest valid key", kind, packet.Tunnels[kind].KeyBits)
		}
	}
}
