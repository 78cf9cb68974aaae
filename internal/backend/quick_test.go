package backend

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

var quickRules = classify.New([]classify.Entry{
	{Rule: flow.MustParse("udp:9000"), Flow: 3}, {Rule: flow.MustParse("udp:198.18.0.2:9001"), Flow: 1},
	{Rule: flow.MustParse("udp:9002,src=198.18.0.0/24"), Flow: 2}, {Rule: flow.MustParse("gre"), Flow: 0},
})

func commonFrames() (frames [][]byte) {
	for size := range 40 {
		to := netip.AddrPortFrom(netip.MustParseAddr("198.18.0.2"), uint16(9000+size%2))
		frames = append(frames, testframe.Spec{Dst: to, Payload: slices.Repeat([]byte{0xfe}, size)}.Build())
	}
	return frames
}

// A quickPath is a fast parser, and the rules that it is tested with.
type quickPath struct {
	parse func(*classify.Table, []byte, packet.Trust, *packet.Desc) bool
	rules *classify.Table
	stale packet.Encap // one that it never gives, and so must overwrite
}

var plainPath = quickPath{quick, quickRules, packet.GRE}

// agrees reports whether the path took the frame, and fails if the general parser differs.
func (p quickPath) agrees(t *testing.T, frame []byte, trust packet.Trust) bool {
	got, want := packet.Desc{Stamp: 1, Flags: packet.Kept, Encap: p.stale}, packet.Desc{}
	if !p.parse(p.rules, frame, trust, &got) {
		return false
	}
	if reason := p.rules.Frame(frame, trust, &want); reason != drop.None || got != want {
		t.Fatalf("%x: got %+v, want %+v and %v", frame, got, want, reason)
	}
	return true
}

// mend makes the checksums pass again, so that the other checks have to decide.
func mend(frame []byte, unfinished bool) {
	if len(frame) < payloadAt {
		return
	}
	be.PutUint16(frame[ipAt+10:], 0)
	be.PutUint16(frame[ipAt+10:], ^packet.Fold(packet.Sum(frame[ipAt:udpAt], 0)))
	if be.PutUint16(frame[udpAt+6:], 0); unfinished {
		pseudo := packet.SumOf(packet.ProtoUDP) + packet.SumOf(be.Uint16(frame[udpAt+4:]))
		be.PutUint16(frame[udpAt+6:], packet.Fold(packet.Sum(frame[ipAt+12:udpAt], pseudo)))
	}
}

func TestQuickAgreesWithTheParser(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, sound := range commonFrames() {
		if !plainPath.agrees(t, sound, 0) {
			t.Fatalf("%x took the slow way", sound)
		}
		for range 3000 {
			frame := slices.Clone(sound[:len(sound)-random.IntN(2)*random.IntN(30)])
			frame[random.IntN(len(frame))] ^= 1 << random.IntN(8)
			if random.IntN(3) > 0 {
				mend(frame, random.IntN(2) == 0)
			}
			plainPath.agrees(t, frame, packet.TrustUnfinished*packet.Trust(random.IntN(2)))
		}
	}
}

func FuzzQuick(f *testing.F) {
	for i, frame := range commonFrames() {
		f.Add(frame, uint8(i), i%2 == 0)
	}
	f.Fuzz(func(t *testing.T, frame []byte, trust uint8, mended bool) {
		if frame = slices.Clone(frame); mended {
			mend(frame, trust&16 != 0)
		}
		plainPath.agrees(t, frame, packet.Trust(trust&15))
	})
}
