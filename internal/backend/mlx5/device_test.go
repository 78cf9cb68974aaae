package mlx5_test

import (
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5"
	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/wire/drop"
)

// A call that fails either fails Open or costs a feature. Nothing leaks either way.
func TestEachCallFailsInTurn(t *testing.T) {
	failEachCall(t, softnic.Config{}, mlx5.Options{})
	failEachCall(t, softnic.Config{DEVX: true, BlockSizes: []int{1}}, allFeatures)
}

func failEachCall(t *testing.T, cfg softnic.Config, opts mlx5.Options) {
	testutil.NoLeaks(t)
	life := func(card *softnic.Card) (err error) {
		r, err := tryOpen(t, card, 2, opts)
		if err != nil {
			return err
		}
		if err = r.steer("udp:9000"); err == nil {
			if r.receive(datagram("x"), softnic.Queued); len(r.drain()) != 1 {
				t.Error("an open device lost a packet")
			}
		}
		if closeErr := r.Close(); err == nil {
			err = closeErr
		}
		testutil.Check(t, r.Close())
		return err
	}
	whole := newCard(t, cfg)
	testutil.Check(t, life(whole))
	failures := 0
	for n := 1; n <= whole.Calls(); n++ {
		card := softnic.New(cfg)
		card.FailCall(n, unix.ENOSPC)
		if err := life(card); err != nil {
			wantError(t, err, unix.ENOSPC, "")
			failures++
		}
		if err := card.Close(); err != nil || card.Rules() != 0 {
			t.Errorf("call %d: %v", n, err)
		}
	}
	if failures < whole.Calls()/2 {
		t.Errorf("only %d of %d failures were reported", failures, whole.Calls())
	}
}

func TestOptionalFeaturesFallBack(t *testing.T) {
	for _, c := range []struct {
		cfg                softnic.Config
		opts               mlx5.Options
		refuse             softnic.Call
		feature, want, why string
	}{
		{feature: "gre_offload", want: "true"},
		{feature: "multi_packet_send", want: "true"},
		{feature: "drop_counter", want: "port", cfg: softnic.Config{NoRoCE: true}},
		{feature: "drop_counter", want: "port-sysfs", cfg: softnic.Config{NoRoCE: true, NoNetlink: true}},
		{feature: "drop_counter", want: "port-sysfs", refuse: softnic.NetlinkStats},
		{feature: "drop_counter", want: "port-sysfs", refuse: softnic.NetlinkDevices},
		{feature: "gre_offload", want: "false", cfg: softnic.Config{NoGRE: true}},
		{feature: "gre_offload", want: "false", refuse: softnic.CreateInnerRSS, why: "outer addresses"},
		{feature: "timestamps", want: "false", cfg: softnic.Config{NoClock: true}},
		{feature: "timestamps", want: "false", refuse: softnic.MapClock, why: "host's time"},
		{feature: "timestamps", want: "false", refuse: softnic.MapTimer, why: "host's time"},
		{feature: "timestamps", want: "true", refuse: softnic.MapTimer, opts: mlx5.Options{RawClock: true}},
		{feature: "end_padding", want: "true"},
		{feature: "end_padding", want: "false", opts: mlx5.Options{NoEndPadding: true}},
		{feature: "flow_matchers", want: "false", refuse: softnic.CreateMatcher, why: "fragments"},
		{feature: "flow_counters", want: "false", cfg: softnic.Config{DEVX: true}, refuse: softnic.AllocFlowCounter, why: "does not count"},
		{feature: "port_counters", want: "false", refuse: softnic.ReadStatistics, why: "discards"},
		{feature: "vxlan_offload", want: "false", cfg: softnic.Config{NoUDPTunnels: true}},
		{feature: "relaxed_ordering", want: "false", refuse: softnic.RegRelaxedMR},
		{feature: "relaxed_ordering", want: "false", opts: mlx5.Options{NoRelaxedOrdering: true}},
		{feature: "relaxed_ordering", want: "true", refuse: softnic.CreateChannel, why: "every millisecond"},
		{feature: "multi_packet_send", want: "false", cfg: softnic.Config{NoMultiPacket: true}},
		{feature: "multi_packet_send", want: "false", cfg: softnic.Config{InlineL2: true}},
		{feature: "multi_packet_send", want: "false", opts: mlx5.Options{NoMultiPacket: true}},
		{feature: "checksum_offload", want: "false", cfg: softnic.Config{NoChecksums: true}},
		{feature: "checksum_offload", want: "false", opts: mlx5.Options{NoChecksumOffload: true}},
	} {
		t.Run(c.feature+"="+c.want, func(t *testing.T) {
			card := newCard(t, c.cfg)
			card.Refuse(c.refuse, unix.EOPNOTSUPP)
			r := open(t, card, 2, c.opts, "udp:9000", "gre/udp:9000")
			info := r.Info()
			warnings := strings.Join(info.Warnings, "\n")
			if info.Features[c.feature] != c.want || !strings.Contains(warnings, c.why) || c.why == "" && warnings != "" {
				t.Errorf("got %+v", info)
			}
			r.receive(datagram("x"), softnic.Queued)
			r.receive(spec{Tunnel: gre}.Build(), softnic.Queued)
			got := r.drain()
			if len(got) != 2 || (got[0].unixNano != backend.NoTime) != (info.Features["timestamps"] == "true") {
				t.Errorf("delivered %+v", got)
			}
			if fd := r.Queues(0)[0].Arm(); (fd < 0) != (c.refuse == softnic.CreateChannel) {
				t.Errorf("Arm gave %d", fd)
			}
		})
	}
}

