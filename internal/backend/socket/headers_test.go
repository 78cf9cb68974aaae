package socket

import (
	"math/rand/v2"
	"net/netip"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

func TestMadeUpHeadersDecode(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	room := make([]byte, slotSize)
	for i := range 2000 {
		size, srcPort, dstPort := random.IntN(65508), uint16(random.Uint32()), uint16(random.Uint32())
		src, dst := addr4(random.Uint32()), addr4(random.Uint32())
		frame := room[:head4Size+size]
		if i%2 == 0 {
			putHead4((*[head4Size]byte)(frame), le.Uint32(src.AsSlice()), le.Uint32(dst.AsSlice()), srcPort, dstPort, size)
			var h packet.Headers
			if h.Parse(frame) != drop.None || h.VerifyDatagram(frame, 0) != drop.None {
				t.Fatalf("unsound header % x", frame[:head4Size])
			}
		} else {
			a, b := src.As16(), dst.As16()
			src, dst, frame = netip.AddrFrom16(a), netip.AddrFrom16(b), room[:head6Size+size]
			putHead6((*[head6Size]byte)(frame), &a, &b, srcPort, dstPort, 0)
			setLengths(frame[:head6Size], size)
		}
		p := gopacket.NewPacket(frame, layers.LayerTypeEthernet, gopacket.DecodeOptions{Lazy: true, NoCopy: true})
		udp, ends := p.TransportLayer().(*layers.UDP), p.NetworkLayer().NetworkFlow()
		gotSrc, _ := netip.AddrFromSlice(ends.Src().Raw())
		gotDst, _ := netip.AddrFromSlice(ends.Dst().Raw())
		if gotSrc != src || gotDst != dst || uint16(udp.SrcPort) != srcPort || uint16(udp.DstPort) != dstPort || len(udp.Payload) != size {
			t.Fatalf("%v %v with %d bytes, want %v:%d to %v:%d with %d", ends, udp.TransportFlow(), len(udp.Payload), src, srcPort, dst, dstPort, size)
		}
	}
}

func FuzzNamed(f *testing.F) {
	for _, dst := range []string{"198.18.0.2:9000", "[fd00::2]:9000"} {
		f.Add(testframe.Spec{Tunnel: testframe.GRE, Dst: addrPort(dst), Options: true}.Build())
	}
	some, none := tableOf(parse("gre/udp:9000")), tableOf(parse("udp:9000"))
	f.Fuzz(func(t *testing.T, frame []byte) {
		some.MeantForFlow(frame, drop.Fragment)
		if none.MeantForFlow(frame, drop.Fragment) {
			t.Error("a frame was named with no tunnel rule")
		}
	})
}
