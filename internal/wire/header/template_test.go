package header

import (
	"bytes"
	"cmp"
	"fmt"
	"net/netip"
	"os/exec"
	"reflect"
	"strings"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

func (d dice) spec() Spec {
	v6 := d.flip()
	s := Spec{
		SrcMAC: [6]byte(d.bytes(6)), DstMAC: [6]byte(d.bytes(6)), Src: d.endpoint(v6), Dst: d.endpoint(v6),
		TTL: uint8(d.IntN(4) * 85), TOS: uint8(d.Uint32()),
	}
	for i := range d.IntN(3) {
		s.VLANs[i] = Tag{[]uint16{packet.TypeVLAN, packet.TypeQinQ}[d.IntN(2)], uint16(d.Uint32())}
	}
	if v6 := d.flip(); d.flip() {
		s.Tunnel = Tunnel{
			Local: d.addr(v6), Remote: d.addr(v6), Checksum: d.flip(), TTL: uint8(d.IntN(2) * 9), TOS: uint8(d.Uint32()),
			HasEncapLimit: v6 && d.flip(), EncapLimit: 4,
		}
		if d.flip() {
			s.Tunnel.Key, s.Tunnel.HasKey = d.Uint32(), true
		}
	}
	return s
}

func (s *Spec) view(payload []byte) view {
	v := view{MACs: []string{string(s.SrcMAC[:]), string(s.DstMAC[:])}, Ports: [2]uint16{s.Src.Port(), s.Dst.Port()}, Payload: payload}
	for _, tag := range s.VLANs {
		if tag.TPID != 0 {
			v.Tags = append(v.Tags, tag.TPID, tag.TCI)
		}
	}
	if t := s.Tunnel; t.Remote.IsValid() {
		v.Addrs, v.TTLs, v.TOSs = []netip.Addr{t.Local, t.Remote}, []uint8{cmp.Or(t.TTL, s.TTL, 64)}, []uint8{t.TOS}
		v.GRE = greText(t.Checksum, t.HasKey, t.Key)
	}
	v.Addrs, v.TTLs, v.TOSs = append(v.Addrs, s.Src.Addr(), s.Dst.Addr()), append(v.TTLs, cmp.Or(s.TTL, 64)), append(v.TOSs, s.TOS)
	return v
}

func TestWrite(t *testing.T) {
	d := newDice()
	var template Template
	for range 5000 {
		spec, payload, can := d.spec(), d.payload(), d.offload()
		template.Set(&spec)
		frame, source := d.bytes(template.Size()+len(payload)), payload
		if d.IntN(4) == 0 {
			source = frame[template.Size():]
			copy(source, payload)
		}
		n, used := template.Write(frame, source, can)
		wantUsed := min(can, sendring.OffloadPlain)
		if tunnel := spec.Tunnel; tunnel.Remote.IsValid() {
			if wantUsed = sendring.NoOffload; can == sendring.OffloadTunnel && !tunnel.Checksum && !tunnel.HasEncapLimit {
				wantUsed = can
			}
		}
		if n != len(frame) || used != wantUsed {
			t.Fatalf("%+v with offload %d: %d of %d bytes, offload %d", spec, can, n, len(frame), used)
		}
		playCard(frame, used)
		got := judge(t, frame)
		if want := spec.view(payload); !reflect.DeepEqual(got, want) {
			t.Fatalf("got  %+v\nwant %+v", got, want)
		}
		if size := template.Size() + spec.MaxPayload(1500) - 2*len(got.Tags); size != 1514 {
			t.Fatalf("%+v: the largest frame has %d bytes besides tags", spec, size)
		}
	}
}

var (
	bareSpec   = Spec{Src: netip.MustParseAddrPort("198.18.0.2:9000"), Dst: netip.MustParseAddrPort("198.18.0.1:1000")}
	v6Spec     = Spec{Src: netip.MustParseAddrPort("[fd00::2]:9000"), Dst: netip.MustParseAddrPort("[fd00::1]:1000")}
	tunnelSpec = Spec{Src: bareSpec.Src, Dst: bareSpec.Dst, Tunnel: Tunnel{Local: bareSpec.Src.Addr(), Remote: bareSpec.Dst.Addr()}}
)

func TestChecksumOfZero(t *testing.T) {
	summed := tunnelSpec
	summed.Tunnel.Checksum = true
	for _, spec := range []Spec{bareSpec, v6Spec, summed} {
		var template Template
		template.Set(&spec)
		frame := make([]byte, template.Size()+2)
		field := frame[template.Size()-2:][:2]
		template.Write(frame, []byte{0, 0}, sendring.NoOffload)
		template.Write(frame, bytes.Clone(field), sendring.NoOffload) // which cancels the rest
		if judge(t, frame); be.Uint16(field) != 0xffff {
			t.Errorf("%+v: the checksum is %x", spec, field)
		}
	}
}

func TestTsharkFindsChecksumsGood(t *testing.T) {
	testutil.NeedTool(t, "tshark")
	var capture bytes.Buffer
	w, d, in := pcapgo.NewWriter(&capture), newDice(), newInbox(t)
	if err := w.WriteFileHeader(2048, layers.LinkTypeEthernet); err != nil {
		t.Fatal(err)
	}
	const count = 400
	for i := range count {
		frame, n := make([]byte, 2048), 0
		if i%2 == 0 {
			var template Template
			spec := d.spec()
			template.Set(&spec)
			n, _ = template.Write(frame, d.payload(), sendring.NoOffload)
		} else {
			n, _, _ = Reply(frame, in.receive(d.request().Build()), d.payload(), &own, sendring.NoOffload)
		}
		if err := w.WritePacket(gopacket.CaptureInfo{CaptureLength: n, Length: n}, frame[:n]); err != nil {
			t.Fatal(err)
		}
	}
	tshark := exec.Command("tshark", strings.Fields("-n -r - -o ip.check_checksum:TRUE -o udp.check_checksum:TRUE -d udp.port==1-65535,echo "+
		"-T fields -e udp.checksum.status -e ip.checksum.status -e gre.checksum.status")...)
	tshark.Stdin = &capture
	out, err := tshark.Output()
	lines := strings.Split(strings.TrimSuffix(string(out), "\n"), "\n")
	if err != nil || len(lines) != count {
		t.Fatalf("%d lines, %v", len(lines), err)
	}
	for i, line := range lines {
		if !strings.HasPrefix(line, "1") || strings.Trim(line, "1,\t") != "" { // 1 is good
			t.Errorf("frame %d: %q", i+1, line)
		}
	}
}

func TestNoAllocation(t *testing.T) {
	d, in, frame := newDice(), newInbox(t), make([]byte, 2048)
	var template Template
	for range 100 {
		spec, payload, can, desc := d.spec(), d.payload(), d.offload(), in.receive(d.request().Build())
		if n := testing.AllocsPerRun(5, func() {
			template.Set(&spec)
			template.Write(frame, payload, can)
			_, _, _ = Reply(frame, desc, payload, &own, can)
			_, _, _, _ = ReplyGRE(frame, desc, payload, &own)
		}); n != 0 {
			t.Fatalf("%v allocations", n)
		}
	}
}

func BenchmarkWrite(b *testing.B) {
	for i, spec := range []Spec{bareSpec, v6Spec, tunnelSpec} {
		for _, can := range []sendring.Offload{sendring.OffloadTunnel, sendring.NoOffload} {
			b.Run(fmt.Sprintf("%s/offload=%t", []string{"ipv4", "ipv6", "gre"}[i], can != sendring.NoOffload), func(b *testing.B) {
				var template Template
				template.Set(&spec)
				frame, payload := make([]byte, 2048), make([]byte, 18)
				for range b.N {
					template.Write(frame, payload, can)
				}
			})
		}
	}
}
