package softnic

import (
	"net/netip"
	"testing"

	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// The card must steer every datagram that the engine would deliver, and pass no
// checksum that the engine would refuse.
func FuzzParserAgreesWithTheEngine(f *testing.F) {
	v6 := netip.MustParseAddrPort("[fd00::1]:1")
	for _, s := range []testframe.Spec{
		{}, {Options: true, VLANs: []uint16{1, 2}}, {Src: v6, Options: true},
		{Tunnel: testframe.GRE, Checksum: true, Key: 1, Src: v6}, {Tunnel: testframe.GREEthernet, InnerVLAN: 1, OuterSrc: v6.Addr()},
	} {
		f.Add(s.Build())
	}
	f.Fuzz(func(t *testing.T, frame []byte) {
		var p parsed
		p.parse(frame, &Config{FirstFragments: len(frame)%2 == 0})
		p.verify(frame)
		new(Card).offload(append([]byte(nil), frame...), 0xf0)
		var h packet.Headers
		if h.Parse(frame) != drop.None || h.Encap == packet.ERSPAN {
			return
		}
		l := p.layers[min(h.Encap, inner)]
		if !l.hasUDP || l.next != h.Inner.Next {
			t.Fatalf("the card found %+v, and the engine %+v", l, h.Inner)
		}
		if r := h.VerifyDatagram(frame, 0); l.l3OK && l.l4OK && r != drop.None && be.Uint16(frame[l.next+6:]) != 0 {
			t.Fatalf("the card passed a frame with %v", r)
		}
	})
}
