package header

import (
	"bytes"
	"math/rand/v2"
	"net/netip"
	"testing"

	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
)

// FuzzFillAgreesWithWrite takes the payloads' lengths from its input.
func FuzzFillAgreesWithWrite(f *testing.F) {
	const frames, stride, most = 16, 384, 250
	region, err := mem.Map(mem.System{}, frames*stride)
	if err != nil {
		f.Fatal(err)
	}
	defer region.Close()
	random := rand.New(rand.NewPCG(7, 8))
	for i := range 300 {
		var lengths []byte
		for range random.IntN(6) {
			lengths = append(lengths, bytes.Repeat([]byte{byte(random.IntN(32 << (i % 4)))}, random.IntN(9))...)
		}
		f.Add(lengths, random.Uint32(), uint8(i))
	}
	f.Fuzz(func(t *testing.T, lengths []byte, start uint32, kind uint8) {
		spec := Spec{Src: netip.MustParseAddrPort("198.18.0.2:9"), Dst: netip.MustParseAddrPort("198.18.0.1:7")}
		switch kind % 5 {
		case 2:
			spec.Src, spec.Dst = netip.MustParseAddrPort("[fd00::2]:9"), netip.MustParseAddrPort("[fd00::d8c0]:7")
		case 3:
			spec.VLANs[0] = Tag{0x8100, 5}
		case 4:
			spec.Tunnel = Tunnel{Local: spec.Src.Addr(), Remote: spec.Dst.Addr()}
		}
		var template Template
		template.Set(&spec)
		r := &sendring.Ring{
			Base: mem.Addr(region.Bytes), Stride: stride, Room: stride, Frames: make([]sendring.Outgoing, frames),
			Offloads: sendring.Offload(kind % 3), Posted: start, Done: start - 2,
		}
		r.Attach(nil)
		var payloads [][]byte
		for i, n := range lengths {
			payloads = append(payloads, make([]byte, n))
			for at := range payloads[i] {
				payloads[i][at] = byte(i + at)
			}
		}
		want := 0
		for want < min(len(payloads), frames-2) && len(payloads[want]) <= most {
			want++
		}
		if got := template.Fill(r, payloads, most); got != want || r.Posted != start+uint32(want) {
			t.Fatalf("posted %d, want %d", got, want)
		}
		for i, payload := range payloads[:want] {
			frame, at := make([]byte, stride), start+uint32(i)
			n, used := template.Write(frame, payload, r.Offloads)
			if got := mem.Slice[byte](r.Addr(at), n); r.Frames[r.Slot(at)] != (sendring.Outgoing{Len: uint32(n), Offload: used}) || !bytes.Equal(got, frame[:n]) {
				t.Fatalf("frame %d is %+v %x, want %x", i, r.Frames[r.Slot(at)], got, frame[:n])
			}
		}
	})
}
