package gen

import (
	"bytes"
	"math/rand/v2"
	"net/netip"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/app/gen/stamp"
	"github.com/millrace-io/millrace/internal/datapath/send"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/wire/header"
)

// A rig is a worker with a fake clock, and a device that sends when told to.
type rig struct {
	worker
	sender *send.Sender
	ring   sendring.Ring
	now    time.Duration
	ended  chan error
}

func (*rig) Flush() {}
func (*rig) Reap()  {}

func newRig(t testing.TB, cfg Config, plan Plan, offloads sendring.Offload) *rig {
	const frames, room = 256, 2112
	region, err := mem.Map(mem.System{}, frames*room)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { region.Close() })
	r := &rig{sender: send.New(nil, nil), ended: make(chan error, 1)}
	r.ring = sendring.Ring{Base: mem.Addr(region.Bytes), Stride: room, Room: room, Frames: make([]sendring.Outgoing, frames)}
	r.ring.Attach(r)
	r.sender.SetRing(0, &r.ring, nil)
	spec := header.Spec{Src: cfg.To, Dst: cfg.To, Tunnel: cfg.Tunnel.headers(cfg.Tunnel.Remote)}
	spec.Tunnel.Checksum = cfg.Tunnel.Remote.Is6()
	sizes, err := cfg.sizes(&spec, spec.MaxPayload(1500))
	if err != nil {
		t.Fatal(err)
	}
	r.writer = newWriter(spec, sizes, offloads, false)
	for i := range cfg.Flows {
		r.addStream(uint32(70+i), uint16(40000+i))
	}
	r.clock, r.pacer, r.worker.ended = clock{now: func() time.Duration { return r.now }}, pacer{alone, plan.Rate, 0}, r.ended
	r.quota, r.deadline = plan.limits()
	return r
}

func (r *rig) take() []byte {
	n := r.ring.Done
	r.ring.Done++
	return mem.Slice[byte](r.ring.Addr(n), int(r.ring.Frames[r.ring.Slot(n)].Len))
}

var (
	to4, to6   = netip.MustParseAddrPort("198.18.0.2:9000"), netip.MustParseAddrPort("[fd00::2]:9000")
	gre4, gre6 = Tunnel{Kind: flow.GRE, Remote: to4.Addr()}, Tunnel{Kind: flow.GRE, Remote: to6.Addr()}
	geneve6    = Tunnel{Kind: flow.Geneve, Remote: to6.Addr(), Key: 7}
	imixFrames = map[int]int{60: 700, 590: 400, 1514: 100}
)

func TestFramesAreNumberedAndCounted(t *testing.T) {
	for _, c := range []struct {
		Config
		frames map[int]int
	}{
		{Config{To: to4, Flows: 1, Size: stamp.Size}, map[int]int{60: 1200}},
		{Config{To: to4, Flows: 7, IMIX: true}, imixFrames},
		{Config{To: to6, Flows: 3, Size: 5}, map[int]int{67: 1200}},
		{Config{To: to4, Flows: 2}, map[int]int{42: 1200}},
		{Config{To: to6, Tunnel: gre4, Flows: 5, IMIX: true}, map[int]int{104: 700, 590: 400, 1514: 100}},
		{Config{To: to4, Tunnel: gre6, Flows: 500, Size: 100}, map[int]int{190: 1200}},
	} {
		r := newRig(t, c.Config, Plan{Count: 1200}, sendring.NoOffload)
		for n := 0; len(r.ended) == 0 || r.ring.Done != r.ring.Posted; n++ {
			r.Produce(r.sender) // the ring is full nearly throughout
			frame := r.take()
			c.frames[len(frame)]--
			udp := gopacket.NewPacket(frame, layers.LayerTypeEthernet, gopacket.Default).Layer(layers.LayerTypeUDP).(*layers.UDP)
			want := make([]byte, 1500)
			if len(udp.Payload) >= stamp.Size {
				stamp.Stamp{Stream: uint32(70 + n%c.Flows), Sequence: uint64(n / c.Flows)}.Words().Put((*[stamp.Size]byte)(want))
			}
			if int(udp.SrcPort) != 40000+n%c.Flows || !bytes.HasPrefix(want, udp.Payload) {
				t.Fatalf("%v: packet %d is from port %d, and holds %x", c.To, n, udp.SrcPort, udp.Payload)
			}
		}
		for size, left := range c.frames {
			if left != 0 {
				t.Errorf("%v: %d too few frames of %d bytes", c.To, left, size)
			}
		}
	}
}

