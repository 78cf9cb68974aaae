package pcap

import (
	"bytes"
	"flag"
	"net/netip"
	"testing"

	"pgregory.net/rapid"

	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/header"
)

func TestMadeUpHeadersBecomeWhatASenderWrites(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.SampledFrom([]int{4, 16}).Draw(t, "family")
		endpoint := func() netip.AddrPort {
			addr, _ := netip.AddrFromSlice(rapid.SliceOfN(rapid.ByteMin(1), size, size).Draw(t, "address"))
			return netip.AddrPortFrom(addr, rapid.Uint16Min(1).Draw(t, "port"))
		}
		s := testframe.Spec{Src: endpoint(), Dst: endpoint(), Payload: rapid.SliceOfN(rapid.Byte(), 18, 200).Draw(t, "payload")}
		want := s.Build()
		clear(want[:12]) // a socket does not tell the MAC addresses
		got, udpAt := bytes.Clone(want), len(want)-len(s.Payload)-8
		copy(got[udpAt+4:], "junk")
		copy(got[map[int]int{4: 16, 16: 18}[size]:], "no")
		if header.CompleteReceived(got); !bytes.Equal(got, want) {
			t.Fatalf("got\n%x, want\n%x", got, want)
		}
	})
}

func TestWrongChecksumsAreRecordedAsTheyCame(t *testing.T) {
	frame := testframe.Spec{Payload: []byte("a payload with a flipped bit")}.Build()
	frame[50] ^= 1
	got := bytes.Clone(frame)
	header.FinishChecksum(got)
	if !bytes.Equal(got, frame) {
		t.Fatalf("got\n%x, want\n%x", got, frame)
	}
}

// TestMain seeds the property tests; -rapid.seed chooses another seed.
func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1") // rapid has registered it
	m.Run()
}
