package header

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"reflect"
	"slices"
	"testing"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

var own = Own{MAC: [6]byte{2, 0, 0, 0, 0, 0x77}, MTU: 1500, Addrs: []netip.Prefix{
	netip.MustParsePrefix("198.18.5.2/24"), netip.MustParsePrefix("198.18.0.2/24"),
	netip.MustParsePrefix("fe80::2/64"), netip.MustParsePrefix("fd00::2/64"),
}}

// An inbox receives frames as a back end does.
type inbox struct {
	memory []byte
	table  *classify.Table
}

func newInbox(t testing.TB) *inbox {
	region, err := mem.Map(mem.System{}, 1<<17)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { region.Close() })
	var entries []classify.Entry
	for i, text := range []string{"udp:*", "gre", "erspan", "vxlan", "vxlan,port=8472", "geneve"} {
		rule, err := flow.Parse(text)
		if err != nil {
			t.Fatal(err)
		}
		entries = append(entries, classify.Entry{Rule: rule, Flow: uint16(i)})
	}
	return &inbox{region.Bytes, classify.New(entries)}
}

// receive returns nil for a frame that is dropped.
func (in *inbox) receive(frame []byte) *packet.Desc {
	var d packet.Desc
	if in.table.Frame(in.memory[:copy(in.memory, frame)], packet.TrustAll, &d) != drop.None {
		return nil
	}
	return &d
}

func (d dice) request() testframe.Spec {
	v6, outerV6 := d.flip(), d.flip()
	return testframe.Spec{
		Src: d.endpoint(v6), Dst: d.endpoint(v6), Payload: d.payload(), Options: d.IntN(4) == 0,
		VLANs: []uint16{100, 200}[:d.IntN(3)], Tunnel: testframe.Tunnel(d.IntN(3)),
		OuterSrc: d.addr(outerV6), OuterDst: d.addr(outerV6),
		Checksum: d.flip(), Sequence: d.flip(), Key: uint32(d.IntN(2)) * d.Uint32(), InnerVLAN: uint16(d.IntN(2) * 7),
	}
}

func replyView(s testframe.Spec, payload []byte) view {
	const host, peer, innerHost = "\x02\x00\x00\x00\x00\x02", "\x02\x00\x00\x00\x00\x01", "\x02\x00\x00\x00\x00\x09"
	v := view{MACs: []string{host, peer}, Ports: [2]uint16{s.Dst.Port(), s.Src.Port()}, Payload: payload}
	v.Tags = [][]uint16{nil, {packet.TypeVLAN, 100}, {packet.TypeQinQ, 100, packet.TypeVLAN, 200}}[len(s.VLANs)]
	if s.Tunnel != testframe.None {
		v.Addrs, v.TTLs, v.TOSs = []netip.Addr{s.OuterDst, s.OuterSrc}, []uint8{64}, []uint8{0}
		v.GRE = greText(s.Checksum, s.Key != 0, s.Key)
	}
	if s.Tunnel == testframe.GREEthernet {
		if v.MACs = append(v.MACs, innerHost, peer); s.InnerVLAN != 0 {
			v.Tags = append(v.Tags, packet.TypeVLAN, s.InnerVLAN)
		}
	}
	v.Addrs, v.TTLs, v.TOSs = append(v.Addrs, s.Dst.Addr(), s.Src.Addr()), append(v.TTLs, 64), append(v.TOSs, 0)
	return v
}