// The template sums every byte, where the writer adds only the stamp.
func TestFramesAreThoseOfATemplate(t *testing.T) {
	random, want := rand.New(rand.NewPCG(4, 4)), make([]byte, 2048)
	for _, cfg := range []Config{{To: to4}, {To: to6}, {To: to4, Tunnel: gre6}, {To: to6, Tunnel: gre4}, {To: to4, Tunnel: geneve6}} {
		for _, offloads := range []sendring.Offload{sendring.NoOffload, sendring.OffloadPlain, sendring.OffloadTunnel} {
			cfg.Flows, cfg.Size = 1, stamp.Size+random.IntN(9)
			r := newRig(t, cfg, Plan{}, offloads)
			var template header.Template
			r.spec.Src = netip.AddrPortFrom(r.spec.Src.Addr(), 40000)
			r.spec.Tunnel.Overlay.SrcPort = 40000
			template.Set(&r.spec)
			r.next.sequence, r.worker.clock.unixNano = 1<<32-100, random.Int64()
			for range 70_000 { // enough for every checksum to occur, 0 among them
				if r.ring.Done == r.ring.Posted {
					r.Produce(r.sender)
				}
				used, got := r.ring.Frames[r.ring.Slot(r.ring.Done)].Offload, r.take()
				if n, wantUsed := template.Write(want, got[template.Size():], offloads); !bytes.Equal(got, want[:n]) || used != wantUsed {
					t.Fatalf("offload %d, want %d:\n got %x\nwant %x", used, wantUsed, got, want[:n])
				}
			}
		}
	}
}

func TestOnePacketASecond(t *testing.T) {
	r := newRig(t, Config{To: to4, Flows: 1, Size: stamp.Size}, Plan{Rate: 1, Duration: 10 * time.Second}, sendring.NoOffload)
	for len(r.ended) == 0 {
		r.now += r.Produce(r.sender)
	}
	if err := <-r.ended; err != nil || r.ring.Posted != 10 {
		t.Fatalf("%d packets in ten seconds: %v", r.ring.Posted, err)
	}
	for i := range int64(10) {
		if s, _ := stamp.Parse(r.take()[42:]); s.Time != i*1e9 {
			t.Errorf("packet %d left at %v", i, time.Duration(s.Time))
		}
	}
}

func TestADeadDeviceEndsTheRun(t *testing.T) {
	r := newRig(t, Config{To: to4, Flows: 1}, Plan{}, sendring.NoOffload)
	for ; len(r.ended) == 0 && r.now < time.Minute; r.now += time.Second {
		r.Produce(r.sender)
	}
	if len(r.ended) == 0 || <-r.ended != errStalled {
		t.Error("the run did not fail")
	}
}

func TestProducingAllocatesNothing(t *testing.T) {
	r := newRig(t, Config{To: to4, Flows: 9, IMIX: true}, Plan{Rate: 1e6}, sendring.NoOffload)
	allocations := testing.AllocsPerRun(100, func() {
		r.now += 50 * time.Microsecond
		r.Produce(r.sender)
		r.ring.Done = r.ring.Posted
	})
	if allocations != 0 || r.made < 5000 {
		t.Errorf("%v allocations a batch, for %d packets", allocations, r.made)
	}
}

func BenchmarkProduce(b *testing.B) {
	for name, offloads := range map[string]sendring.Offload{"software": sendring.NoOffload, "offloaded": sendring.OffloadTunnel} {
		b.Run(name, func(b *testing.B) {
			r := newRig(b, Config{To: to4, Flows: 64, Size: stamp.Size}, Plan{}, offloads)
			for ; r.made < uint64(b.N); r.ring.Done = r.ring.Posted {
				r.Produce(r.sender)
			}
		})
	}
}
