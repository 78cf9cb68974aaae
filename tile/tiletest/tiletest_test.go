package tiletest_test

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/tile"
	"github.com/millrace-io/millrace/tile/tiletest"
)

var (
	addr     = netip.MustParseAddr
	addrPort = netip.MustParseAddrPort
	hello    = tiletest.Packet{Payload: []byte("hello")}
	poisoned = bytes.Repeat([]byte{tiletest.Poison}, len(hello.Payload))
)

func each(visit func(b *tile.Batch, p *tile.Packet)) tile.Handler {
	return func(b *tile.Batch) {
		packets := b.Packets()
		for i := range packets {
			visit(b, &packets[i])
		}
	}
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s: got %+v, want %+v", what, got, want)
	}
}

// A spy is a test that notes its failures.
type spy struct {
	testing.TB
	failures string
	cleanup  func()
}

func (s *spy) Cleanup(f func())                  { s.cleanup = f }
func (s *spy) Errorf(format string, args ...any) { s.failures += fmt.Sprintf(format, args...) }
func (s *spy) Fatalf(format string, args ...any) {
	s.Errorf(format, args...)
	runtime.Goexit()
}

func failuresOf(t *testing.T, test func(testing.TB)) string {
	s, done := &spy{TB: t, cleanup: func() {}}, make(chan struct{})
	go func() {
		defer close(done)
		test(s)
		s.cleanup()
	}()
	<-done
	return s.failures
}

func TestAPacketArrivesAsDescribedAndIsAnsweredTheSameWay(t *testing.T) {
	ends := [][2]string{{"198.18.0.1", "198.18.0.2"}, {"fd00::1", "fd00::2"}}
	for encap := tile.EncapNone; encap <= tile.EncapGeneve; encap++ {
		for i := range 4 {
			inner, outer := ends[i%2], ends[i/2]
			in := tiletest.Packet{
				Src: netip.AddrPortFrom(addr(inner[0]), 7), Dst: netip.AddrPortFrom(addr(inner[1]), 53),
				Payload: []byte("ask"), Time: time.Unix(5, 6), VLANs: []uint16{12},
			}
			answer := tiletest.Packet{Src: in.Dst, Dst: in.Src, Payload: []byte("answer")}
			if encap != tile.EncapNone {
				in.Tunnel = tiletest.Tunnel{Encap: encap, Src: addr(outer[0]), Dst: addr(outer[1]), Key: 77}
				answer.Tunnel = tiletest.Tunnel{Encap: encap, Src: in.Tunnel.Dst, Dst: in.Tunnel.Src, Key: 77}
			}
			var seen tiletest.Packet
			var err error
			result := tiletest.New(t, each(func(b *tile.Batch, p *tile.Packet) {
				tunnel, _ := p.Tunnel()
				seen = tiletest.Packet{
					Src: p.Src(), Dst: p.Dst(), Payload: bytes.Clone(p.Payload()), Time: b.Time(p), VLANs: []uint16{p.VLAN()},
					Tunnel: tiletest.Tunnel{Encap: p.Encap(), Src: tunnel.Src, Dst: tunnel.Dst, Key: tunnel.Key},
				}
				err = b.Reply(p, answer.Payload)
			})).Deliver(in)
			equal(t, "the packet", seen, in)
			if encap != tile.EncapERSPAN {
				equal(t, "the reply", result.Sent, []tiletest.Packet{answer})
			} else if !errors.Is(err, tile.ErrUnreachable) || len(result.Sent) > 0 {
				t.Errorf("a mirrored packet was answered: %v, %v", err, result.Sent)
			}
		}
	}
}

func TestRulesChooseAndNumberPackets(t *testing.T) {
	var met []int
	tl := tiletest.New(t, each(func(b *tile.Batch, p *tile.Packet) { met = append(met, b.Rule(p)) }),
		flow.MustParse("udp:[fd00::2]:53"), flow.MustParse("udp:54"))
	r := tl.Deliver(tiletest.Packet{Dst: addrPort("198.18.0.2:54")}, hello, tiletest.Packet{Dst: addrPort("198.18.0.2:55")}, tiletest.Packet{Frame: []byte{}})
	equal(t, "rules", met, []int{1, 0})
	equal(t, "result", r, tiletest.Result{Delivered: 2, Drops: map[string]uint64{"no_flow": 1, "truncated": 1}})
}

func TestBatchesSendsAndFlush(t *testing.T) {
	collector := addrPort("198.18.0.9:2055")
	to, err := tile.NewDestination(tile.DestinationConfig{Addr: collector})
	if err != nil {
		t.Fatal(err)
	}
	var sizes []int
	tl := tiletest.New(t, func(b *tile.Batch) {
		sizes = append(sizes, len(b.Packets()))
		b.ForwardInPlace(to, 1)
		if len(b.Packets()) == 0 {
			_ = b.Send(collector, []byte("sum"))
		}
	}, flow.MustParse("udp:198.18.0.2:53"))
	forwarded := tiletest.Packet{Src: addrPort("198.18.0.2:53"), Dst: collector, Payload: hello.Payload}
	equal(t, "forwarded", tl.Deliver(slices.Repeat([]tiletest.Packet{hello}, 70)...).Sent, []tiletest.Packet{forwarded, forwarded})
	forwarded.Payload = []byte("sum")
	equal(t, "flushed", tl.Flush().Sent, []tiletest.Packet{forwarded})
	equal(t, "batches", sizes, []int{64, 6, 0})
	equal(t, "the destination's counts", to.Stats(), tile.DestinationStats{Sent: 2})
}

