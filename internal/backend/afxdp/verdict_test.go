package afxdp

import (
	"math/rand/v2"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// A world draws rules and frames from so few values that they often meet.
type world struct{ *rand.Rand }

func pick[T any](w world, from ...T) T { return from[w.IntN(len(from))] }

func (w world) addr(v6 bool) netip.Addr {
	if v6 {
		return netip.MustParseAddr(pick(w, "fd00::2", "fd00::2", "fd00::2", "fd00::9", "fd00:1::2", "ff02::99"))
	}
	return netip.MustParseAddr(pick(w, "198.18.0.2", "198.18.0.2", "198.18.0.2", "198.18.0.9", "198.19.0.2", "239.1.1.1", "255.255.255.255"))
}

func (w world) rules() (rules []flow.Rule) {
	for range 1 + w.IntN(30) {
		v6 := w.IntN(3) == 0
		r := flow.Rule{Tunnel: pick(w, flow.NoTunnel, flow.NoTunnel, flow.GRE, flow.ERSPAN, flow.VXLAN, flow.Geneve), VLAN: pick[uint16](w, 0, 0, 0, 5, 300)}
		if r.Everything = w.IntN(6) == 0; !r.Everything {
			r.Port = pick[uint16](w, 0, 9000, 9000, 9001)
			r.AnyPort, r.Addr = r.Port == 0, pick(w, netip.Addr{}, w.addr(v6), netip.PrefixFrom(w.addr(v6), 0).Masked().Addr())
		}
		if r.Port != 0 {
			r.LastPort = pick[uint16](w, 0, 0, 9001, 9300)
		}
		if r.TunnelPort() != 0 {
			r.OuterPort = pick[uint16](w, 0, 0, 8472)
		}
		if src := w.addr(v6); w.IntN(3) == 0 {
			r.Src = netip.PrefixFrom(src, pick(w, 0, 15, 16, 29, src.BitLen())).Masked()
		}
		if r.HasKey = w.IntN(4) == 0; r.HasKey {
			r.Key = pick[uint32](w, 0, 7, 600)
		}
		// With both tunnels on one port, the program leaves one of them to the socket.
		sharesPort := func(o flow.Rule) bool { return o.Tunnel != r.Tunnel && o.TunnelPort() == 8472 && r.OuterPort == 8472 }
		if r.Validate() == nil && !slices.ContainsFunc(rules, sharesPort) && !slices.ContainsFunc(rules, r.Overlaps) {
			rules = append(rules, r)
		}
	}
	return rules
}

func (w world) frame() []byte {
	v6, outer6, coin := w.IntN(3) == 0, w.IntN(3) == 0, func() bool { return w.IntN(2) == 0 }
	s := testframe.Spec{
		Src: netip.AddrPortFrom(w.addr(v6), 1000), Dst: netip.AddrPortFrom(w.addr(v6), pick[uint16](w, 9000, 9000, 9000, 9001, 9100, 9300, 9301, 53)),
		Payload: make([]byte, w.IntN(40)), Options: w.IntN(4) == 0, VLANs: pick(w, nil, nil, nil, []uint16{5}, []uint16{300, 5}),
		OuterSrc: w.addr(outer6), OuterDst: w.addr(outer6), Checksum: coin(), Sequence: coin(),
		Key: pick[uint32](w, 0, 7, 600), InnerVLAN: pick[uint16](w, 0, 5),
		OuterPort: pick[uint16](w, 0, 0, 8472), GeneveOptions: w.IntN(3), Control: w.IntN(10) == 0,
		MPLS: pick(w, nil, nil, nil, []uint32{16}, []uint32{16, 17}), VendorTag: pick[uint16](w, 0, 0, 0, testframe.VNTag, testframe.CiscoTimeTag),
	}
	dst := s.Dst.Addr()
	if w.IntN(3) > 0 {
		s.Tunnel, dst = testframe.Tunnel(1+w.IntN(9)), s.OuterDst
	}
	mac := packet.MACFor(dst, [6]byte{2, 0, 0, 0, 0, 2})
	if w.IntN(10) == 0 {
		mac[5]++
	}
	s.DstMAC = net.HardwareAddr(mac[:])
	frame := s.Build()
	switch w.IntN(8) {
	case 0, 1:
		frame[w.IntN(len(frame))] ^= 1 << w.IntN(8)
	case 2:
		frame[w.IntN(len(frame))] = pick[byte](w, 0, 8, packet.ProtoUDP, packet.ProtoRouting, packet.ProtoFragment, packet.ProtoGRE, 51)
	case 3:
		frame = frame[:len(frame)-w.IntN(len(frame)-24)]
	}
	return frame
}

// expect gives the verdict of the scope and of classify. It is not sure of a
// damaged frame, which the program takes if its addresses and port can be read.
func expect(rules []flow.Rule, scope *backend.Scope, frame []byte) (take, sure bool) {
	var h packet.Headers
	reason := h.Parse(frame)
	if h.Outer.At == 0 {
		return false, reason == drop.NotUDP
	}
	dst := h.Outer.Dst(frame)
	rules = slices.DeleteFunc(slices.Clone(rules), func(r flow.Rule) bool {
		return !slices.ContainsFunc(scope.Targets(r), func(t backend.Target) bool {
			return t.V6 == h.Outer.V6 && (!t.Dst.IsValid() || t.Dst == dst) &&
				(t.MAC == [6]byte{} || t.MAC == [6]byte(frame)) && (t.VLAN == 0 || t.VLAN == h.VLAN)
		})
	})
	var entries []classify.Entry
	for _, r := range rules {
		entries = append(entries, classify.Entry{Rule: r})
	}
	switch classify.New(entries).Frame(frame, packet.TrustAll, new(packet.Desc)) {
	case drop.None:
		return true, true
	case drop.Truncated, drop.Malformed:
		return false, len(rules) == 0
	}
	return false, true
}

// taken reports whether the program takes a frame. A marker follows it through
// the one queue, on the one processor.
func (r *rig) taken(frame, marker []byte) bool {
	r.received, r.delivered = 0, nil
	r.inject(frame)
	r.inject(marker)
	testutil.Eventually(r.t, "the marker", func() bool {
		r.drain(nil)
		return slices.Contains(r.delivered, "marker")
	})
	return r.received == 2
}

func TestProgramAgreesWithClassify(t *testing.T) {
	inEachMode(t, 1, func(t *testing.T, r *rig, opts Options) {
		stayOnOneProcessor(t)
		r.open(r.config(1), opts)
		w, verdicts := world{rand.New(rand.NewPCG(3, uint64(len(opts.Mode))))}, map[bool]int{}
		markerRule := parse(t, "udp:198.18.7.7:7")[0]
		for range 60 {
			r.scope.Promiscuous, r.scope.VLAN = w.IntN(4) == 0, pick[uint16](w, 0, 0, 0, 0, 5)
			rules := slices.DeleteFunc(w.rules(), func(rule flow.Rule) bool { return r.scope.VLAN != 0 && rule.VLAN > r.scope.VLAN })
			r.steer(append(rules, markerRule))
			marker := testframe.Spec{Dst: netip.AddrPortFrom(markerRule.Addr, 7), VLANs: []uint16{5}, Payload: []byte("marker")}.Build()
			for range 100 {
				frame := w.frame()
				want, sure := expect(rules, r.scope, frame)
				if got := r.taken(frame, marker); sure && got != want {
					t.Fatalf("taken: %v, want %v\nrules %v\nscope %+v\nframe %x", got, want, rules, r.scope, frame)
				} else if sure {
					verdicts[got]++
				}
			}
		}
		if t.Log(verdicts); verdicts[true] < 300 || verdicts[false] < 300 {
			t.Errorf("too few of one verdict: %v", verdicts)
		}
	})
}

func TestUnusualFrames(t *testing.T) {
	inEachMode(t, 1, func(t *testing.T, r *rig, opts Options) {
		stayOnOneProcessor(t)
		r.open(r.config(1), opts, "udp:9000", "gre/udp:9000", "erspan/udp:9000")
		payload := make([]byte, 100)
		plain, gre := testframe.Spec{Payload: payload}.Build(), testframe.Spec{Payload: payload, Tunnel: testframe.GRE}.Build()
		v6 := testframe.Spec{Dst: netip.MustParseAddrPort("[fd00::2]:9000"), Payload: payload, Options: true}.Build()
		erspan := testframe.Spec{Payload: payload, Tunnel: testframe.ERSPAN3}.Build()
		with := func(frame []byte, at int, b ...byte) []byte {
			return slices.Replace(slices.Clone(frame), at, at+len(b), b...)
		}
		bareIP := with(slices.Delete(erspan, 50, 64), 48, 2<<2)
		for name, c := range map[string]struct {
			frame []byte
			take  bool
			want  drop.Reason
		}{
			"flipped bit":        {with(plain, 100, 1), true, drop.BadUDPChecksum},
			"zero checksum":      {with(plain, 40, 0, 0), true, drop.None},
			"cut short":          {plain[:80], true, drop.Truncated},
			"cut after the port": {plain[:38], true, drop.Truncated},
			"tunnel cut short":   {gre[:90], true, drop.Truncated},
			"first fragment":     {with(plain, 20, 0x20), false, drop.None},
			"inner fragment":     {with(gre, 44, 0x20), false, drop.None},
			"GRE version 1":      {with(gre, 35, 1), false, drop.None},
			"IPv6 fragment":      {with(v6, 54, 44, 0, 1, 4, 0, 0, 0, 0, 17, 0, 0, 1), false, drop.None},
			"atomic fragment":    {with(v6, 54, 44, 0, 1, 4, 0, 0, 0, 0, 17, 0, 0, 0), true, drop.None},
			"authentication":     {with(with(v6, 20, 51), 54, 17, 2), true, drop.None},
			"ERSPAN of bare IP":  {bareIP, true, drop.Truncated}, // its outer length is the old one
		} {
			var want drop.Counts
			if r.drops = want; c.want != drop.None {
				want[c.want] = 1
			}
			if got := r.taken(c.frame, testframe.Spec{Payload: []byte("marker")}.Build()); got != c.take || r.drops != want {
				t.Errorf("%s: taken: %v, drops %v", name, got, r.drops.Named())
			}
		}
	})
}

func stayOnOneProcessor(t *testing.T) {
	runtime.LockOSThread()
	var allowed, one unix.CPUSet
	testutil.Check(t, unix.SchedGetaffinity(0, &allowed))
	for cpu := 0; one.Count() == 0; cpu++ {
		if allowed.IsSet(cpu) {
			one.Set(cpu)
		}
	}
	testutil.Check(t, unix.SchedSetaffinity(0, &one))
}
