//go:build vm

package parity

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5"
	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/rss"
)

// wholeDriver lists the answers to the driver's set-up and teardown.
func wholeDriver(s *side) {
	var heard []string
	s.intercept = func(fd int, arg []byte) error {
		err := s.Kernel.Ioctl(fd, verbsIoctl, arg)
		r := capture(arg)
		heard = append(heard, r.name()+" "+describe(r, err))
		return err
	}
	defer func() { s.intercept = nil }()
	d := testutil.Must(mlx5.Open(s, backend.Config{Interface: s.link, Tiles: 2, RingSize: 256, SendSize: 128, Report: func(backend.Event) {}}, mlx5.Options{}))
	var rules []flow.Rule
	for _, text := range []string{
		"udp:9000", "udp:9001,vlan=5,src=198.18.1.0/24", "gre/udp:9002,key=7", "gre", "erspan",
		"udp:9003-9010,tile=1", "udp:239.1.2.3:9000", "vxlan/udp:9000,key=7", "geneve,key=7",
	} {
		rules = append(rules, testutil.Must(flow.Parse(text)))
	}
	scope := backend.Scope{MAC: hostScope.MAC, Addrs: append([]netip.Addr{netip.MustParseAddr(testutil.HostIP6)}, hostScope.Addrs...)}
	s.note("driver steers", errors.Join(d.SetScope(&scope), d.Add(rules), d.Remove(rules[:1])))
	s.record("driver counts drops by", d.Info().Features["drop_counter"])
	s.note("driver closes", d.Close())
	s.record("driver hears", strings.Join(heard, "\n"))
}

func capabilities(x *fixture) {
	caps := x.Caps
	caps.Firmware, caps.Part, caps.CompletionVectors = "", 0, 0 // these differ from card to card
	x.record("capabilities", fmt.Sprintf("%+v", caps))
	_, err := x.command(3, 8, 4, nil)
	x.note("domain with no provider response", err)
}

func objectsInUse(x *fixture) {
	rule := testutil.Must(x.CreateFlow(x.rssQP, udpRule, 0, 1))
	steps := []struct {
		name    string
		destroy func() error
	}{
		{"rule", func() error { return x.DestroyFlow(rule) }},
		{"RSS queue pair", func() error { return x.DestroyQP(x.rssQP) }},
		{"table", func() error { return x.DestroyTable(x.table) }},
		{"receive queue", func() error { return x.DestroyWQ(x.wq) }},
		{"completion queue", func() error { return x.DestroyCQ(x.cq) }},
		{"domain", func() error { return x.DeallocPD(x.pd) }},
	}
	for _, step := range steps[1:] {
		x.note("destroying in use: "+step.name, step.destroy())
	}
	for _, step := range steps {
		x.note("destroying in order: "+step.name, step.destroy())
		x.note("destroying again: "+step.name, step.destroy())
	}
}

func states(x *fixture) {
	for state := range uint32(3) {
		for from := range uint32(3) {
			for to := range uint32(3) {
				wq := testutil.Must(x.CreateWQ(x.ring(2), x.pd, x.cq, false))
				for s := range state {
					testutil.Check(x.t, x.ModifyWQ(wq, s, s+1))
				}
				x.note(fmt.Sprintf("receive queue in state %d, from %d to %d", state, from, to), x.ModifyWQ(wq, from, to))
				testutil.Check(x.t, x.DestroyWQ(wq))
			}
		}
	}
	const toInit, hasPort = 1, 0x20
	for _, path := range [][]uint32{{}, {1}, {1, 2}, {1, 2, 3}, {1, 2, 3, 6}, {1, 2, 3, 6, 0}} {
		for to := range uint32(8) {
			qp := testutil.Must(x.CreateSendQP(x.ring(2), x.pd, x.cq, x.uar))
			move := func(to uint32) error {
				words := map[int]uint32{64: uint32(qp.Handle), 68: 1, 96: to}
				if to == toInit {
					words[68], words[104] = 1|hasPort, 1
				}
				return errorOf(x.command(26, 112, 0, words))
			}
			for _, state := range path {
				testutil.Check(x.t, move(state))
			}
			moved := move(to)
			out, err := x.command(25, 16, 128, map[int]uint32{8: uint32(qp.Handle), 12: 1})
			x.record(fmt.Sprintf("send queue after %v, to %d", path, to), fmt.Sprintf("%s; query %s: state %d", outcome(moved), outcome(err), out[108]))
			testutil.Check(x.t, x.DestroyQP(qp))
		}
	}
}