func TestReply(t *testing.T) {
	d, in := newDice(), newInbox(t)
	for range 5000 {
		request, payload, can, frame := d.request(), d.payload(), d.offload(), d.bytes(1600)
		desc := in.receive(request.Build())
		n, used, err := Reply(frame, desc, payload, &own, can)
		tunnelled := request.Tunnel != testframe.None
		wantUsed := min(can, sendring.OffloadPlain)
		if tunnelled {
			innerTag := request.Tunnel == testframe.GREEthernet && request.InnerVLAN != 0
			if wantUsed = sendring.NoOffload; can == sendring.OffloadTunnel && !request.Checksum && !innerTag {
				wantUsed = can
			}
		}
		if err != nil || used != wantUsed {
			t.Fatalf("%+v with offload %d: offload %d, %v", request, can, used, err)
		}
		playCard(frame[:n], used)
		if got, want := judge(t, frame[:n]), replyView(request, payload); !reflect.DeepEqual(got, want) {
			t.Fatalf("got  %+v\nwant %+v", got, want)
		}

		desc.Flags = packet.ViaKernel
		if _, _, err := Reply(nil, desc, payload, &own, can); err != ErrViaKernel {
			t.Fatalf("through the kernel: %v", err)
		}
		if gre := d.bytes(1600); tunnelled {
			size, local, remote, err := ReplyGRE(gre, desc, payload, &own)
			want := frame[14+4*len(request.VLANs)+ipSize(remote) : n]
			if err != nil || local != request.OuterDst || remote != request.OuterSrc || !bytes.Equal(gre[:size], want) {
				t.Fatalf("%+v: %v to %v, %v\ngot  %x\nwant %x", request, local, remote, err, gre[:size], want)
			}
		}
	}
}

func TestReplyLimits(t *testing.T) {
	d, in, frame := newDice(), newInbox(t), make([]byte, 1<<17)
	for range 200 {
		request := d.request()
		desc := in.receive(request.Build())
		empty, _, _ := Reply(frame, desc, nil, &own, d.offload())
		fits := 1514 + 4*len(request.VLANs) - empty
		for _, c := range []struct {
			room, payload int
			want          error
		}{{2000, fits, nil}, {2000, fits + 1, ErrTooLarge}, {empty + 20, 20, nil}, {empty + 19, 20, ErrTooLarge}} {
			if _, _, err := Reply(frame[:c.room:c.room], desc, make([]byte, c.payload), &own, d.offload()); err != c.want {
				t.Fatalf("%+v: %+v: %v", request, c, err)
			}
		}
		for size, want := range map[int]error{fits + 0xffff - 1500: nil, fits + 0xffff - 1499: ErrTooLarge} {
			if request.Tunnel == testframe.None {
				want = ErrUnanswerable
			}
			if _, _, _, err := ReplyGRE(frame, desc, make([]byte, size), &own); err != want {
				t.Fatalf("%+v: %d bytes in GRE: %v", request, size, err)
			}
		}
	}
}

func TestReplyToGroup(t *testing.T) {
	in, frame := newInbox(t), make([]byte, 200)
	for _, c := range [][3]string{
		{"198.18.0.1:1", "239.1.1.1:2", "198.18.0.2"},
		{"198.18.0.1:1", "198.18.0.255:2", "198.18.0.2"},
		{"198.19.0.1:1", "255.255.255.255:2", "198.18.5.2"},
		{"198.18.0.1:1", "198.18.0.127:2", "198.18.0.127"},
		{"[fe80::1]:1", "[ff02::1]:2", "fe80::2"},
		{"[fd01::1]:1", "[ff05::1]:2", "fd00::2"},
	} {
		request := testframe.Spec{Src: netip.MustParseAddrPort(c[0]), Dst: netip.MustParseAddrPort(c[1]), DstMAC: net.HardwareAddr{1, 0, 0x5e, 1, 1, 1}}
		n, _, err := Reply(frame, in.receive(request.Build()), nil, &own, sendring.NoOffload)
		if v := judge(t, frame[:n]); err != nil || v.Addrs[0].String() != c[2] || v.MACs[0] != string(own.MAC[:]) {
			t.Errorf("%v: %+v, %v", c, v, err)
		}
	}
}