func TestErrorsNameTheFix(t *testing.T) {
	for _, c := range []struct {
		cfg    softnic.Config
		refuse softnic.Call
		errno  unix.Errno
		fix    string
	}{
		{cfg: softnic.Config{NoNetRaw: true}, errno: unix.EPERM, fix: "CAP_NET_RAW"},
		{cfg: softnic.Config{Memlock: 64 << 10}, errno: unix.ENOMEM, fix: "memlock"},
		{cfg: softnic.Config{Memlock: -1}, errno: unix.EPERM, fix: "memlock"},
		{refuse: softnic.CreateCQ, errno: unix.ENOMEM, fix: "memlock"},
		{refuse: softnic.OpenDevice, errno: unix.ENOENT, fix: "modprobe ib_uverbs"},
		{refuse: softnic.OpenDevice, errno: unix.EACCES, fix: "read and write"},
		{refuse: softnic.AllocUAR, errno: unix.EPROTONOSUPPORT, fix: "Linux 5.8"},
		{refuse: softnic.AllocPD, errno: unix.EIO, fix: "dmesg"},
		{refuse: softnic.MapMemory, errno: unix.ENOMEM, fix: "smaller ring"},
	} {
		card := newCard(t, c.cfg)
		card.Refuse(c.refuse, c.errno)
		_, err := tryOpen(t, card, 1, mlx5.Options{})
		wantError(t, err, c.errno, c.fix)
		for _, fault := range card.TakeFaults() {
			if !strings.Contains(fault, c.fix) {
				t.Errorf("unexpected fault %s", fault)
			}
		}
	}
}

func TestRingsBeyondTheCardAreRefused(t *testing.T) {
	for _, sizes := range [][2]int{{1 << 16, 64}, {64, 1 << 15}} {
		card := newCard(t, softnic.Config{InlineL2: true})
		_, err := mlx5.Open(card.Kernel(), backend.Config{Interface: card.Interface(), Tiles: 1, RingSize: sizes[0], SendSize: sizes[1]}, mlx5.Options{})
		wantError(t, err, nil, "use a smaller one")
	}
}

func (r *rig) overflow(by int) {
	frame := datagram("x")
	for range ringSize {
		r.receive(frame, softnic.Queued)
	}
	for range by {
		r.receive(frame, softnic.Dropped)
	}
	r.drain()
}

