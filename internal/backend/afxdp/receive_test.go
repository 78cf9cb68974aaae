package afxdp

import (
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// numbered returns a frame for port 9000 with a source port and payload of its own.
func frameFromPort(i int) []byte {
	return testframe.Spec{Src: netip.AddrPortFrom(netip.MustParseAddr(testutil.PeerIP4), uint16(1000+i)), Payload: []byte(strconv.Itoa(i))}.Build()
}

func TestEveryQueueIsServed(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := newRig(t, 4)
	for _, tiles := range []int{1, 3, 6} { // each Open follows a Close at once
		r.open(r.config(tiles), Options{BusyPoll: tiles == 3}, "udp:9000")
		r.wantMode(Copy)
		used := map[backend.Queue]bool{}
		for i := range 1000 {
			r.inject(frameFromPort(i))
			testutil.Eventually(t, "a packet", func() bool {
				r.drain(func(q backend.Queue, _ *packet.Desc) { used[q] = true })
				return len(r.delivered) == i+1
			})
		}
		if len(used) != 4 || r.Info().Features["queues"] != "4" {
			t.Errorf("%d tiles: packets came on %d queues: %v", tiles, len(used), r.Info())
		}
		for tile := range tiles {
			if has := r.SendRing(tile) != nil; has != (tile < 4) {
				t.Errorf("tile %d of %d has a send ring: %v", tile, tiles, has)
			}
		}
		if tiles > 4 {
			r.wantWarning("ethtool -L eth0")
		}
		testutil.Check(t, r.Close())
	}
}

func TestOverloadIsCountedExactly(t *testing.T) {
	inEachMode(t, 4, func(t *testing.T, r *rig, opts Options) {
		r.open(r.config(2), opts, "udp:9000")
		const offered = 100 * ringSize
		for i := range offered {
			if r.inject(frameFromPort(i)); i%2000 == 0 {
				r.drain(nil)
			}
		}
		testutil.Eventually(t, "every packet to be counted", func() bool {
			r.drain(nil)
			return r.received+r.ringDrops() >= offered
		})
		if dropped := r.ringDrops(); dropped == 0 || len(r.delivered)+dropped != offered {
			t.Errorf("%d delivered and %d dropped, of %d", len(r.delivered), dropped, offered)
		}
	})
}

func TestRejectedFramesReturnWithoutAllocating(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := newRig(t, 1)
	r.open(r.config(1), Options{}, "udp:9000")
	bad, q := frameFromPort(1), r.Queues(0)[0]
	bad[42] ^= 1
	allocations := testing.AllocsPerRun(100*ringSize-1, func() {
		if _, err := unix.Write(r.wire, bad); err != nil {
			t.Fatal(err)
		}
		for r.poll(q) == 0 {
		}
		q.Recycle()
	})
	r.inject(frameFromPort(1))
	wake := []unix.PollFd{{Fd: int32(q.Arm()), Events: unix.POLLIN}}
	testutil.Eventually(t, "the descriptor", func() bool { n, _ := unix.Poll(wake, 10); return n == 1 })
	if waiting, size := q.Fill(); waiting != 1 || size != ringSize {
		t.Errorf("%d of %d wait", waiting, size)
	}
	if r.await(1); allocations != 0 || len(r.delivered) != 1 || r.drops[drop.BadUDPChecksum] != 100*ringSize {
		t.Errorf("%v allocations, delivered %q, drops %v", allocations, r.delivered, r.drops.Named())
	}
}

func (r *rig) setMTU(mtu string) {
	testutil.Sh(r.t, "ip link set eth0 mtu "+mtu)
	r.peer.Sh("ip link set wire mtu " + mtu)
}

func TestKeep(t *testing.T) {
	inEachMode(t, 1, func(t *testing.T, r *rig, opts Options) {
		r.setMTU("9000")
		r.open(r.config(1), opts, "udp:9000")
		sizes := []int{10}
		if r.Info().Features["multi_buffer"] == "true" {
			sizes = append(sizes, 8972)
		}
		var held []backend.Held
		var want []string
		release := func(h backend.Held) { h.Pool.Release(1, func(int) mem.Ticket { return h.Ticket }) }
		offer := func(size int) {
			for i := range 3 * ringSize {
				payload := strings.Repeat(strconv.Itoa(i), size)[:size]
				r.inject(testframe.Spec{Payload: []byte(payload)}.Build())
				r.delivered = nil
				testutil.Eventually(t, "a packet", func() bool {
					r.drain(func(q backend.Queue, d *packet.Desc) {
						if h := (backend.Held{Desc: *d}); q.Keep(&h) {
							held, want = append(held, h), append(want, payload)
						}
					})
					return slices.Equal(r.delivered, []string{payload})
				})
			}
		}
		for _, size := range sizes {
			offer(size)
		}
		release(held[0])
		held, want = held[1:], want[1:]
		offer(sizes[0])
		testutil.Check(t, r.Close())
		if len(held) != spares*len(sizes) {
			t.Errorf("kept %d packets with %d spares of %d sizes", len(held), spares, len(sizes))
		}
		for i, h := range held {
			if string(h.Desc.Payload()) != want[i] {
				t.Errorf("kept packet %d was overwritten", i)
			}
			release(h)
		}
	})
}

// The MTU grows after Open, so the sockets' frames are too small.
func TestOversizeFramesAreNotLost(t *testing.T) {
	inEachMode(t, 1, func(t *testing.T, r *rig, opts Options) {
		r.open(r.config(1), opts, "udp:0.0.0.0:9000", "udp:[fd00::2]:*,src=fd00::1/128", "gre")
		r.setMTU("3000")
		gre, err := net.ListenIP("ip4:47", nil)
		testutil.Check(t, err)
		defer gre.Close()
		kernel, fits := listen(t, 9000), r.socketConfig.MaxFrame()-42
		r.inject(testframe.Spec{Payload: make([]byte, fits)}.Build())
		r.inject(testframe.Spec{Payload: make([]byte, fits+1)}.Build())
		r.inject(testframe.Spec{Payload: make([]byte, fits+1), Dst: netip.MustParseAddrPort("[fd00::2]:5")}.Build())
		r.inject(testframe.Spec{Payload: make([]byte, fits), Tunnel: testframe.GRE}.Build())
		r.await(1)
		testutil.Eventually(t, "the kernel to get one", func() bool { return len(kernel()) == 1 })
		testutil.Eventually(t, "the one without a socket to be counted", func() bool { return r.ringDrops() == 1 })
		testutil.Check(t, gre.SetReadDeadline(time.Now().Add(30*time.Second)))
		_, err = gre.Read(make([]byte, 4096))
		testutil.Check(t, err)
	})
}

func TestKernelSender(t *testing.T) {
	inEachMode(t, 1, func(t *testing.T, r *rig, opts Options) {
		r.open(r.config(1), opts, "udp:9000")
		kernel := listen(t, 9000)
		for _, host := range []string{testutil.HostIP4, testutil.HostIP6} {
			var conn *net.UDPConn
			r.peer.Do(func() (err error) {
				conn, err = net.DialUDP("udp", nil, &net.UDPAddr{IP: net.ParseIP(host), Port: 9000})
				return err
			})
			defer conn.Close()
			raw, err := conn.SyscallConn()
			testutil.Check(t, err)
			testutil.Check(t, raw.Control(func(fd uintptr) { testutil.Check(t, unix.SetsockoptInt(int(fd), unix.SOL_UDP, unix.UDP_SEGMENT, 100)) }))
			for _, segments := range []int{1, 3, 50} {
				r.delivered = nil
				_, err = conn.Write(make([]byte, 100*segments))
				testutil.Check(t, err)
				var passed []string
				testutil.Eventually(t, "the datagrams", func() bool {
					r.drain(nil)
					passed = append(passed, kernel()...)
					return len(strings.Join(slices.Concat(passed, r.delivered), "")) == 100*segments
				})
				if len(passed)+len(r.delivered) != segments || opts.Mode == Copy && len(passed) > 0 {
					t.Errorf("%d segments to %s: %d taken, %d passed", segments, host, len(r.delivered), len(passed))
				}
			}
		}
	})
}

func TestSteeringLosesNothing(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := newRig(t, 1)
	cfg := r.config(1)
	cfg.RingSize = 4096
	r.open(cfg, Options{}, "udp:9000", "gre/udp:9000")
	steady := parse(t, "udp:9000", "gre/udp:9000")
	many := func(n int) []flow.Rule {
		rules := slices.Clone(steady)
		for i := range n {
			rules = append(rules, flow.Rule{Tunnel: flow.Tunnel(i % 3), Port: uint16(10000 + i%50000), VLAN: uint16(i / 50000)})
		}
		return rules
	}
	frames := [][]byte{frameFromPort(0), testframe.Spec{Tunnel: testframe.GRE}.Build()}
	steered := make(chan error, 1)
	go func() {
		defer close(steered)
		for _, n := range []int{5000, 0, 3000} {
			if err := r.replace(many(n)); err != nil {
				steered <- err
				return
			}
		}
	}()
	for sent := 0; ; sent++ {
		r.inject(frames[sent%2])
		r.await(sent + 1)
		select {
		case err := <-steered:
			testutil.Check(t, err)
		default:
			continue
		}
		break
	}

	wantError(t, r.replace(many(140000)), "BPF map")
	stayOnOneProcessor(t)
	for port := 12990; port < 13020; port += 3 {
		frame := testframe.Spec{Dst: netip.AddrPortFrom(r.scope.Addrs[port%2], uint16(port+1))}.Build()
		if got := r.taken(frame, testframe.Spec{Payload: []byte("marker")}.Build()); got != (port < 12999) {
			t.Errorf("after a failed change, port %d is taken: %v", port+1, got)
		}
	}
}