func TestUnanswerable(t *testing.T) {
	from := func(src string) []byte { return testframe.Spec{Src: netip.MustParseAddrPort(src)}.Build() }
	with := func(frame []byte, at int, b byte) []byte { frame[at] = b; return frame }
	in := newInbox(t)
	for name, frame := range map[string][]byte{
		"mirror":             testframe.Spec{Tunnel: testframe.ERSPAN2}.Build(),
		"not UDP":            with(testframe.Spec{Tunnel: testframe.GRE}.Build(), 14+20+4+9, 6),
		"port 0":             from("198.18.0.1:0"),
		"unspecified":        from("0.0.0.0:68"),
		"unspecified IPv6":   from("[::]:1"),
		"multicast":          from("224.0.0.1:1"),
		"multicast IPv6":     from("[ff02::1]:1"),
		"broadcast":          from("255.255.255.255:1"),
		"group MAC":          with(from("198.18.0.1:1"), 6, 1),
		"inner group MAC":    with(testframe.Spec{Tunnel: testframe.GREEthernet}.Build(), 14+20+4+6, 1),
		"multicast tunnel":   testframe.Spec{Tunnel: testframe.GRE, OuterSrc: netip.MustParseAddr("224.0.0.1")}.Build(),
		"no address to give": testframe.Spec{Dst: netip.MustParseAddrPort("239.1.1.1:1")}.Build(),
	} {
		if _, _, err := Reply(make([]byte, 200), in.receive(frame), nil, &Own{MTU: 1500}, sendring.NoOffload); !errors.Is(err, ErrUnanswerable) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func FuzzReply(f *testing.F) {
	d, in := newDice(), newInbox(f)
	for range 40 {
		request := d.request()
		request.Payload = d.bytes(d.IntN(40))
		f.Add(request.Build(), uint16(d.IntN(300)))
	}
	f.Fuzz(func(t *testing.T, request []byte, room uint16) {
		desc := in.receive(request)
		if desc == nil {
			return
		}
		frame := make([]byte, room)
		_, _, _, _ = ReplyGRE(frame, desc, desc.Payload(), &own)
		n, _, err := Reply(frame, desc, desc.Payload(), &own, sendring.NoOffload)
		slow := make([]byte, room)
		slowN, _, slowErr := replyAny(slow, desc, desc.Payload(), &own, sendring.NoOffload)
		// Only the slow way knows a subnet's broadcast that came to a unicast MAC.
		if (err != slowErr || !bytes.Equal(frame[:n], slow[:slowN])) && !own.isSubnetBroadcast(desc.Dst().Addr()) {
			t.Fatalf("quick %x, %v\nslow  %x, %v", frame[:n], err, slow[:slowN], slowErr)
		}
		if err != nil {
			return
		}
		var h packet.Headers
		frame = frame[:n]
		if h.Parse(frame) != drop.None || h.VerifyDatagram(frame, 0) != drop.None ||
			h.Encap != desc.Encap || h.Encap != packet.Plain && h.VerifyTunnel(frame, 0) != drop.None {
			t.Fatalf("a broken reply: %x", frame)
		}
		to := netip.AddrPortFrom(h.Inner.Dst(frame), h.DstPort(frame))
		if to != desc.Src() || !slices.Equal(frame[n-h.PayloadLen:], desc.Payload()) {
			t.Fatalf("the wrong reply: %x", frame)
		}
	})
}

func BenchmarkReply(b *testing.B) {
	for i, request := range []testframe.Spec{{}, {Src: v6Spec.Dst}, {Tunnel: testframe.GRE}} {
		for _, can := range []sendring.Offload{sendring.OffloadTunnel, sendring.NoOffload} {
			b.Run(fmt.Sprintf("%s/offload=%t", []string{"ipv4", "ipv6", "gre"}[i], can != sendring.NoOffload), func(b *testing.B) {
				desc, frame, payload := newInbox(b).receive(request.Build()), make([]byte, 2048), make([]byte, 18)
				for range b.N {
					_, _, _ = Reply(frame, desc, payload, &own, can)
				}
			})
		}
	}
}