func TestTheLongestPayloadsArriveAndLongerOnesAreCounted(t *testing.T) {
	for most, p := range map[int]tiletest.Packet{
		65507: {}, 65527: {Src: addrPort("[fd00::1]:1")}, 65457: {Tunnel: tiletest.Tunnel{Encap: tile.EncapVXLAN}},
	} {
		var got []int
		tl := tiletest.New(t, each(func(_ *tile.Batch, p *tile.Packet) { got = append(got, len(p.Payload())) }))
		longer := p
		p.Payload = make([]byte, most)
		longer.Payload = make([]byte, most+1)
		equal(t, "drops", tl.Deliver(p, longer).Drops, map[string]uint64{"too_long": 1})
		equal(t, "sizes", got, []int{most})
	}
}

func TestEveryPanicReachesTheTest(t *testing.T) {
	tl := tiletest.New(t, func(*tile.Batch) { panic(os.ErrInvalid) })
	for _, call := range []func(){func() { tl.Deliver(hello) }, func() { tl.Deliver(hello) }, func() { tl.Flush() }} {
		func() {
			defer func() { equal(t, "the panic", recover(), any(os.ErrInvalid)) }()
			call()
		}()
	}
}

func TestPayloadsArePoisonedOnceTheyAreInvalid(t *testing.T) {
	var borrowed []byte
	var kept tile.Kept
	tl := tiletest.New(t, each(func(b *tile.Batch, p *tile.Packet) {
		borrowed = p.Payload()
		kept, _ = b.Keep(p)
	}))
	tl.Deliver(hello)
	runtime.GC()
	equal(t, "after the handler", borrowed, poisoned)
	equal(t, "kept", string(kept.Payload()), "hello")
	tile.Release(kept, kept)
	equal(t, "packets kept", tl.Kept(), 0)
	equal(t, "released", kept.Payload(), poisoned)
}

func TestAKeepWithNoReleaseFailsTheTest(t *testing.T) {
	failures := failuresOf(t, func(t testing.TB) {
		tl := tiletest.New(t, each(func(b *tile.Batch, p *tile.Packet) { b.Keep(p) }))
		tl.KeepLimit = 2
		tl.Deliver(hello, hello, hello)
	})
	if !strings.Contains(failures, "2 kept packets were never released") {
		t.Errorf("the test failed with %q", failures)
	}
}

func TestBadPacketsAreRefusedByName(t *testing.T) {
	for want, p := range map[string]tiletest.Packet{
		"different IP versions": {Src: addrPort("[fd00::1]:1"), Dst: addrPort("198.18.0.2:1")},
		"VLAN 4096":             {VLANs: []uint16{4096}},
		"set Tunnel.Encap":      {Tunnel: tiletest.Tunnel{Key: 1}},
		"24 bits of vxlan":      {Tunnel: tiletest.Tunnel{Encap: tile.EncapVXLAN, Key: 1 << 24}},
	} {
		if got := failuresOf(t, func(t testing.TB) { tiletest.New(t, func(*tile.Batch) {}).Deliver(p) }); !strings.Contains(got, want) {
			t.Errorf("the test failed with %q, want %q", got, want)
		}
	}
}

func TestTimeFollowsASynctestBubble(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var times []time.Time
		tl := tiletest.New(t, each(func(b *tile.Batch, p *tile.Packet) { times = append(times, b.Time(p)) }))
		tl.Deliver(hello)
		time.Sleep(48 * time.Hour)
		tl.Deliver(hello)
		equal(t, "the gap", times[1].Sub(times[0]), 48*time.Hour)
	})
}

func TestACaptureIsDeliveredWithItsTimes(t *testing.T) {
	var file bytes.Buffer
	w := pcapgo.NewWriter(&file)
	err := w.WriteFileHeader(1<<16, layers.LinkTypeEthernet)
	want := map[string]int64{"first": 100, "second": 200}
	for payload, at := range want {
		frame := testframe.Spec{Payload: []byte(payload)}.Build()
		err = errors.Join(err, w.WritePacket(gopacket.CaptureInfo{Timestamp: time.Unix(at, 0), CaptureLength: len(frame), Length: len(frame)}, frame))
	}
	whole, cut := filepath.Join(t.TempDir(), "whole"), filepath.Join(t.TempDir(), "cut")
	if err := errors.Join(err, os.WriteFile(whole, file.Bytes(), 0o600), os.WriteFile(cut, file.Bytes()[:file.Len()-1], 0o600)); err != nil {
		t.Fatal(err)
	}
	got := map[string]int64{}
	tiletest.New(t, each(func(b *tile.Batch, p *tile.Packet) { got[string(p.Payload())] = b.Time(p).Unix() })).Deliver(tiletest.ReadCapture(t, whole)...)
	if !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	if failures := failuresOf(t, func(t testing.TB) { tiletest.ReadCapture(t, cut) }); !strings.Contains(failures, "frame 2: the capture is cut short") {
		t.Errorf("the test failed with %q", failures)
	}
}
