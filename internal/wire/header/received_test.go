package header

import (
	"bytes"
	"math/rand/v2"
	"net/netip"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

func TestMadeUpHeadersDecode(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	room := make([]byte, 1<<17)
	for i := range room {
		room[i] = byte(random.Uint32())
	}
	for i := range 2000 {
		size := random.IntN(65508)
		from, to := randomEnd(random, i%2 == 1), randomEnd(random, i%2 == 1)
		var frame []byte
		if from.Addr().Is4() {
			frame = room[:Received4Size+size]
			PutReceived4((*[Received4Size]byte)(frame), le.Uint32(from.Addr().AsSlice()), le.Uint32(to.Addr().AsSlice()), from.Port(), to.Port(), size)
			var h packet.Headers
			if h.Parse(frame) != drop.None || h.VerifyDatagram(frame, 0) != drop.None {
				t.Fatalf("unsound header % x", frame[:Received4Size])
			}
		} else {
			src, dst := from.Addr().As16(), to.Addr().As16()
			frame = room[:Received6Size+size]
			PutReceived6((*[Received6Size]byte)(frame), &src, &dst, from.Port(), to.Port(), 0)
		}
		CompleteReceived(frame)
		p := gopacket.NewPacket(frame, layers.LayerTypeEthernet, gopacket.DecodeOptions{Lazy: true, NoCopy: true})
		udp, ends := p.TransportLayer().(*layers.UDP), p.NetworkLayer().NetworkFlow()
		src, _ := netip.AddrFromSlice(ends.Src().Raw())
		dst, _ := netip.AddrFromSlice(ends.Dst().Raw())
		if netip.AddrPortFrom(src, uint16(udp.SrcPort)) != from || netip.AddrPortFrom(dst, uint16(udp.DstPort)) != to || len(udp.Payload) != size {
			t.Fatalf("%v %v with %d bytes, want %v to %v with %d", ends, udp.TransportFlow(), len(udp.Payload), from, to, size)
		}
		if err := udp.SetNetworkLayerForChecksum(p.NetworkLayer()); err != nil {
			t.Fatal(err)
		}
		if err, result := udp.VerifyChecksum(); err != nil || !result.Valid || udp.Checksum == 0 {
			t.Fatalf("%v to %v: checksum %+v, %v", from, to, result, err)
		}
	}
}

func randomEnd(random *rand.Rand, v6 bool) netip.AddrPort {
	b := [16]byte{0: 0xfd}
	be.PutUint64(b[8:], random.Uint64())
	if v6 {
		return netip.AddrPortFrom(netip.AddrFrom16(b), uint16(random.Uint32()))
	}
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte(b[12:])), uint16(random.Uint32()))
}

func TestOtherWritersAgreeWithTheTemplate(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 6))
	for i := range 2000 {
		spec := Spec{Src: randomEnd(random, i%2 == 1), Dst: randomEnd(random, i%2 == 1)}
		var template Template
		template.Set(&spec)
		payload := make([]byte, 20+random.IntN(100))
		first, second, third := random.Uint64(), random.Uint64(), uint16(random.Uint32())
		be.AppendUint16(be.AppendUint64(be.AppendUint64(payload[:0], first), second), third)
		want := make([]byte, template.Size()+len(payload))
		template.Write(want, payload, sendring.NoOffload)
		udpAt := template.Size() - packet.UDPSize

		raw := append(make([]byte, packet.UDPSize), payload...)
		PutUDP(raw, spec.Src, spec.Dst)
		if !bytes.Equal(raw, want[udpAt:]) {
			t.Fatalf("PutUDP wrote % x, want % x", raw, want[udpAt:])
		}

		got := make([]byte, len(want))
		template.Write(got, payload, sendring.OffloadPlain)
		copy(got, want[:udpAt])
		FinishChecksum(got)
		if !bytes.Equal(got, want) {
			t.Fatalf("FinishChecksum left % x, want % x", got, want)
		}

		clear(got)
		fixed := template.Fix(len(payload), sendring.NoOffload)
		fixed.Put(got)
		copy(got[template.Size():], payload)
		be.PutUint16(got[udpAt+6:], fixed.Checksum(first, second, third))
		if !bytes.Equal(got, want) || int(fixed.Frame.Len) != len(want) {
			t.Fatalf("Fixed wrote % x, want % x", got, want)
		}
	}
}
