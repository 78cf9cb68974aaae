package packet

import (
	"bytes"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/drop"
)

var host6 = netip.MustParseAddrPort("[fd00::2]:9000")

func kinds() (specs []testframe.Spec) {
	for tunnel := testframe.None; tunnel <= testframe.GeneveIP; tunnel++ {
		for bits := range 64 {
			on := func(bit int) bool { return bits>>bit&1 != 0 }
			s := testframe.Spec{Tunnel: tunnel, Payload: bytes.Repeat([]byte{0xa5}, 20+bits), Options: on(0), Checksum: on(1), Sequence: on(1), GeneveOptions: bits % 32}
			if on(2) {
				s.Dst = host6
			}
			if on(3) {
				s.OuterDst = host6.Addr()
			}
			if on(4) {
				s.VLANs, s.InnerVLAN = []uint16{4094, 2}, 3
			}
			if on(5) && tunnel != testframe.None && tunnel != testframe.ERSPAN1 {
				s.Key = 1000
			}
			specs = append(specs, s.Filled())
		}
	}
	return specs
}

var usualPorts = map[uint16]flow.Tunnel{4789: flow.VXLAN, 6081: flow.Geneve}

func verdict(frame []byte, trust Trust) (h Headers, r drop.Reason) {
	r = h.Parse(frame)
	if r == drop.None && h.Encap == Plain {
		if kind, ok := usualPorts[h.DstPort(frame)]; ok {
			r = h.Open(frame, kind)
		}
	}
	if r == drop.None && h.Encap != Plain {
		r = h.VerifyTunnel(frame, trust)
	}
	if r == drop.None {
		r = h.VerifyDatagram(frame, trust)
	}
	return h, r
}

func (h *Headers) payload(frame []byte) []byte { return frame[h.Inner.Next+UDPSize:][:h.PayloadLen] }

func TestEveryKind(t *testing.T) {
	for _, s := range kinds() {
		frame := s.Build()
		h, r := verdict(append(slices.Clone(frame), "trailer"...), 0)
		if r != drop.None || !bytes.Equal(h.payload(frame), s.Payload) || h.Inner.Src(frame) != s.Src.Addr() || h.Inner.Dst(frame) != s.Dst.Addr() ||
			h.DstPort(frame) != s.Dst.Port() || h.Key != s.Key || (h.VLAN == 4094) != (s.VLANs != nil) || (h.Encap == Plain) != (s.Tunnel == testframe.None) {
			t.Fatalf("%+v: %v, %+v", s, r, h)
		}
		for size := range frame {
			if _, r := verdict(frame[:size:size], 0); r != drop.Truncated {
				t.Fatalf("%+v cut to %d bytes: %v", s, size, r)
			}
		}
		frame[len(frame)-1] ^= 1
		want := drop.BadUDPChecksum
		if s.Checksum && s.Tunnel != testframe.None && s.Tunnel < testframe.VXLAN {
			want = drop.BadGREChecksum
		}
		if _, r := verdict(frame, TrustUnfinished); r != want {
			t.Fatalf("%+v with a flipped bit: %v", s, r)
		}
	}
}

func TestMirroredFramesWithLabels(t *testing.T) {
	for _, s := range []testframe.Spec{
		{MPLS: []uint32{16}},
		{MPLS: []uint32{16, 17, 18}, InnerVLAN: 5, Dst: host6},
		{VendorTag: testframe.VNTag, InnerVLAN: 5},
		{VendorTag: testframe.CiscoTimeTag},
		{VendorTag: testframe.CiscoTimeTag, InnerVLAN: 5, MPLS: []uint32{16}},
	} {
		s.Payload = []byte("a payload that needs no padding")
		for _, s.Tunnel = range []testframe.Tunnel{testframe.GREEthernet, testframe.ERSPAN2, testframe.VXLAN, testframe.Geneve} {
			frame := s.Build()
			h, r := verdict(frame, 0)
			if r != drop.None || !h.Labelled || !bytes.Equal(h.payload(frame), s.Payload) {
				t.Fatalf("%+v: %v, %+v", s, r, h)
			}
			for size := h.CarriedAt; size < h.Inner.At; size++ {
				if _, next, _ := skipMirrored(frame[:size:size], h.CarriedAt); next >= 0 {
					t.Fatalf("%+v cut to %d bytes has a packet at %d", s, size, next)
				}
			}
		}
	}
}

