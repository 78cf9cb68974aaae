package mlx5_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5"
	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/rss"
)

var allFeatures = mlx5.Options{InlineSend: true, CQECompression: true, StridingRQ: true}

// Around the ends of an array of minis and of a burst, and over several bursts.
var blockSizes = []int{2, 7, 8, 9, 1, 16, 17, 63, 64, 65, 3, 200}

func inEachMode(t *testing.T, test func(*testing.T, mlx5.Options)) {
	for name, opts := range map[string]mlx5.Options{
		"plain": {}, "compressed": {CQECompression: true}, "striding": {StridingRQ: true}, "all": allFeatures,
		"all but vector": {InlineSend: true, CQECompression: true, StridingRQ: true, NoVector: true},
	} {
		t.Run(name, func(t *testing.T) { test(t, opts) })
	}
}

var noise = func() []byte {
	b := make([]byte, 1<<16)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}()

// payloadOf gives each packet bytes of its own, so that stale ones cannot pass.
func payloadOf(n, size int) []byte {
	return append(binary.BigEndian.AppendUint32(nil, uint32(n)), noise[n%4099:][:max(size-4, 0)]...)[:size]
}

// expect requires exactly these payloads, in order, and no drop in a tile.
func (r *rig) expect(want []string) {
	r.t.Helper()
	r.card.CloseBlocks()
	got := r.drain()
	if len(got) != len(want) || r.drops != (drop.Counts{}) {
		r.t.Fatalf("%d packets, want %d; drops %v", len(got), len(want), r.drops.Named())
	}
	for i := range got {
		if got[i].payload != want[i] {
			r.t.Fatalf("packet %d is %x, want %x", i, got[i].payload, want[i])
		}
	}
}

// fill offers numbered packets until the ring has dropped some, and returns the rest.
func (r *rig) fill(first, size, drops int) (queued []string) {
	for n := first; drops > 0; n++ {
		if payload := string(payloadOf(n, size)); r.card.Receive(datagram(payload)) == softnic.Queued {
			queued = append(queued, payload)
		} else {
			drops--
		}
	}
	return queued
}

func TestPacketsOfEverySizeArriveWhole(t *testing.T) {
	inEachMode(t, func(t *testing.T, opts mlx5.Options) {
		for _, mtu := range []int{1500, 9000} {
			r := open(t, newCard(t, softnic.Config{MTU: mtu, BlockSizes: blockSizes}), 1, opts, "udp:9000", "gre/udp:9000")
			random := rand.New(rand.NewPCG(5, uint64(mtu)))
			var want []string
			var dropped uint64
			for n := 0; n < 8000; {
				s, longest := spec{}, []int{30, 300, mtu - 52}[random.IntN(3)]
				if random.IntN(4) == 0 {
					s.Tunnel = gre
				}
				for end := n + random.IntN(2*ringSize); n < end; n++ {
					if s.Payload = payloadOf(n, random.IntN(longest+1)); r.card.Receive(s.Build()) == softnic.Queued {
						want = append(want, string(s.Payload))
					} else {
						dropped++
					}
				}
				r.expect(want)
				want = nil
			}
			stats := r.card.Stats()
			if (stats.Compressed > 4000) != opts.CQECompression || (stats.Strided > 4000 && stats.Fillers > 5) != opts.StridingRQ ||
				dropped == 0 && !opts.StridingRQ || r.outOfBuffer() != dropped {
				t.Errorf("MTU %d: %+v; %d drops counted of %d", mtu, stats, r.outOfBuffer(), dropped)
			}
		}
	})
}

// The last byte of an array of minis is that of a length, and lies where a
// completion has its opcode and owner.
func TestOldBlocksNeverPassForCompletions(t *testing.T) {
	r := open(t, newCard(t, softnic.Config{BlockSizes: []int{8, 24, 11}}), 1, mlx5.Options{CQECompression: true}, "udp:9000")
	for n := range 8 * ringSize {
		payload := string(payloadOf(n, 0x120-42+n/ringSize/2%2))
		r.receive(datagram(payload), softnic.Queued)
		for _, d := range r.drain() {
			if d.payload != string(payloadOf(int(binary.BigEndian.Uint32([]byte(d.payload))), len(d.payload))) {
				t.Fatalf("packet %d: %x", n, d.payload)
			}
			r.received++
		}
		if r.received > n+1 || r.drops != (drop.Counts{}) {
			t.Fatalf("%d packets of %d; drops %v", r.received, n+1, r.drops.Named())
		}
	}
	if r.card.CloseBlocks(); r.received+len(r.drain()) != 8*ringSize {
		t.Errorf("%d packets", r.received)
	}
}

