package packet

import (
	"bytes"
	"os/exec"
	"strings"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/drop"
)

// gopacket knows neither the vendors' tags nor pseudowires.
func TestTsharkFindsTheSameMirroredDatagrams(t *testing.T) {
	testutil.NeedTool(t, "tshark")
	const labelEnd = 2*EthernetSize + IPv4Size + UDPSize + OverlaySize + 4
	// With a known vendor in these bytes, tshark would guess that there is no control word.
	inner := testframe.Spec{DstMAC: []byte{2, 0, 0xfe, 0xfe, 0xfe, 2}}.Build()
	pseudowire := testframe.Spec{Tunnel: testframe.VXLAN, MPLS: []uint32{16}, Payload: inner}.Build()
	clear(pseudowire[labelEnd:]) // the first four bytes are the control word
	copy(pseudowire[labelEnd+4:], inner)
	frames := [][]byte{
		pseudowire,
		testframe.Spec{Tunnel: testframe.VXLAN, MPLS: []uint32{16, 17}}.Build(),
		testframe.Spec{Tunnel: testframe.Geneve, GeneveOptions: 31, VendorTag: testframe.VNTag, InnerVLAN: 5}.Build(),
		testframe.Spec{Tunnel: testframe.ERSPAN2, VendorTag: testframe.CiscoTimeTag}.Build(),
	}
	var capture bytes.Buffer
	w := pcapgo.NewWriter(&capture)
	testutil.Check(t, w.WriteFileHeader(0xffff, layers.LinkTypeEthernet))
	for _, frame := range frames {
		if h, r := verdict(frame, 0); r != drop.None || h.DstPort(frame) != 9000 {
			t.Fatalf("%v for %x", r, frame)
		}
		testutil.Check(t, w.WritePacket(gopacket.CaptureInfo{CaptureLength: len(frame), Length: len(frame)}, frame))
	}
	tshark := exec.Command("tshark", strings.Fields("-n -r - -T fields -E occurrence=l -e udp.dstport")...)
	tshark.Stdin = &capture
	if got := string(testutil.Must(tshark.Output())); got != strings.Repeat("9000\n", len(frames)) {
		t.Errorf("tshark found the ports %q", got)
	}
}
