package conformance

import (
	"sync/atomic"
	"testing"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	hostroute "github.com/millrace-io/millrace/internal/host/route"
	"github.com/millrace-io/millrace/internal/seam"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/mlx5"
	"github.com/millrace-io/millrace/tile"
)

// route gives an engine on the software NIC, which has no router, the routes of eth0.
func (r *rig) route() {
	router := testutil.Must(hostroute.New(testutil.Monitor(r.t), "eth0", "eth0", func(err error) { r.t.Error(err) }))
	r.t.Cleanup(func() { testutil.Check(r.t, router.Close()) })
	for _, t := range seam.Tiles(r.Engine) {
		<-t.Do(func() { t.Sender().SetRing(0, t.Sender().Ring(), router.NewCache()) })
	}
}

func TestInPlaceOnTheSoftwareNIC(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	testutil.NewPeer(t, 1)
	for name, c := range map[string]struct {
		card softnic.Config
		opts mlx5.Options
	}{
		"default":  {},
		"old":      {card: softnic.Config{InlineL2: true, NoChecksums: true}},
		"inline":   {opts: mlx5.Options{InlineSend: true, CQECompression: true}},
		"striding": {opts: mlx5.Options{StridingRQ: true}},
	} {
		t.Run(name, func(t *testing.T) {
			addSinks(t)
			s := simulatedSite(t, c.card)
			s.cfg.MLX5 = c.opts
			r := s.start(t, shortLaps)
			r.route()
			s.forwardEveryKind(t, r)
			if name == "default" {
				s.forwardWhileThingsChange(t, r)
			}
		})
	}
	for name, end := range map[string]func(*softnic.Card){
		"resumes": func(c *softnic.Card) { c.HoldSends(false) },
		"fails": func(c *softnic.Card) {
			c.FailSendQueue(0)
			c.HoldSends(false)
		},
		"is removed": (*softnic.Card).Remove,
		"is closed":  func(*softnic.Card) {},
	} {
		t.Run("a stuck ring "+name, func(t *testing.T) { testStuckRing(t, end) })
	}
}

// testStuckRing fills the send ring from a handler that sometimes panics, receives
// several rings' worth more, and holds the counts to what the wire saw.
func testStuckRing(t *testing.T, end func(*softnic.Card)) {
	addSinks(t)
	s := simulatedSite(t, softnic.Config{})
	s.cfg.Tiles = 1
	r := s.start(t, shortLaps)
	r.route()
	var to [2]*tile.Destination
	for i := range to {
		to[i] = testutil.Must(tile.NewDestination(tile.DestinationConfig{Addr: at(sink4.Addr(), uint16(1+i)), BypassOnly: true, KeepSource: true}))
		s.awaitUnsent(t, r, to[i], spec{}, tile.Unsent{})
	}
	var seen, full atomic.Uint64
	r.add("udp:9000", func(b *tile.Batch) {
		const thirds = 0x9249249249249249
		full.Add(uint64((b.ForwardInPlace(to[0], thirds).QueueFull | b.ForwardInPlace(to[1], ^tile.Selection(thirds)).QueueFull).Len()))
		if seen.Add(uint64(len(b.Packets()))) == 100 {
			panic("after sending")
		}
	})
	s.card.HoldSends(true)
	unsent := map[string]bool{}
	for i, k := range laps() {
		unsent[string(k.Payload)] = true
		s.wire.inject(t, k.Build())
		if i%100 == 99 {
			testutil.Eventually(t, "receiving to go on", func() bool { return seen.Load() == uint64(i+1) })
		}
	}
	const ring = 256
	r.awaitStats("the counts", func(engine.Stats) bool { return to[0].Stats().Queued+to[1].Stats().Queued == ring })
	if full.Load() != seen.Load()-ring || to[0].Stats().Sent+to[1].Stats().Sent != 2 {
		t.Errorf("of %d packets, %d found the ring full; %+v, %+v", seen.Load(), full.Load(), to[0].Stats(), to[1].Stats())
	}
	end(s.card)
	stats := r.stop()
	onWire := [2]uint64{1, 1} // the probes
	for _, frame := range s.wire.sent(t) {
		d := readDatagram(frame)
		if !unsent[d.payload] {
			t.Fatalf("%q left twice, or never came", d.payload)
		}
		delete(unsent, d.payload)
		onWire[d.dst.Port()-1]++
	}
	a, b := to[0].Stats(), to[1].Stats()
	if a.Sent != onWire[0] || b.Sent != onWire[1] || a.Queued+b.Queued != 0 || a.Sent+b.Sent != stats.Sent ||
		a.Dropped+b.Dropped != sum(stats.SendDrops) || stats.Sent+sum(stats.SendDrops) != ring+2 {
		t.Errorf("%v on the wire; %+v and %+v; the engine sent %d and dropped %v", onWire, a, b, stats.Sent, stats.SendDrops)
	}
}

// A handler may rearrange its batch. No frame may then end up in two places.
func TestSendingOnePacketTwiceInABatch(t *testing.T) {
	s := simulatedSite(t, softnic.Config{})
	s.cfg.Tiles = 1
	r := s.start(t, shortLaps)
	r.add("udp:9001", func(b *tile.Batch) {
		packets := b.Packets()
		for i := range packets {
			packets[i] = packets[0]
		}
		b.ReplyInPlace(tile.All)
	})
	r.add("udp:9000", func(b *tile.Batch) { b.ReplyInPlace(tile.All) })
	var repeated, frames [][]byte
	var got, want []string
	for _, k := range laps() {
		frames, want = append(frames, k.Build()), append(want, path(k.Build(), true))
		k.Dst = at(host4, 9001)
		repeated = append(repeated, k.Build())
	}
	s.exchange(t, repeated, 1)
	for _, frame := range s.exchange(t, frames, 1) {
		got = append(got, path(frame, false))
	}
	expectSame(t, got, want)
}
