package mlx5_test

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5"
	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/backend/mlx5/sys"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/testutil"
)

const virtualFunction, blueField3 = 0x101e, 0xa2dc

func TestTimesFollowTheHostsClock(t *testing.T) {
	const tai = 37 * time.Second
	arrival := time.Unix(1_700_000_000, 123_456_789)
	errorAt := func(r *rig) time.Duration {
		arrival = arrival.Add(time.Second)
		r.card.Offer(datagram("x"), arrival)
		return time.Unix(0, r.drain()[0].unixNano).Sub(arrival)
	}
	r := start(t, softnic.Config{}, 1, "udp:9000")
	if wrong := errorAt(r); wrong != 0 {
		t.Errorf("a clock that is right was moved by %v", wrong)
	}
	for _, offset := range []time.Duration{tai, -time.Hour} {
		r.card.SetClockOffset(offset)
		before := time.Now()
		// The correction is as exact as the reading of the timer was quick.
		if wrong := errorAt(r); wrong.Abs() > time.Since(before) {
			t.Errorf("with the card %v ahead, a time is wrong by %v", offset, wrong)
		}
	}
	raw := open(t, newCard(t, softnic.Config{}), 1, mlx5.Options{RawClock: true}, "udp:9000")
	raw.card.SetClockOffset(tai)
	if ahead := errorAt(raw); ahead != tai {
		t.Errorf("the raw clock is %v ahead", ahead)
	}
}

func TestInliningIsTheDefaultFromFourTiles(t *testing.T) {
	for _, c := range []struct {
		cfg   softnic.Config
		tiles int
		opts  mlx5.Options
		want  string
	}{
		{tiles: 3, want: "false"},
		{tiles: 4, want: "true"},
		{tiles: 4, opts: mlx5.Options{NoInlineSend: true}, want: "false"},
		{tiles: 4, cfg: softnic.Config{NoMultiPacket: true}, want: "false"},
		{tiles: 4, cfg: softnic.Config{Part: blueField3}, want: "false"},
		{tiles: 4, cfg: softnic.Config{Part: blueField3}, opts: mlx5.Options{InlineSend: true}, want: "true"},
	} {
		if info := open(t, newCard(t, c.cfg), c.tiles, c.opts).Info(); info.Features["inline_send"] != c.want || len(info.Warnings) > 0 {
			t.Errorf("%+v gave %+v", c, info)
		}
	}
}

func TestSeveralReceiveQueues(t *testing.T) {
	const tiles, each, flows = 2, 3, 200
	one := start(t, softnic.Config{}, tiles, "udp:9000")
	r := open(t, newCard(t, softnic.Config{DEVX: true}), tiles, mlx5.Options{ReceiveQueues: each}, "udp:9000")
	spread := func() {
		t.Helper()
		var want, got [tiles]int
		for port := range uint16(flows) {
			frame := spec{Src: netip.AddrPortFrom(addr("198.18.0.1"), 1+port)}.Build()
			one.receive(frame, softnic.Queued)
			r.receive(frame, softnic.Queued)
		}
		for _, d := range one.drain() {
			want[d.tile]++
		}
		for tile := range tiles {
			for i, q := range r.Queues(tile) {
				waiting, _ := q.Fill()
				if waiting == 0 {
					t.Errorf("queue %d of tile %d got nothing", i, tile)
				}
				got[tile] += waiting
			}
		}
		if delivered := len(r.drain()); got != want || delivered != flows {
			t.Errorf("the tiles got %v, and with one queue each %v; %d were delivered", got, want, delivered)
		}
	}
	spread()
	r.card.OverrunCQ(tiles + 1)
	r.expectEvent(backend.QueueFailed, 1, "overran")
	testutil.Check(t, r.Halt(1))
	testutil.Check(t, r.Restart(1))
	spread()

	_, err := tryOpen(t, r.card, 1, mlx5.Options{ReceiveQueues: 9})
	wantError(t, err, nil, "from 1 to 8")
}

func TestPortCounts(t *testing.T) {
	card := newCard(t, softnic.Config{})
	card.SetPortCounts(100, 200, 300)
	r := open(t, card, 1, mlx5.Options{})
	want := func(discards, sent, received uint64) {
		t.Helper()
		if got, ok := r.PortCounts(); !ok || got != (backend.PortCounts{Discards: discards, PauseSent: sent, PauseReceived: received}) {
			t.Errorf("got %+v, %v", got, ok)
		}
	}
	card.SetPortCounts(101, 202, 303)
	want(1, 2, 3)
	card.SetPortCounts(5, 202, 303) // as after mlxlink has cleared it
	card.FailCall(card.Calls()+1, unix.EBUSY)
	want(1, 2, 3)
	r.expectEvent(backend.CounterUnreadable, -1, "busy")
	want(6, 2, 3)
}

