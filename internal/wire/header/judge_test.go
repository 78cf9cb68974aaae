package header

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/millrace-io/millrace/internal/hw/sendring"
)

// A view is what gopacket sees in a frame, outermost first.
type view struct {
	MACs    []string // source, then destination
	Tags    []uint16
	Addrs   []netip.Addr
	TTLs    []uint8
	TOSs    []uint8
	GRE     string
	Ports   [2]uint16
	Payload []byte
}

func greText(checksum, hasKey bool, key uint32) string { return fmt.Sprint(checksum, hasKey, key) }

// sum16 is the Internet sum, written apart from the one under test.
func sum16(parts ...[]byte) uint16 {
	var sum uint32
	for i, b := range bytes.Join(parts, nil) {
		sum += uint32(b) << (8 * (1 - i%2))
		sum = sum&0xffff + sum>>16
	}
	return uint16(sum)
}

func decode(frame []byte) gopacket.Packet {
	return gopacket.NewPacket(frame, layers.LayerTypeEthernet, gopacket.NoCopy)
}

// playCard finishes the checksums that were left to a device.
func playCard(frame []byte, used sendring.Offload) {
	if used == sendring.NoOffload {
		return
	}
	for _, layer := range decode(frame).Layers() {
		switch l := layer.(type) {
		case *layers.IPv4:
			be.PutUint16(l.Contents[10:], ^sum16(l.Contents))
		case *layers.UDP:
			sum := ^sum16(l.Contents, l.Payload)
			if sum == 0 {
				sum = 0xffff
			}
			be.PutUint16(l.Contents[6:], sum)
			return
		}
	}
}

// judge checks a frame's lengths and checksums, and returns what it holds.
func judge(t testing.TB, frame []byte) (v view) {
	t.Helper()
	var network gopacket.NetworkLayer
	ip := func(l gopacket.NetworkLayer, ttl, tos uint8, lengthError int) {
		src, _ := netip.AddrFromSlice(l.NetworkFlow().Src().Raw())
		dst, _ := netip.AddrFromSlice(l.NetworkFlow().Dst().Raw())
		network, v.Addrs, v.TTLs, v.TOSs = l, append(v.Addrs, src, dst), append(v.TTLs, ttl), append(v.TOSs, tos)
		if lengthError != 0 {
			t.Fatalf("an IP length is off by %d in %x", lengthError, frame)
		}
	}
	at := 0
	for _, layer := range decode(frame).Layers() {
		switch l := layer.(type) {
		case *layers.Ethernet:
			v.MACs = append(v.MACs, string(l.SrcMAC), string(l.DstMAC))
		case *layers.Dot1Q:
			v.Tags = append(v.Tags, be.Uint16(frame[at-2:]), be.Uint16(l.Contents))
		case *layers.IPv4:
			ip(l, l.TTL, l.TOS, at+int(l.Length)-len(frame))
			if sum16(l.Contents) != 0xffff || l.IHL != 5 || l.Flags != layers.IPv4DontFragment {
				t.Fatalf("bad IPv4 header in %x", frame)
			}
		case *layers.IPv6:
			ip(l, l.HopLimit, l.TrafficClass, at+40+int(l.Length)-len(frame))
		case *layers.GRE:
			v.GRE = greText(l.ChecksumPresent, l.KeyPresent, l.Key)
			if l.SeqPresent || l.ChecksumPresent && sum16(frame[at:]) != 0xffff {
				t.Fatalf("bad GRE header in %x", frame)
			}
		case *layers.UDP:
			v.Ports, v.Payload = [2]uint16{uint16(l.SrcPort), uint16(l.DstPort)}, l.Payload
			flow := network.NetworkFlow()
			sum := sum16(flow.Src().Raw(), flow.Dst().Raw(), []byte{0, 17}, l.Contents[4:6], frame[at:])
			if sum != 0xffff || l.Checksum == 0 || at+int(l.Length) != len(frame) {
				t.Fatalf("bad UDP header in %x", frame)
			}
			return v
		}
		at += len(layer.LayerContents())
	}
	t.Fatalf("no datagram in %x", frame)
	return v
}

type dice struct{ *rand.Rand }

func newDice() dice { return dice{rand.New(rand.NewPCG(1, 2))} }

func (d dice) flip() bool { return d.IntN(2) == 0 }

func (d dice) bytes(n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(d.Uint32())
	}
	return b
}

func (d dice) payload() []byte { return d.bytes(d.IntN([]int{4, 40, 1300}[d.IntN(3)])) }

func (d dice) addr(v6 bool) netip.Addr {
	if v6 {
		return netip.AddrFrom16([16]byte(append([]byte{0xfd}, d.bytes(15)...)))
	}
	return netip.AddrFrom4([4]byte(append([]byte{198, 19}, d.bytes(2)...)))
}

func (d dice) endpoint(v6 bool) netip.AddrPort {
	return netip.AddrPortFrom(d.addr(v6), uint16(1+d.IntN(0xffff)))
}

func (d dice) offload() sendring.Offload { return sendring.Offload(d.IntN(3)) }
