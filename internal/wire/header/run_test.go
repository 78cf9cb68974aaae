package header

import (
	"bytes"
	"math/bits"
	"slices"
	"testing"

	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// randomDatagram describes random bytes as a parser might, mostly as bare IPv4.
func (d dice) randomDatagram(frame []byte) packet.Desc {
	copy(frame, d.bytes(len(frame)))
	desc := packet.Desc{Frame: mem.Addr(frame), Stamp: d.Uint64(), Flow: uint16(d.Uint32()), IPAt: bareIPAt, PayloadLen: uint16(d.IntN(110))}
	frame[0] &^= groupBit
	frame[6] &^= groupBit
	if d.IntN(8) == 0 {
		desc.IPAt += uint16(4 * d.IntN(70))
		desc.Encap = packet.GRE
	}
	desc.UDPAt = desc.IPAt + packet.IPv4Size
	desc.PayloadAt = uint32(desc.UDPAt) + packet.UDPSize
	if desc.IPAt == bareIPAt {
		desc.Encap = packet.Plain
	}
	ip := frame[desc.IPAt:]
	be.PutUint16(frame[desc.IPAt-2:], packet.TypeIPv4)
	ip[0] = 0x45
	ip[12] = 1 + ip[12]%223
	ip[16] = 1 + ip[16]%223
	be.PutUint16(ip[24:], packet.UDPSize+desc.PayloadLen)
	switch d.IntN(60) {
	case 0:
		frame[6] |= groupBit
	case 1:
		frame[0] |= groupBit
	case 2:
		ip[12] = 224
	case 3:
		ip[16] = 224
	case 4:
		clear(ip[12:16])
	case 5:
		clear(ip[20:22])
	case 6:
		desc.Flags = packet.Kept
	case 7:
		copy(ip[12:], bytes.Repeat([]byte{223, 255, 255, 255}, 2)) // sums that carry
	}
	return desc
}

func TestRunsAgreeWithThePlainWays(t *testing.T) {
	const slots, stride, most = 16, 512, 100
	received, d := testutil.Mapped(t, MaxRun*stride), newDice()
	own := &Own{MAC: [6]byte{2}, MTU: most + packet.IPv4Size + packet.UDPSize}
	r := &sendring.Ring{Base: mem.Addr(testutil.Mapped(t, slots*stride)), Stride: stride, Room: stride, Frames: make([]sendring.Outgoing, slots), Offloads: sendring.OffloadPlain}
	r.Attach(nil)
	taken := 0
	for round := range 1500 {
		replying, inPlace := round%3 == 0, round%3 != 1
		f := &Forwarder{Keep: Keep(d.IntN(8)), MaxPayload: most, NextID: uint16(-d.IntN(9))}
		f.Set(&Spec{SrcMAC: [6]byte(d.bytes(6)), DstMAC: [6]byte(d.bytes(6)), Src: d.endpoint(false), Dst: d.endpoint(false), TTL: uint8(d.Uint32()), TOS: uint8(d.Uint32())})
		run := &Run{Left: d.Uint64()&0xffffff | 1<<24}
		var want [][]byte // nil where the plain way refuses
		for i := range 25 {
			desc := d.randomDatagram(received[i*stride:][:stride])
			run.Descs = append(run.Descs, desc)
			if run.Left>>i&1 == 0 {
				continue
			}
			frame, n := make([]byte, stride), 0
			if replying {
				n, _, _ = Reply(frame, &desc, desc.Payload(), own, r.Offloads)
			} else if desc.PayloadLen <= most && f.CanKeepSource(&desc) {
				n, _ = f.Forward(frame, &desc, f.Keep, f.NextID+uint16(len(want)), r.Offloads)
			}
			want = append(want, frame[:n])
		}
		first, selected, before := d.Uint32(), run.Left, slices.Clone(run.Descs)
		r.Posted, r.Done = first, first-uint32(d.IntN(slots+1))
		free, n := r.Free(), 0
		if replying {
			n = run.ReplyInPlace(r, own)
		} else {
			n = run.Forward(r, f, inPlace)
		}
		if inPlace {
			r.PostCopies(run.Received[:n])
		}
		for i := range n {
			if got := r.Frame(first + uint32(i)); !bytes.Equal(got, want[i]) || r.Frames[r.Slot(first+uint32(i))].Offload != sendring.OffloadPlain {
				t.Fatalf("round %d, frame %d is\n%x, want\n%x", round, i, got, want[i])
			}
			if desc := &before[bits.TrailingZeros64(selected)]; inPlace {
				if !CanOverwrite(desc, bareSize) {
					t.Fatalf("round %d wrote over %+v", round, desc)
				}
				Spend(desc)
			}
			selected &= selected - 1
		}
		if n > free || r.Posted != first+uint32(n) || run.Left != selected || !slices.Equal(run.Descs, before) {
			t.Fatalf("round %d took %d with %d free, and left %b, want %b:\n%v, want\n%v", round, n, free, run.Left, selected, run.Descs, before)
		}
		taken += n
	}
	if canRewrite && taken < 3000 {
		t.Errorf("runs took only %d packets", taken)
	}
}