func rules(x *fixture) {
	try := func(name string, qp uverbs.Queue, m uverbs.Match, priority uint16, tag uint32) {
		rule, err := x.CreateFlow(qp, m, priority, tag)
		if x.note("rule: "+name, err); err == nil {
			testutil.Check(x.t, x.DestroyFlow(rule))
		}
	}
	v4 := func(m uverbs.Match, protocol uint8) uverbs.Match {
		return m.IP(false, netip.Prefix{}, netip.Addr{}, protocol)
	}
	other := testutil.Must(x.newRSSQP())
	testutil.Must(x.CreateFlow(x.rssQP, udpRule, 0, 1))
	try("equal", x.rssQP, udpRule, 0, 1)
	try("equal, with another tag", x.rssQP, udpRule, 0, 2)
	try("equal, to another queue pair", other, udpRule, 0, 1)
	try("equal, with another tag, to another queue pair", other, udpRule, 0, 2)
	try("equal, with tag 0", other, udpRule, 0, 0)
	try("equal, at another priority", x.rssQP, udpRule, 1, 2)
	try("priority 15", x.rssQP, udpRule, 15, 1)
	try("priority 16", x.rssQP, udpRule, 16, 1)
	try("a tag of 25 bits", x.rssQP, udpRule, 1, 1<<24)
	try("only a tag", x.rssQP, uverbs.Match{}, 0, 1)
	try("multicast", x.rssQP, uverbs.Match{}.Ethernet([6]byte{1, 0, 0x5e, 0, 0, 1}, 0).UDP(9000), 0, 1)
	try("UDP under protocol 6", x.rssQP, v4(toUs, 6).UDP(9000), 0, 1)
	try("GRE under protocol 17", x.rssQP, v4(toUs, 17).GRE(0, 0, false), 0, 1)
	try("UDP and GRE", x.rssQP, v4(toUs, 0).UDP(1).GRE(0, 0, false), 0, 1)
	try("a VNI", x.rssQP, v4(toUs, 0).UDP(4789).VXLAN(7, true), 0, 1)
	try("a VNI of 25 bits", x.rssQP, v4(toUs, 0).UDP(4789).VXLAN(1<<24, true), 0, 1)
	try("an inner EtherType", x.rssQP, v4(toUs, 0).UDP(4789).VXLAN(0, false).EtherType(0x8847), 0, 1)
	const ipv4, ipv6, udp, gre, inner = 0x30, 0x31, 0x41, 0x51, 0x100
	x.trySpecs("GRE in GRE", ipv4, gre, ipv4|inner, gre|inner)
	x.trySpecs("both families", ipv4, ipv6)
	try("bits outside the mask", x.rssQP, toUs.IP(false, netip.MustParsePrefix("198.18.1.1/24"), netip.Addr{}, 0), 0, 1)
	try("to a send queue", testutil.Must(x.CreateSendQP(x.ring(2), x.pd, x.cq, x.uar)), udpRule, 1, 1)
	for n := 10; n <= 11; n++ {
		x.trySpecs(fmt.Sprint(n, " specifications"), slices.Repeat([]uint32{udp}, n)...)
	}
	x.withQueues(func(y *fixture) {
		x.note("rule: equal, from another context", errorOf(y.CreateFlow(y.rssQP, udpRule, 0, 2)))
	})
}

// trySpecs asks for a rule that no Match can describe, of specifications with no mask.
func (x *fixture) trySpecs(name string, kinds ...uint32) {
	const attrSize, port = 24, 1
	sizes := map[uint32]int{0x30: 32, 0x31: 88, 0x41: 16, 0x51: 24}
	words := map[int]uint32{4: uint32(x.rssQP.Handle), 16: uint32(len(kinds)) | port<<24}
	end := attrSize
	for _, kind := range kinds {
		words[end] = kind
		words[end+4] = uint32(sizes[kind&0xff])
		end += sizes[kind&0xff]
	}
	words[12] = uint32(end - attrSize)
	out, err := x.command(extended|50, end, 8, words)
	x.note("rule: "+name, err)
	if err == nil {
		testutil.Check(x.t, x.DestroyFlow(uverbs.Handle(native.Uint32(out[4:]))))
	}
}