func TestTrust(t *testing.T) {
	plain, gre, v6 := testframe.Spec{Payload: make([]byte, 30)}, testframe.Spec{Tunnel: testframe.GRE}, testframe.Spec{Dst: host6}
	vxlan, summed := testframe.Spec{Tunnel: testframe.VXLAN}, testframe.Spec{Tunnel: testframe.VXLAN, Checksum: true}
	geneve := testframe.Spec{Tunnel: testframe.Geneve}
	edit := func(s testframe.Spec, at int, b ...byte) []byte {
		frame := s.Build()
		copy(frame[at:], b)
		return frame
	}
	for i, c := range []struct {
		frame []byte
		trust Trust
		want  drop.Reason
	}{
		{edit(plain, 50, 1), TrustPlain, drop.None},
		{edit(plain, 50, 1), TrustInner, drop.BadUDPChecksum},
		{edit(plain, 39, 37), TrustPlain, drop.BadUDPChecksum}, // shorter than its IP packet
		{edit(plain, 40, 0, 0), 0, drop.None},
		{edit(plain, 40, 0x8c, 0x5f), 0, drop.BadUDPChecksum}, // the pseudo-header's sum alone
		{edit(plain, 40, 0x8c, 0x5f), TrustUnfinished, drop.None},
		{edit(gre, 64, 1), TrustInner, drop.None},
		{edit(gre, 64, 1), TrustPlain, drop.BadUDPChecksum},
		{edit(gre, 22, 1), TrustInner, drop.BadIPChecksum},
		{edit(v6, 60, 0, 0), TrustPlain, drop.BadUDPChecksum},
		{edit(v6, 60, 0, 0), TrustAll, drop.None},
		{edit(plain, 20, 0x20), TrustAll, drop.Fragment},
		{edit(plain, 21, 1), TrustAll, drop.Fragment},
		{edit(gre, 35, 1), TrustAll, drop.NotUDP}, // PPTP
		{edit(plain, 14, 0x44), TrustAll, drop.Malformed},
		{edit(vxlan, 42, 0), TrustAll, drop.Malformed}, // no VNI
		{edit(vxlan, 42, 0x88, 0, 1, 2), 0, drop.None}, // group policy
		{edit(vxlan, 90, 1), TrustPlain, drop.BadUDPChecksum},
		{edit(vxlan, 39, 30), TrustAll, drop.Truncated}, // the outer datagram ends before its IP packet
		{edit(summed, 48, 1), TrustPlain | TrustInner | TrustUnfinished, drop.BadUDPChecksum},
		{edit(summed, 40, 0x8c, 0x85), TrustUnfinished, drop.None},
		{edit(summed, 90, 0x8c, 0x41), TrustUnfinished, drop.None},
		{edit(summed, 90, 0x8c, 0x41), 0, drop.BadUDPChecksum},
		{edit(geneve, 42, 0x40), 0, drop.NotUDP},    // version 1
		{edit(geneve, 42, 0x3f), 0, drop.Malformed}, // options beyond the end
		{edit(geneve, 43, 0x80), 0, drop.NotUDP},    // a control message
		{edit(geneve, 43, 0x40), 0, drop.None},      // critical options
	} {
		if _, r := verdict(c.frame, c.trust); r != c.want {
			t.Errorf("case %d: %v, want %v", i, r, c.want)
		}
	}
}