func TestAVirtualFunction(t *testing.T) {
	r := start(t, softnic.Config{Part: virtualFunction}, 1)
	if _, ok := r.PortCounts(); ok || len(r.Info().Warnings) > 0 {
		t.Errorf("it has port counters, or warns %q", r.Info().Warnings)
	}
	testutil.Check(t, r.steerIn(backend.Scope{Promiscuous: true}))
	if warnings := r.Info().Warnings; len(warnings) != 1 || !strings.Contains(warnings[0], "trust on") {
		t.Errorf("in promiscuous mode it warns %q", warnings)
	}
}

func TestANodeThatCannotBeHadIsReported(t *testing.T) {
	r := start(t, softnic.Config{NUMANode: 999}, 1, "udp:9000")
	if warnings := r.Info().Warnings; len(warnings) != 1 || !strings.Contains(warnings[0], "node 999") || !r.takes(9000) {
		t.Errorf("it warns %q", warnings)
	}
}

func TestTheHostsOwnMulticastIsLeftToTheKernel(t *testing.T) {
	group := spec{Dst: at("239.1.2.3:9000"), DstMAC: net.HardwareAddr{1, 0, 0x5e, 1, 2, 3}}
	own := group
	own.SrcMAC = hostScope.MAC[:]
	for _, rule := range []string{"udp:239.1.2.3:9000", "udp:239.1.2.3:9000,tile=0"} {
		r := start(t, softnic.Config{}, 1, rule)
		r.receive(group.Build(), softnic.Queued)
		r.receive(own.Build(), softnic.Unsteered)
	}
}

func TestACompletionOutOfTurnStopsTheQueue(t *testing.T) {
	r := start(t, softnic.Config{}, 1, "udp:9000")
	r.card.SkipReceiveEntry(0)
	r.receive(datagram("in another frame"), softnic.Queued)
	if got := r.drain(); len(got) != 0 || r.drops.Named()["receive_error"] != 1 {
		t.Errorf("delivered %+v, and dropped %v", got, r.drops.Named())
	}
	r.expectEvent(backend.QueueFailed, 0, "out of turn")
	testutil.Check(t, r.Halt(0))
	testutil.Check(t, r.Restart(0))
	if !r.takes(9000) {
		t.Error("the repair did not work")
	}
}

// A watcher counts anonymous mappings, and can change the answer to an ioctl.
type watcher struct {
	sys.Kernel
	mappings int
	change   func(object uint16, attrs map[uint16][]byte)
}

func (k *watcher) Mmap(fd int, offset int64, length, prot, flags int) ([]byte, error) {
	b, err := k.Kernel.Mmap(fd, offset, length, prot, flags)
	if fd == -1 && err == nil {
		k.mappings++
	}
	return b, err
}

func (k *watcher) Ioctl(fd int, request uint, arg []byte) error {
	const headerSize, attrSize, objectUAR, firstUAROutput = 24, 16, 0x1008, 0x1002
	err := k.Kernel.Ioctl(fd, request, arg)
	ne := binary.NativeEndian
	object, attrs := ne.Uint16(arg[2:]), map[uint16][]byte{}
	for attr := range slices.Chunk(arg[headerSize:], attrSize) {
		id, size := ne.Uint16(attr), int(ne.Uint16(attr[2:]))
		attrs[id] = attr[8:]
		if size > 8 || object == objectUAR && id >= firstUAROutput {
			attrs[id] = mem.Slice[byte](uintptr(ne.Uint64(attr[8:])), size)
		}
	}
	if k.change != nil {
		k.change(object, attrs)
	}
	return err
}

func openWatched(card *softnic.Card, k *watcher) (*mlx5.Device, error) {
	k.Kernel = card.Kernel()
	return mlx5.Open(k, backend.Config{Interface: card.Interface(), Tiles: 2, RingSize: ringSize, SendSize: sendSize}, mlx5.Options{})
}

func TestRingsShareTheFramesRegion(t *testing.T) {
	k := new(watcher)
	d := testutil.Must(openWatched(newCard(t, softnic.Config{}), k))
	testutil.Check(t, d.Close())
	if k.mappings != 2 {
		t.Errorf("two tiles made %d mappings", k.mappings)
	}
}

func TestStrangeAnswersAreRefused(t *testing.T) {
	const coreOut, command, driverOut, uarPage = 1, 2, 0x1001, 0x1004
	shorten := func(number uint8, attr uint16, at int) func(uint16, map[uint16][]byte) {
		return func(object uint16, attrs map[uint16][]byte) {
			if object == 0 && attrs[command][0] == number {
				attrs[attr][at] = 8
			}
		}
	}
	for says, change := range map[string]func(uint16, map[uint16][]byte){
		"a context in 8 bytes":            shorten(0, driverOut, 40),
		"a queue pair in 8 bytes":         shorten(24, coreOut, 36),
		"a receive queue in 8 bytes":      shorten(52, coreOut, 4),
		"an indirection table in 8 bytes": shorten(55, coreOut, 4),
		"a completion queue cannot use": func(object uint16, attrs map[uint16][]byte) {
			if object == 0x1008 && attrs[uarPage] != nil {
				attrs[uarPage][2] = 1
			}
		},
	} {
		_, err := openWatched(newCard(t, softnic.Config{}), &watcher{change: change})
		wantError(t, err, nil, says)
	}
}