func matchers(x *fixture) {
	ms := x.NewMatchers()
	try := func(name string, qp uverbs.Queue, m uverbs.Match, priority uint16, tag uint32) {
		rule, err := ms.CreateFlow(qp, m, priority, tag, nil)
		x.note("matched rule: "+name, err)
		if err == nil {
			testutil.Check(x.t, x.DestroyFlow(rule))
		}
	}
	rule := testutil.Must(ms.CreateFlow(x.rssQP, udpRule, 0, 1, nil))
	try("equal", x.rssQP, udpRule, 0, 1)
	try("equal, with another tag", x.rssQP, udpRule, 0, 2)
	try("equal, at another priority", x.rssQP, udpRule, 1, 2)
	try("priority 16", x.rssQP, udpRule, 16, 1)
	try("a tag of 25 bits", x.rssQP, udpRule, 1, 1<<24)
	try("GRE", x.rssQP, greRule.ServiceTag(), 0, 1)
	try("bits outside the mask", x.rssQP, toUs.UDPMasked(1, 2), 0, 1)
	try("no such queue pair", uverbs.Queue{Handle: 1000}, udpRule, 1, 1)
	x.note("matched rule: equal to one of specifications", errorOf(x.CreateFlow(x.rssQP, udpRule, 0, 2)))
	x.note("matched rule: to the kernel", errorOf(ms.CreateExemption(udpRule, 2)))
	x.note("matched rule: its queue pair destroyed", x.DestroyQP(x.rssQP))

	// Rules collide where the kernel ignores their priorities.
	group := uverbs.Match{}.Ethernet([6]byte{1, 0, 0x5e, 1, 2, 3}, 0).IP(false, netip.Prefix{}, netip.MustParseAddr("239.1.2.3"), 0).UDP(9000)
	for name, m := range map[string]uverbs.Match{"multicast": group, "ranked multicast": group.Ranked()} {
		testutil.Must(ms.CreateFlow(x.rssQP, m, 0, 1, nil))
		try(name+" at another priority", x.rssQP, m, 1, 2)
		testutil.Must(x.CreateFlow(x.rssQP, m, 0, 1))
		x.note("rule: "+name+" at another priority", errorOf(x.CreateFlow(x.rssQP, m, 1, 2)))
	}
	x.note("matchers in use", ms.Close())
	x.note("matched rule: destroyed", x.DestroyFlow(rule))
}

func sizes(x *fixture) {
	for _, fields := range []uint64{0, 0x01, 0x0f, 0x33, 0xf3, 0xc0, 0x103, 0x1c3, 0x203, uverbs.HashInner} {
		x.note(fmt.Sprintf("hashing fields %#x", fields), errorOf(x.CreateRSS(x.pd, x.table, new(rss.Key), fields, false)))
	}
	for _, n := range []int{1, 3, 2048, 4096, 16384 / 2} {
		x.note(fmt.Sprint("table of ", n), errorOf(x.CreateTable(slices.Repeat([]uverbs.Handle{x.wq.Handle}, n))))
	}
	for _, size := range []int{1, 2, 48, 1 << 16, 1 << 23} {
		r := x.ring(2)
		r.Size = size
		if size != 1<<16 { // the answer would depend on what is mapped beyond the ring
			x.note(fmt.Sprint("completion queue of ", size), errorOf(x.CreateCQ(r, x.uar, uverbs.NoChannel, 0, false)))
		}
		x.note(fmt.Sprint("send queue of ", size), errorOf(x.CreateSendQP(r, x.pd, x.cq, x.uar)))
		if size < 1<<16 {
			x.note(fmt.Sprint("receive queue of ", size), errorOf(x.CreateWQ(r, x.pd, x.cq, false)))
		}
	}
	x.note("completion queue on a channel that is none", errorOf(x.CreateCQ(x.ring(2), x.uar, x.AsyncFD, 0, false)))
}