func TestOverloadIsCountedExactly(t *testing.T) {
	inEachMode(t, func(t *testing.T, opts mlx5.Options) {
		for size, strided := range map[int]int{18: 1024, 256 - 42: 1024, 257 - 42: 512, 1472: 170} {
			r := open(t, newCard(t, softnic.Config{BlockSizes: blockSizes, DEVX: true}), 1, opts, "udp:9000")
			for lap := range 3 {
				queued, holds := r.fill(lap, size, 7), ringSize
				if opts.StridingRQ {
					holds = strided
				}
				r.card.CloseBlocks()
				if waiting, places := r.Queues(0)[0].Fill(); waiting != places || len(queued) != holds || r.outOfBuffer() != uint64(7*lap+7) {
					t.Fatalf("size %d: took %d, want %d; Fill is %d of %d; %d drops", size, len(queued), holds, waiting, places, r.outOfBuffer())
				}
				r.expect(queued)
			}
		}
	})
}

func TestFillSeesThroughBlocks(t *testing.T) {
	inEachMode(t, func(t *testing.T, opts mlx5.Options) {
		r := open(t, newCard(t, softnic.Config{BlockSizes: blockSizes}), 1, opts, "udp:9000")
		q, random, frame, want := r.Queues(0)[0], rand.New(rand.NewPCG(7, 8)), datagram("x"), 0
		for range 500 {
			for n := random.IntN(ringSize-want+1) * random.IntN(2); n > 0; n-- {
				r.receive(frame, softnic.Queued)
				want++
			}
			if r.card.CloseBlocks(); random.IntN(4) > 0 && r.poll(0) > 0 {
				want -= r.burst.N
				q.Recycle()
			}
			if random.IntN(3) == 0 {
				continue
			}
			if waiting, _ := q.Fill(); waiting != want {
				t.Fatalf("Fill is %d, want %d", waiting, want)
			}
		}
	})
}

func TestALongFrameCostsOnlyItself(t *testing.T) {
	inEachMode(t, func(t *testing.T, opts mlx5.Options) {
		r := open(t, newCard(t, softnic.Config{BlockSizes: blockSizes}), 1, opts, "udp:9000")
		for n := range 300 {
			r.receive(datagram(string(payloadOf(n, 3000))), softnic.Queued)
			r.receive(datagram(strconv.Itoa(n)), softnic.Queued)
			r.card.CloseBlocks()
			if got := r.drain(); len(got) != 1 || got[0].payload != strconv.Itoa(n) || r.drops != (drop.Counts{drop.TooLong: uint64(n + 1)}) {
				t.Fatalf("delivered %+v; drops %v", got, r.drops.Named())
			}
		}
	})
}

// keep holds as many packets as there are spares, and returns their release.
func (r *rig) keep(size int) (checkAndRelease func()) {
	q := r.Queues(0)[0]
	for n := range spares {
		r.receive(datagram(string(payloadOf(-n&0xffff, size))), softnic.Queued)
	}
	var held []backend.Held
	for r.card.CloseBlocks(); r.poll(0) > 0; q.Recycle() {
		for i := range r.burst.N {
			if h := (backend.Held{Desc: r.burst.Descs[i]}); q.Keep(&h) {
				held = append(held, h)
			}
		}
	}
	if len(held) != spares {
		r.t.Fatalf("kept %d of %d", len(held), spares)
	}
	return func() {
		r.t.Helper()
		for n, h := range held {
			if !bytes.Equal(h.Desc.Bytes(), datagram(string(payloadOf(-n&0xffff, size)))) {
				r.t.Errorf("kept packet %d reads %x", n, h.Desc.Bytes())
			}
		}
		held[0].Pool.Release(len(held), func(i int) mem.Ticket { return held[i].Ticket })
	}
}

func TestKeepInEachMode(t *testing.T) {
	inEachMode(t, func(t *testing.T, opts mlx5.Options) {
		r := open(t, newCard(t, softnic.Config{MTU: 9000, BlockSizes: blockSizes}), 1, opts, "udp:9000")
		for _, size := range []int{18, 8972, 700} {
			release := r.keep(size)
			r.expect(r.fill(0, 2000, 1))
			r.expect(r.fill(1, 8972, 1))
			release()
		}
	})
}

func TestFeaturesAllocateNothing(t *testing.T) {
	inEachMode(t, func(t *testing.T, opts mlx5.Options) {
		r := open(t, newCard(t, softnic.Config{BlockSizes: blockSizes}), 1, opts, "udp:9000")
		q, frame, out := r.Queues(0)[0], datagram(string(noise[:600])), r.SendRing(0)
		r.card.HoldSends(true) // the card's own goroutine would be counted too
		const runs, each = 100, 70
		var h backend.Held // a tile has one too
		allocs := testing.AllocsPerRun(runs, func() {
			for range each {
				r.card.Receive(frame)
			}
			r.card.CloseBlocks()
			for q.Fill(); r.pollQueue(q) > 0; q.Recycle() {
				r.received += r.burst.N
				if h.Desc = r.burst.Descs[0]; q.Keep(&h) {
					h.Pool.Release(1, func(int) mem.Ticket { return h.Ticket })
				}
			}
			out.Post(copy(out.Next(), frame[:100]), sendring.NoOffload)
			out.Flush()
			out.Reap()
		})
		if allocs != 0 || r.received != (runs+1)*each {
			t.Errorf("%v allocations a run; %d packets", allocs, r.received)
		}
	})
}

