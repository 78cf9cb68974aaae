package main

import (
	"bytes"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
)

// tunnelRows gives the columns of the tunnel captures' tables, but for the frame's number.
func (r replayed) tunnelRows() (rows []string) {
	for _, row := range r.rows {
		_, datagram, _ := strings.Cut(row.String(), " ")
		if row.UDP != nil {
			datagram = "- - - - - -"
		}
		rows = append(rows, fmt.Sprint(row.Encap, " ", *row.Tunnel.Key, " ", row.Tunnel.Src, " ", datagram))
	}
	return rows
}

func TestReplayPublicTunnels(t *testing.T) {
	captures, _ := filepath.Glob(filepath.Join(testutil.Shared(t, "captures/tunnels"), "*.pcap"))
	if len(captures) == 0 {
		t.Fatal("no captures")
	}
	for _, path := range captures {
		t.Run(filepath.Base(path), func(t *testing.T) {
			var all, datagrams []string
			for line := range strings.Lines(string(testutil.Must(os.ReadFile(strings.TrimSuffix(path, "pcap") + "tsv")))) {
				columns := strings.Fields(line)
				if columns[0] == "#" {
					continue
				}
				all = append(all, strings.Join(columns[1:], " "))
				if columns[4] != "-" {
					datagrams = append(datagrams, all[len(all)-1])
				}
			}
			for inner, want := range map[string][]string{"": all, "/udp:*": datagrams} {
				got := replay(t, path, "--checksums", "ignore", "--flow", "vxlan"+inner, "--flow", "geneve"+inner).tunnelRows()
				if !slices.Equal(got, want) {
					t.Errorf("vxlan%s gives\n%s\nwant\n%s", inner, strings.Join(got, "\n"), strings.Join(want, "\n"))
				}
			}
			plain := replay(t, path, "--checksums", "ignore").rows
			if len(plain) < len(all) || slices.ContainsFunc(plain, func(r row) bool { return r.Encap != "none" || r.Tunnel != nil }) {
				t.Errorf("with no rule, %d frames of tunnels give %v", len(all), plain)
			}
		})
	}
}

func TestTunnelsInJSONAndDecap(t *testing.T) {
	v6 := netip.MustParseAddr("fd00::2")
	for _, c := range []struct {
		spec      testframe.Spec
		rule      string
		wantInRow string
	}{
		{testframe.Spec{Tunnel: testframe.GRE}, "gre", `"tunnel":{"src":"198.18.0.1","dst":"198.18.0.2"}`},
		{testframe.Spec{Tunnel: testframe.GRE, Key: 5}, "gre/udp:*", `"dst":"198.18.0.2","key":5}`},
		{testframe.Spec{Tunnel: testframe.VXLAN, Key: 7, OuterDst: v6}, "vxlan", `"tunnel":{"src":"fd00::1","dst":"fd00::2","key":7}`},
		{testframe.Spec{Tunnel: testframe.Geneve, GeneveOptions: 2, OuterPort: 7000}, "geneve/udp:9000,port=7000", `"encap":"geneve"`},
		{testframe.Spec{Tunnel: testframe.GeneveIP, Dst: netip.AddrPortFrom(v6, 1)}, "geneve", `"key":0}`},
	} {
		c.spec.Payload = []byte("long enough to need no padding")
		frame := c.spec.Build()
		var capture bytes.Buffer
		w := pcapgo.NewWriter(&capture)
		testutil.Check(t, w.WriteFileHeader(1<<16, layers.LinkTypeEthernet))
		testutil.Check(t, w.WritePacket(gopacket.CaptureInfo{CaptureLength: len(frame), Length: len(frame)}, frame))
		recording := filepath.Join(t.TempDir(), "inner.pcapng")
		r := replay(t, scratchFile(t, capture.Bytes()), "--flow", c.rule, "--output", "pcap:"+recording+",decap")
		if !strings.Contains(r.stdout, c.wantInRow) {
			t.Errorf("%s: no %s in %s", c.rule, c.wantInRow, r.stdout)
		}
		s := c.spec.Filled()
		replay(t, recording).expect(t, 0, []string{row{Encap: "none", Src: s.Src, Dst: s.Dst, Len: len(s.Payload), Payload: s.Payload}.String()})
	}
}