func TestDropsAreCountedAcrossTheWrap(t *testing.T) {
	for _, noNetlink := range []bool{false, true} {
		t.Run(fmt.Sprint("noNetlink=", noNetlink), func(t *testing.T) {
			card := newCard(t, softnic.Config{NoNetlink: noNetlink})
			card.SetOutOfBuffer(math.MaxUint32 - 9)
			r := open(t, card, 1, mlx5.Options{}, "udp:9000")
			want := func(n uint64) {
				t.Helper()
				if got := r.outOfBuffer(); got != n {
					t.Fatalf("out_of_buffer is %d, want %d", got, n)
				}
			}
			want(0)
			r.overflow(25)
			want(25)
			for i := range uint64(5) {
				card.SetOutOfBuffer(uint32(15 + (i+1)<<31))
				want(25 + (i+1)<<31)
			}
		})
	}
}

func TestAFailedCounterReadLosesNothing(t *testing.T) {
	r := start(t, softnic.Config{}, 1, "udp:9000")
	r.overflow(3)
	r.card.FailCall(r.card.Calls()+1, unix.EBUSY)
	if first, second := r.outOfBuffer(), r.outOfBuffer(); first != 0 || second != 3 {
		t.Errorf("read %d, then %d", first, second)
	}
}

func TestABoundSetSeesNoDrops(t *testing.T) {
	r := start(t, softnic.Config{}, 2, "udp:9000")
	other, err := r.BindCounters(0)
	testutil.Check(t, err)
	set, err := r.BindCounters(1)
	testutil.Check(t, err)
	r.overflow(25)
	counters, err := set.Read()
	if n, ok := counters["out_of_buffer"]; err != nil || !ok || n != 0 || r.outOfBuffer() != 25 {
		t.Errorf("the bound set reads %v, %v, and the port's %d", counters, err, r.outOfBuffer())
	}
	testutil.Check(t, set.Unbind())
	_, err = set.Read()
	wantError(t, err, nil, "is gone")
	testutil.Check(t, other.Unbind())

	_, err = start(t, softnic.Config{NoNetlink: true}, 1).BindCounters(0)
	wantError(t, err, nil, "netlink")
}

func TestAFailedReceiveQueueIsReportedAndCounted(t *testing.T) {
	r := start(t, softnic.Config{}, 1, "udp:9000")
	r.receive(datagram("before"), softnic.Queued)
	r.card.FailReceiveQueue(0)
	r.expectEvent(backend.QueueFailed, 0, "stopped the receive queue")
	r.receive(datagram("after"), softnic.Dropped)
	got := r.drain()
	r.expectEvent(backend.QueueFailed, 0, "syndrome 0x5")
	for range ringSize / backend.BurstSize {
		got = append(got, r.drain()...)
	}
	if len(got) != 1 || r.drops != (drop.Counts{}) || r.outOfBuffer() != 1 || len(r.events) != 0 {
		t.Errorf("delivered %+v; drops %v; %d more events", got, r.drops.Named(), len(r.events))
	}
}

func TestEventsNameTheirQueue(t *testing.T) {
	r := start(t, softnic.Config{}, 3)
	r.card.SetLink(false) // not the driver's to report
	r.card.OverrunCQ(2)
	r.expectEvent(backend.QueueFailed, 2, "receive completion queue overran")
	r.card.FailSendQueue(1)
	r.expectEvent(backend.QueueFailed, 1, "stopped the send queue")
}

func TestARemovedDeviceClosesCleanlyAndComesBack(t *testing.T) {
	testutil.NoLeaks(t)
	r := start(t, softnic.Config{}, 2, "udp:9000")
	q := r.Queues(0)[0]
	fd := q.Arm()
	r.card.Remove()
	r.expectEvent(backend.DeviceLost, -1, "removed")
	if !readable(t, fd, time.Minute) {
		t.Fatal("a sleeping tile would not wake")
	}
	if q.Woken(); q.Arm() != -1 {
		t.Error("the tile would spin on the dead channel")
	}
	wantError(t, r.steer("udp:9000", "udp:9001"), unix.EIO, "removed")
	testutil.Check(t, r.Close())
	_, err := tryOpen(t, r.card, 1, mlx5.Options{})
	wantError(t, err, nil, "modprobe mlx5_ib")

	r.card.Restore()
	if again := open(t, r.card, 1, mlx5.Options{}, "udp:9000"); !again.takes(9000) || again.Info().Features["drop_counter"] != "port" {
		t.Errorf("after the return: %+v", again.Info())
	}
}
