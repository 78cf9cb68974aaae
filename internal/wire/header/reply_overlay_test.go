package header

import (
	"bytes"
	"fmt"
	"net/netip"
	"os/exec"
	"strings"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

func TestTsharkReadsRepliesInOverlays(t *testing.T) {
	testutil.NeedTool(t, "tshark")
	d, in := newDice(), newInbox(t)
	var capture bytes.Buffer
	w := pcapgo.NewWriter(&capture)
	testutil.Check(t, w.WriteFileHeader(0xffff, layers.LinkTypeEthernet))
	var want []string
	for range 300 {
		q, payload, frame := d.request(), d.payload(), d.bytes(1600)
		q.Tunnel = testframe.VXLAN + testframe.Tunnel(d.IntN(3))
		q.Key %= 1 << 24
		q.GeneveOptions = d.IntN(3)
		q.OuterSrcPort = uint16(50000 + d.IntN(10000))
		q.OuterPort = 6081
		if q.Tunnel == testframe.VXLAN {
			q.OuterPort = []uint16{4789, 8472}[d.IntN(2)]
		}
		q.Src, q.Dst = netip.AddrPortFrom(q.Src.Addr(), 7), netip.AddrPortFrom(q.Dst.Addr(), 40000)
		desc := in.receive(q.Build())
		n, _, err := Reply(frame, desc, payload, &own, d.offload())
		testutil.Check(t, err)
		testutil.Check(t, w.WritePacket(gopacket.CaptureInfo{CaptureLength: n, Length: n}, frame[:n]))
		want = append(want, tsharkRow(q, len(payload)))

		forSocket := d.bytes(1600)
		size, local, remote, err := ReplyOverlay(forSocket, desc, payload, &own)
		if err != nil || local != netip.AddrPortFrom(q.OuterDst, q.OuterPort) || remote != netip.AddrPortFrom(q.OuterSrc, q.OuterPort) ||
			!bytes.Equal(forSocket[:size], frame[14+4*len(q.VLANs)+ipSize(q.OuterSrc)+packet.UDPSize:n]) {
			t.Fatalf("%+v: %v to %v, %v: %x", q, local, remote, err, forSocket[:size])
		}
	}
	tshark := exec.Command("tshark", strings.Fields("-n -r - -o ip.check_checksum:TRUE -o udp.check_checksum:TRUE -d udp.port==8472,vxlan -T fields "+
		"-e udp.srcport -e udp.dstport -e udp.length -e udp.checksum.status -e ip.checksum.status -e ip.dst -e ipv6.dst -e vxlan.vni -e geneve.vni")...)
	tshark.Stdin = &capture
	got := strings.Split(string(testutil.Must(tshark.Output())), "\n")
	for i := range want {
		if got[i] != want[i] {
			t.Fatalf("reply %d:\n got %q\nwant %q", i, got[i], want[i])
		}
	}
}

// tsharkRow returns what tshark should print for the reply to q.
func tsharkRow(q testframe.Spec, payloadLen int) string {
	const good, absent = "1", "3"
	inner := packet.UDPSize + payloadLen
	outer := packet.UDPSize + packet.OverlaySize + ipSize(q.Src.Addr()) + inner
	if q.Tunnel != testframe.GeneveIP {
		outer += packet.EthernetSize + packet.TagSize*int(min(q.InnerVLAN, 1))
	}
	outerSum := absent
	if q.Checksum || q.OuterSrc.Is6() {
		outerSum = good
	}
	var ipSums, to4, to6 []string
	for _, a := range []netip.Addr{q.OuterSrc, q.Src.Addr()} {
		if a.Is4() {
			ipSums = append(ipSums, good)
			to4 = append(to4, a.String())
		} else {
			to6 = append(to6, a.String())
		}
	}
	vni := fmt.Sprintf("\t%#06x", q.Key)
	if q.Tunnel == testframe.VXLAN {
		vni = fmt.Sprintf("%d\t", q.Key)
	}
	return fmt.Sprintf("%d,40000\t%d,7\t%d,%d\t%s,%s\t%s\t%s\t%s\t%s", q.OuterSrcPort, q.OuterPort, outer, inner, outerSum, good,
		strings.Join(ipSums, ","), strings.Join(to4, ","), strings.Join(to6, ","), vni)
}

func TestOverlaysThatGetNoReply(t *testing.T) {
	in, frame := newInbox(t), make([]byte, 1600)
	for _, q := range []testframe.Spec{
		{Tunnel: testframe.Geneve, Control: true},
		{Tunnel: testframe.Geneve, Critical: true, GeneveOptions: 1},
		{Tunnel: testframe.VXLAN, MPLS: []uint32{16}},
		{Tunnel: testframe.GREEthernet, VendorTag: testframe.VNTag},
	} {
		if _, _, err := Reply(frame, in.receive(q.Build()), nil, &own, 0); err != ErrUnanswerable {
			t.Errorf("%+v: %v", q, err)
		}
	}
}