func TestSumEqualsTheTextbooks(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for size := range 300 {
		for _, fill := range []func() byte{func() byte { return 0xff }, func() byte { return byte(random.Uint32()) }} {
			b, want := make([]byte, size), uint32(0)
			for i := range b {
				b[i] = fill()
				want += uint32(b[i]) << (8 - i%2*8)
				want = want>>16 + want&0xffff
			}
			if got := Fold(Sum(b, 0)); uint32(got) != want {
				t.Fatalf("%x: %#x, want %#x", b, got, want)
			}
		}
	}
}

// FuzzParseAgainstGopacket compares the two wherever both find a datagram, and
// requires us to find the plain ones that gopacket reads without complaint.
func FuzzParseAgainstGopacket(f *testing.F) {
	for i, s := range kinds() {
		if i%13 == 0 {
			f.Add(s.Build())
		}
	}
	f.Add(testframe.Spec{Tunnel: testframe.VXLAN, MPLS: []uint32{16, 17}}.Build())
	f.Fuzz(func(t *testing.T, frame []byte) {
		h, reason := verdict(frame, TrustAll)
		verdict(frame, TrustUnfinished)
		var ip gopacket.NetworkLayer
		opened := false // the outer datagram of a tunnel has gone by
		p, simple := gopacket.NewPacket(frame, layers.LayerTypeEthernet, gopacket.Default), true
		for i, layer := range p.Layers() {
			switch l := layer.(type) {
			case *layers.IPv4:
				ip, simple = l, simple && i == 1 && l.Version == 4 && be.Uint16(l.Contents[2:]) != 0
			case *layers.IPv6:
				ip, simple = l, simple && i == 1 && l.Version == 6 && l.NextHeader == layers.IPProtocolUDP && l.Length != 0
			case *layers.VXLAN:
				if reason == drop.None && (h.Encap != VXLAN || l.VNI != h.Key) {
					t.Fatalf("we read %+v, gopacket %v", h, p)
				}
			case *layers.Geneve:
				if reason == drop.None && (h.Encap != Geneve || l.VNI != h.Key || l.CriticalOption != h.Critical) {
					t.Fatalf("we read %+v, gopacket %v", h, p)
				}
			case *layers.UDP:
				if h.OuterPort != 0 && !opened {
					opened = true
					simple = false
					continue
				}
				if reason == drop.None && (ip == nil || !bytes.Equal(l.Payload, h.payload(frame)) ||
					uint16(l.DstPort) != h.DstPort(frame) || !bytes.Equal(ip.NetworkFlow().Src().Raw(), h.Inner.Src(frame).AsSlice())) && !h.isERSPAN1() {
					t.Fatalf("we read %+v, gopacket %v", h, p)
				}
				if reason != drop.None && simple && i == 2 && ip != nil && l.Length >= UDPSize && !p.Metadata().Truncated && typeAgrees(frame) {
					t.Fatalf("we gave %v for %v", reason, p)
				}
				return
			}
		}
	})
}

// isERSPAN1 tells the frames that gopacket misreads as type II.
func (h *Headers) isERSPAN1() bool { return h.Encap == ERSPAN && !h.HasKey }

func typeAgrees(frame []byte) bool { return be.Uint16(frame[12:]) == TypeOfIP(frame[EthernetSize:]) }

func FuzzSumAgreesWithGo(f *testing.F) {
	f.Add(bytes.Repeat([]byte{0xff}, 65535), ^uint64(0))
	f.Add(bytes.Repeat([]byte{1, 0xfe, 0x80}, 400), uint64(7))
	f.Fuzz(func(t *testing.T, b []byte, start uint64) {
		if got, want := Fold(Sum(b, start)), Fold(sumInGo(b, start)); got != want {
			t.Fatalf("%#x, want %#x", got, want)
		}
	})
}

func BenchmarkSum1200(b *testing.B) {
	payload := make([]byte, 1200)
	for name, sum := range map[string]func([]byte, uint64) uint64{"shipped": Sum, "go": sumInGo} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				sum(payload, 0)
			}
		})
	}
}
