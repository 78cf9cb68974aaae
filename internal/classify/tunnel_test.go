package classify

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/gopacket/gopacket/pcapgo"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

func tableOfText(rules string) *Table {
	var parsed []flow.Rule
	for text := range strings.FieldsSeq(rules) {
		parsed = append(parsed, flow.MustParse(text))
	}
	return tableOf(parsed...)
}

// Each capture has a table of Wireshark's reading beside it.
func TestPublicTunnelCaptures(t *testing.T) {
	paths := testutil.Must(filepath.Glob(filepath.Join(testutil.Shared(t, "captures/tunnels"), "*.pcap")))
	if len(paths) == 0 {
		t.Fatal("no captures")
	}
	table, buffer := tableOfText("vxlan geneve"), testutil.Mapped(t, 1<<17)
	for _, path := range paths {
		capture := testutil.Must(pcapgo.NewReader(bytes.NewReader(testutil.Must(os.ReadFile(path)))))
		got := "# frame\tencap\tkey\ttunnel_src\tsrc\tsport\tdst\tdport\tlen\tsha256_16\n"
		for n := 1; ; n++ {
			frame, _, err := capture.ReadPacketData()
			if err == io.EOF {
				break
			}
			testutil.Check(t, err)
			var d packet.Desc
			if table.Frame(buffer[:copy(buffer, frame)], packet.TrustAll, &d) == drop.None {
				got += fmt.Sprintf("%d\t%s\n", n, captureRow(&d))
			}
		}
		if want := string(testutil.Must(os.ReadFile(strings.TrimSuffix(path, "pcap") + "tsv"))); got != want {
			t.Errorf("%s: got\n%swant\n%s", path, got, want)
		}
	}
}

func captureRow(d *packet.Desc) string {
	var h packet.Headers
	frame := h.Reparse(d)
	row := fmt.Sprintf("%v\t%d\t%v", h.Tunnel, h.Key, h.Outer.Src(frame))
	if d.UDPAt == 0 {
		return row + strings.Repeat("\t-", 6)
	}
	src, dst := d.Src(), d.Dst()
	return row + fmt.Sprintf("\t%v\t%d\t%v\t%d\t%d\t%.8x", src.Addr(), src.Port(), dst.Addr(), dst.Port(), d.PayloadLen, sha256.Sum256(d.Payload()))
}

func TestVerdictsOnATunnelsPort(t *testing.T) {
	host6, group := netip.MustParseAddr("fd00::2"), netip.MustParseAddr("239.1.1.1")
	vxlan, vxlan6 := testframe.Spec{Tunnel: testframe.VXLAN}, testframe.Spec{Tunnel: testframe.VXLAN, OuterDst: host6}
	noTunnel := testframe.Spec{Dst: netip.MustParseAddrPort("198.18.0.2:4789"), Payload: []byte("a datagram")}
	control := testframe.Spec{Tunnel: testframe.Geneve, Control: true}
	buffer := testutil.Mapped(t, 4096)
	for _, c := range []struct {
		rules    string
		spec     testframe.Spec
		onSocket bool
		want     string
	}{
		{"udp:4789", vxlan, false, "rule 0: none, port 4789"},
		{"udp:4789 vxlan/udp:9000", vxlan, false, "rule 1: vxlan, port 9000"},
		{"udp:4789 vxlan/udp:9001", vxlan, false, "rule 0: none, port 4789"},
		{"udp:4789 vxlan", noTunnel, false, "rule 0: none, port 4789"},
		{"vxlan", noTunnel, false, "malformed"},
		{"vxlan/udp:9001", vxlan, false, "no_flow"},
		{"vxlan,port=8472", vxlan, false, "no_flow"},
		{"vxlan", vxlan6, false, "rule 0: vxlan, port 9000"},
		{"udp:4789 vxlan,key=1", vxlan6, false, "bad_udp_checksum"},
		{"udp:4789 vxlan,key=1", vxlan6, true, "rule 0: none, port 4789"},
		{"udp:4789 vxlan,key=1", testframe.Spec{Tunnel: testframe.VXLAN, OuterDst: group}, true, "no_flow"},
		{"geneve/udp:9000", control, false, "not_udp"},
		{"geneve", control, false, "rule 0: geneve, port 0"},
	} {
		table, frame := tableOfText(c.rules), buffer[:copy(buffer, c.spec.Build())]
		verdict := table.Frame
		if c.onSocket {
			verdict = table.FrameOnSocket
		}
		var d packet.Desc
		got := verdict(frame, 0, &d).String()
		if got == drop.None.String() {
			got = fmt.Sprintf("rule %d: %v, port %d", d.Flow, d.Encap.Tunnel(), d.Dst().Port())
			if id, ok := table.FlowOf(&d); !ok || id != d.Flow || (d.Flags == packet.ViaKernel) != c.onSocket {
				t.Errorf("%s: %+v is said to meet rule %d, %v", c.rules, d, id, ok)
			}
		}
		if got != c.want {
			t.Errorf("%s: %s, want %s, for %+v", c.rules, got, c.want, c.spec)
		}
		if n := testing.AllocsPerRun(3, func() {
			if verdict(frame, 0, &d) == drop.None {
				table.FlowOf(&d)
			}
		}); n != 0 {
			t.Errorf("%s: %v allocations", c.rules, n)
		}
	}
}

func TestAWideRangeSharesItsPages(t *testing.T) {
	pages := tableOfText("udp:1000-60999 udp:30000").Ports(flow.NoTunnel, false).pages
	if runs := len(slices.Compact(pages[:])); runs > 7 {
		t.Errorf("%d runs of pages", runs)
	}
}