func mappings(x *fixture) {
	const clock = 0x700 * pageSize
	for name, m := range map[string]struct{ offset, length, prot int }{
		"the clock": {clock, pageSize, unix.PROT_READ}, "the clock, to write": {clock, pageSize, unix.PROT_READ | unix.PROT_WRITE},
		"two pages of the clock": {clock, 2 * pageSize, unix.PROT_READ}, "no UAR": {0x9ff * pageSize, pageSize, unix.PROT_WRITE},
	} {
		b, err := x.Mmap(x.fd, int64(m.offset), m.length, m.prot, unix.MAP_SHARED)
		if x.note("mapping "+name, err); err == nil {
			testutil.Check(x.t, x.Munmap(b))
		}
	}
	fd, _, err := x.Open(node)
	testutil.Check(x.t, err)
	bare := fixture{side: x.side, fd: fd}
	x.note("command before GET_CONTEXT", errorOf(bare.command(2, 16, 40, map[int]uint32{8: 1})))
	x.note("another ioctl", x.Kernel.Ioctl(fd, verbsIoctl+1, make([]byte, headerSize)))
	x.note("a header with a wrong length", x.Kernel.Ioctl(fd, verbsIoctl, make([]byte, headerSize)))
	testutil.Check(x.t, x.Kernel.Close(fd))
}

func privileges(s *side) {
	s.limited(softnic.Config{NoNetRaw: true}, func(s *side) {
		s.withContext(func(x *fixture) {
			x.makeTable()
			s.note("no CAP_NET_RAW: send queue", errorOf(x.CreateSendQP(x.ring(2), x.pd, x.cq, x.uar)))
			s.note("no CAP_NET_RAW: RSS", errorOf(x.newRSSQP()))
			s.note("no CAP_NET_RAW: rule", errorOf(x.CreateFlow(uverbs.Queue{}, udpRule, 0, 1)))
		})
		statistics(s, "no CAP_NET_ADMIN", 1)
	})
	for _, limit := range []int{-1, pageSize, 8 * pageSize} {
		s.limited(softnic.Config{Memlock: limit}, func(s *side) {
			s.withContext(func(x *fixture) {
				s.note(fmt.Sprintf("memlock %d: completion queue", limit), errorOf(x.CreateCQ(x.ring(0), x.uar, uverbs.NoChannel, 0, false)))
				for _, pages := range []int{7, 6, 1} {
					_, _, err := x.Register(x.pd, x.memory[:pages*pageSize], false)
					s.note(fmt.Sprintf("memlock %d: %d pages", limit, pages), err)
				}
			})
		})
	}
}

// removal is last, as it leaves no device.
func removal(x *fixture) {
	rule, uar := testutil.Must(x.CreateFlow(x.rssQP, udpRule, 0, 1)), testutil.Must(x.AllocUAR())
	if x.card != nil {
		x.card.Remove()
	} else {
		testutil.Sh(x.t, "echo mlx5_core.rdma.0 >/sys/bus/auxiliary/drivers/mlx5_ib.rdma/unbind")
	}
	var event [16]byte
	n, err := unix.Read(x.AsyncFD, event[:])
	x.record("removed: event", fmt.Sprint(n, event, err))
	x.note("removed: new domain", errorOf(x.AllocPD()))
	x.note("removed: receive queue's state", x.ModifyWQ(x.wq, uverbs.WQReset, uverbs.WQReady))
	x.note("removed: mapping", errorOf(x.MapClock()))
	x.note("removed: destroying a rule", x.DestroyFlow(rule))
	x.note("removed: destroying it again", x.DestroyFlow(rule))
	x.note("removed: destroying a queue pair", x.DestroyQP(x.rssQP))
	x.note("removed: destroying a table", x.DestroyTable(x.table))
	x.note("removed: destroying a receive queue", x.DestroyWQ(x.wq))
	x.note("removed: destroying a completion queue", x.DestroyCQ(x.cq))
	x.note("removed: destroying a domain", x.DeallocPD(x.pd))
	x.note("removed: destroying a UAR", x.FreeUAR(uar))
	x.note("removed: opening", errorOf(uverbs.Open(x.side, node, 0, 1, false)))
	statistics(x.side, "removed", 1)
}