func TestFeaturesFallBackOneByOne(t *testing.T) {
	const inline, compression, striding = "inline_send", "cqe_compression", "striding_rq"
	for _, c := range []struct {
		cfg      softnic.Config
		refuse   []softnic.Call
		off, why string
	}{
		{},
		{cfg: softnic.Config{NoMultiPacket: true}, off: inline, why: "not offer inline"},
		{cfg: softnic.Config{InlineL2: true}, off: inline, why: "not offer inline"},
		{cfg: softnic.Config{NoCompression: true}, off: compression, why: "not offer CQE compression"},
		{cfg: softnic.Config{NoStriding: true}, off: striding, why: "not offer striding"},
		{refuse: []softnic.Call{softnic.CreateCompressedCQ}, off: compression, why: "refused CQE compression"},
		{refuse: []softnic.Call{softnic.CreateStridingWQ}, off: striding, why: "refused striding"},
		{refuse: []softnic.Call{softnic.CreateCompressedCQ, softnic.CreateStridingWQ}, off: compression + striding, why: "queues and CQE compression"},
	} {
		t.Run(fmt.Sprint(c.off, c.refuse), func(t *testing.T) {
			card := newCard(t, c.cfg)
			for _, call := range c.refuse {
				card.Refuse(call, unix.EINVAL)
			}
			// So small a ring is enlarged for striding, before that is refused. The
			// key sends everything to tile 0.
			r := openWith(t, card, 2, allFeatures, func(cfg *backend.Config) { cfg.RingSize, cfg.Key = 64, rss.Key{} }, "udp:9000")
			info := r.Info()
			for _, name := range []string{inline, compression, striding} {
				if info.Features[name] != strconv.FormatBool(!strings.Contains(c.off, name)) {
					t.Errorf("%s is %s", name, info.Features[name])
				}
			}
			if len(info.Warnings) != min(len(c.why), 1) || !strings.Contains(fmt.Sprint(info.Warnings), c.why) {
				t.Errorf("warnings %q", info.Warnings)
			}
			for range 2 {
				release := r.keep(100)
				r.expect(r.fill(0, 100, 1))
				release()
			}
		})
	}
}

func TestInlineSendsOfEverySize(t *testing.T) {
	sent := make(chan []byte, sendSize)
	r := open(t, newCard(t, softnic.Config{Transmit: func(frame []byte) { sent <- bytes.Clone(frame) }}), 1, allFeatures)
	out, random, offloaded := r.SendRing(0), rand.New(rand.NewPCG(9, 10)), sendable(sendring.OffloadTunnel)
	var small uint64
	for batch := range 600 { // enough to wrap the 16-bit count of blocks
		var want [][]byte
		for n := range []int{sendSize, 1 + random.IntN(sendSize)}[batch%2] {
			size := []int{14 + random.IntN(230), 220, 14 + random.IntN(1500), 0}[batch/2%4]
			o := offloaded[random.IntN(len(offloaded))]
			if size > 0 {
				o = outgoing{posted: payloadOf(batch*sendSize+n, size)}
				o.posted[12] = 0 // no VLAN tag
				o.want = append(bytes.Clone(o.posted), make([]byte, max(0, 60-size))...)
			}
			if post(out, o); len(o.posted) <= 220 {
				small++
			}
			if want = append(want, o.want); batch%3 == 0 {
				out.Flush()
			}
		}
		out.Flush()
		if reapAll(t, out); len(sent) != len(want) {
			t.Fatalf("%d frames left, of %d", len(sent), len(want))
		}
		for _, frame := range want {
			if got := <-sent; !bytes.Equal(got, frame) {
				t.Fatalf("sent %x, want %x", got, frame)
			}
		}
	}
	if got := r.card.Stats().InlineFrames; got != small || out.Failed != 0 {
		t.Errorf("%d frames were inline, want %d; %d failed", got, small, out.Failed)
	}
}

func TestLoopback(t *testing.T) {
	for _, c := range []struct{ asked, lacking, second, heard, onWire bool }{
		{asked: true, heard: true}, {onWire: true}, {asked: true, lacking: true, onWire: true}, {second: true},
	} {
		sent := make(chan struct{}, 1)
		card := newCard(t, softnic.Config{NoLoopback: c.lacking, Transmit: func([]byte) { sent <- struct{}{} }})
		r := openWith(t, card, 1, mlx5.Options{}, func(cfg *backend.Config) { cfg.Loopback = c.asked }, "udp:9000")
		if c.second {
			open(t, card, 1, mlx5.Options{})
		}
		post(r.SendRing(0), outgoing{posted: datagram("x")})
		r.SendRing(0).Flush()
		if reapAll(t, r.SendRing(0)); (len(r.drain()) == 1) != c.heard || (len(sent) == 1) != c.onWire {
			t.Errorf("%+v: %+v", c, card.Stats())
		}
	}
	card := newCard(t, softnic.Config{})
	card.Refuse(softnic.CreateLoopbackRSS, unix.EINVAL)
	_, err := tryOpen(t, card, 1, mlx5.Options{}, func(cfg *backend.Config) { cfg.Loopback = true })
	wantError(t, err, unix.EINVAL, "RSS queue pair")
}
