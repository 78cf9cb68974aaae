package conformance

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"testing"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/tile"
)

// exchange injects frames in parts that fit a send ring, and returns the frames that
// the host sends, of which each must cause so many.
func (s *site) exchange(t *testing.T, frames [][]byte, each int) (sent [][]byte) {
	t.Helper()
	for part := range slices.Chunk(frames, 100) {
		s.wire.inject(t, part...)
		sent = append(sent, s.awaitSent(t, each*len(part))...)
	}
	return sent
}

func expectSame(t *testing.T, got, want []string) {
	t.Helper()
	slices.Sort(got)
	slices.Sort(want)
	for i := range min(len(got), len(want)) {
		if got[i] != want[i] {
			t.Fatalf("of %d frames, one is\n%.200s\nwhere this should be:\n%.200s", len(got), got[i], want[i])
		}
	}
	if len(got) != len(want) {
		t.Fatalf("%d frames, want %d", len(got), len(want))
	}
}

// finishChecksums keeps the kernel's frames from reaching a veth's peer unfinished.
func (s *site) finishChecksums(t *testing.T) {
	if s.veth != nil {
		testutil.NeedTool(t, "ethtool")
		testutil.Sh(t, "ethtool -K eth0 tx off")
		t.Cleanup(func() { testutil.Sh(t, "ethtool -K eth0 tx on") })
	}
}

// shortLaps makes every frame change sides several times.
func shortLaps(c *engine.Config) { c.RingSize, c.SendRingSize = 256, 256 }

// laps returns more datagrams than the small rings of three tiles hold.
func laps() (specs []spec) {
	for i := range 1600 {
		specs = append(specs, spec{Src: at(peer4, uint16(10000+i)), Payload: bytes.Repeat(fmt.Append(nil, i, " "), 1+i%40)})
	}
	return specs
}

// A keeper keeps a few packets before they are sent in place, and checks at the
// end that nothing has written over them.
type keeper struct {
	mu     sync.Mutex
	kept   []tile.Kept
	frames [][]byte
}

func (k *keeper) keepOne(b *tile.Batch) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if packets := b.Packets(); len(k.kept) < 20 {
		if kept, ok := b.Keep(&packets[len(packets)/2]); ok {
			k.kept, k.frames = append(k.kept, kept), append(k.frames, kept.AppendFrame(nil))
		}
	}
}

func (k *keeper) check(t *testing.T) {
	t.Helper()
	defer tile.Release(k.kept...)
	if len(k.kept) == 0 {
		t.Error("nothing was kept")
	}
	for i := range k.kept {
		if got := k.kept[i].AppendFrame(nil); !bytes.Equal(got, k.frames[i]) {
			t.Fatalf("a kept frame became %x, from %x", got, k.frames[i])
		}
	}
}

// expectUsedUp takes a batch that has all been sent in place, and an earlier copy of a packet.
func expectUsedUp(t *testing.T, b *tile.Batch, before tile.Packet) {
	packets := b.Packets()
	for i := range packets {
		p := &packets[i]
		_, tunnelled := p.Tunnel()
		if _, kept := b.Keep(p); kept || tunnelled || p.IsUDP() || len(p.Payload()) > 0 || p.Src() != at(netip.IPv4Unspecified(), 0) {
			t.Errorf("a packet that was sent in place is from %v, with %q; kept: %v", p.Src(), p.Payload(), kept)
		}
	}
	if _, kept := b.Keep(&before); kept {
		t.Error("a packet that was sent in place was kept through a copy")
	}
}

func testReplyInPlace(t *testing.T, s *site) {
	s.finishChecksums(t)
	r := s.start(t, shortLaps)
	var k keeper
	for _, rule := range []string{"udp:9000", "gre/udp:9000"} {
		r.add(rule, func(b *tile.Batch) {
			packets := b.Packets()
			for i := range packets {
				slices.Reverse(packets[i].Payload())
				if payload := packets[i].Payload(); len(payload) > 0 {
					payload[0] = '!'
				}
			}
			k.keepOne(b)
			first := packets[0]
			const even = 0x5555555555555555
			if unsent := b.ReplyInPlace(even).All() | b.ReplyInPlace(^tile.Selection(even)).All(); unsent != 0 {
				t.Errorf("unsent: %b", unsent)
			}
			expectUsedUp(t, b, first)
			if again := b.ReplyInPlace(tile.All); again.Unreachable.Len() != len(packets) {
				t.Errorf("answering %d packets twice: %+v", len(packets), again)
			}
		})
	}
	var frames [][]byte
	var got, want []string
	for _, k := range append(s.kinds(), laps()...) {
		if encap := encapOf[k.Tunnel]; k.Tunnel != testframe.None && encap != tile.EncapGRE && encap != tile.EncapGREEthernet {
			continue
		}
		frames = append(frames, k.Build())
		slices.Reverse(k.Payload)
		copy(k.Payload, "!")
		want = append(want, path(k.Build(), true))
	}
	answers := s.exchange(t, frames, 1)
	for _, frame := range answers {
		got = append(got, path(frame, false))
	}
	expectSame(t, got, want)
	s.judgeChecksums(t, answers)
	if stats, n := r.stop(), uint64(len(frames)); stats.Sent != n || stats.SendDrops["unreachable"] != n || sum(stats.SendDrops) != n {
		t.Errorf("%d packets, each answered twice: sent %d, drops %v", n, stats.Sent, stats.SendDrops)
	}
	k.check(t)
}
