//go:build vm

package parity

import (
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/rss"
)

var (
	toUs    = uverbs.Match{}.Ethernet(hostScope.MAC, 0)
	udpRule = toUs.IP(false, netip.Prefix{}, hostScope.Addrs[0], 0).UDP(9000)
	greRule = uverbs.Match{}.Ethernet(hostScope.MAC, 5).IP(true, netip.Prefix{}, netip.MustParseAddr("fd00::2"), 0).
		GRE(0x0800, 7, true).IP(false, netip.MustParsePrefix("198.18.1.0/24"), netip.Addr{}, 0).UDP(9000)
)

// scenes each take an object through its life, with the driver's own requests.
// The answers are heard by intercepting those, so errors are of no interest here.
var scenes = map[string]func(*fixture){
	"context": func(x *fixture) {
		if c, err := uverbs.Open(x.side, node, 0, 1, false); err == nil {
			_, _ = unix.Close(c.AsyncFD), c.Close()
		}
	},
	"domain": func(x *fixture) { _ = x.DeallocPD(testutil.Must(x.AllocPD())) },
	"page": func(x *fixture) {
		if uar, err := x.AllocUAR(); err == nil {
			_ = x.FreeUAR(uar)
		}
	},
	"memory": func(x *fixture) {
		mr, _, _ := x.Register(x.pd, x.memory[:pageSize], true)
		_ = x.Deregister(mr)
	},
	"completions": func(x *fixture) {
		channel := testutil.Must(x.CreateChannel())
		defer unix.Close(channel)
		if cq, err := x.CreateCQ(x.ring(2), x.uar, channel, 0, false); err == nil {
			_ = x.DestroyCQ(cq)
		}
	},
	"receive": func(x *fixture) {
		if wq, err := x.CreateWQ(x.ring(2), x.pd, x.cq, false); err == nil {
			_, _ = x.ModifyWQ(wq, uverbs.WQReset, uverbs.WQReady), x.DestroyWQ(wq)
		}
	},
	"compressed": func(x *fixture) {
		if cq, err := x.CreateCQ(x.ring(2), x.uar, uverbs.NoChannel, 0, true); err == nil {
			_ = x.DestroyCQ(cq)
		}
	},
	"striding": func(x *fixture) {
		if wq, err := x.CreateWQ(x.ring(2), x.pd, x.cq, true); err == nil {
			_ = x.DestroyWQ(wq)
		}
	},
	"loopback": func(x *fixture) {
		if made, err := x.CreateRSS(x.pd, x.table, new(rss.Key), uverbs.HashIPv4, true); err == nil {
			_ = x.DestroyQP(made)
		}
	},
	"send": func(x *fixture) {
		if qp, err := x.CreateSendQP(x.ring(2), x.pd, x.cq, x.uar); err == nil {
			_, _ = x.StartQP(qp), x.DestroyQP(qp)
		}
	},
	"table": func(x *fixture) {
		if made, err := x.CreateTable([]uverbs.Handle{x.wq.Handle, x.wq.Handle}); err == nil {
			_ = x.DestroyTable(made)
		}
	},
	"rss": func(x *fixture) {
		if made, err := x.CreateRSS(x.pd, x.table, new(rss.Key), uverbs.HashInner|uverbs.HashIPv4|uverbs.HashUDP, false); err == nil {
			_ = x.DestroyQP(made)
		}
	},
	"udp": func(x *fixture) { _ = x.DestroyFlow(testutil.Must(x.CreateFlow(x.rssQP, udpRule, 0, 1))) },
	"gre": func(x *fixture) { _ = x.DestroyFlow(testutil.Must(x.CreateFlow(x.rssQP, greRule, 0, 1))) },
}

// A mutation changes one of a scene's requests.
type mutation struct {
	step   int
	name   string
	change func(*request)
}

// mutationsOf records a scene on a software NIC, so that both sides get one list.
func mutationsOf(s *side, scene string) (all []mutation) {
	softSide(s.t, softnic.Config{}).withQueues(func(x *fixture) {
		step, seen := 0, map[string]int{}
		x.intercept = func(fd int, arg []byte) error {
			r := capture(arg)
			label := scene + " " + r.name()
			if seen[label]++; seen[label] > 1 {
				label += fmt.Sprint("#", seen[label])
			}
			add := func(name string, change func(*request)) {
				if name = label + " " + name; !unasked.MatchString(name) {
					all = append(all, mutation{step, name, change})
				}
			}
			add("as it is", func(*request) {})
			if scene == "domain" || scene == "page" {
				mutateEnvelope(r, add)
			}
			for _, a := range r.attrs {
				if scene != "page" && a.id != commandNumber {
					mutatePart(a, add)
				}
			}
			step++
			return x.Kernel.Ioctl(fd, verbsIoctl, arg)
		}
		scenes[scene](x)
		x.intercept = nil
	})
	return all
}

type adder func(name string, change func(*request))

func mutateEnvelope(r *request, add adder) {
	for name, at := range map[string]int{"object": 3, "method": 5, "reserved1": 8, "driver": 17, "reserved2": 20} {
		add("header "+name, func(r *request) { r.header[at] ^= 0x40 })
	}
	add("unknown attribute", func(r *request) { r.attrs = append(r.attrs, attribute{id: 0x77}) })
	add("unknown mandatory attribute", func(r *request) { r.attrs = append(r.attrs, attribute{id: 0x77, flags: 1}) })
	for i, a := range r.attrs {
		name := fmt.Sprintf("attribute %#x ", a.id)
		add(name+"missing", func(r *request) { r.attrs = slices.Delete(r.attrs, i, i+1) })
		add(name+"twice", func(r *request) { r.attrs = append(r.attrs, r.attrs[i]) })
		add(name+"reserved", func(r *request) { r.attrs[i].reserved = 1 })
		add(name+"flags", func(r *request) { r.attrs[i].flags |= 0x80 })
		add(name+"of 2 bytes", func(r *request) { r.attrs[i].data = make([]byte, 2, 8) }) // the kernel may write more
		if len(a.data) == 0 {
			add(name+"handle", func(r *request) { r.attrs[i].handle = 1000 })
		} else if !a.output && a.id != coreIn {
			add(name+"value", func(r *request) { r.attrs[i].data[0] = 200 })
		}
	}
}

var partNames = map[uint16]string{coreIn: "in", coreOut: "out", driverIn: "driver-in", driverOut: "driver-out"}

func mutatePart(a attribute, add adder) {
	part, size := partNames[a.id], len(a.data)
	for _, n := range slices.Compact([]int{0, size / 8 * 4, size - 4, size + 8}) {
		add(fmt.Sprintf("%s of %d bytes", part, n), func(r *request) { r.attr(a.id).data = append(r.part(a.id), make([]byte, 8)...)[:n] })
	}
	if a.output {
		return
	}
	add(part+" with a tail", func(r *request) { r.attr(a.id).data = append(r.part(a.id), 0, 0, 0, 0, 1, 0, 0, 0) })
	for at := 0; at < size; at += 4 {
		if at%8 == 0 && at+8 <= size && native.Uint64(a.data[at:])>>41 == 0x3f { // an address from mmap
			address := at
			add(fmt.Sprintf("%s+%d unmapped", part, at), func(r *request) { native.PutUint64(r.part(a.id)[address:], pageSize) })
			at += 4
			continue
		}
		// Zero becomes 1, and anything else zero. No handle of a fixture is 1 but its UAR's.
		other := 1 - min(native.Uint32(a.data[at:]), 1)
		add(fmt.Sprintf("%s+%d = %d", part, at, other), func(r *request) { native.PutUint32(r.part(a.id)[at:], other) })
		add(fmt.Sprintf("%s+%d high", part, at), func(r *request) { r.part(a.id)[at+3] ^= 0x40 })
	}
}

// mutate plays a scene once for each mutation. After a refusal it sends the
// request unchanged, which must work: a refusal may change nothing.
func mutate(s *side, scene string) {
	mutations := mutationsOf(s, scene)
	s.withQueues(func(x *fixture) {
		// This keeps the kernel from making and destroying its flow table each time.
		testutil.Must(x.CreateFlow(x.rssQP, toUs.UDP(1), 0, 1))
		for _, m := range mutations {
			step := -1
			s.intercept = func(fd int, arg []byte) error {
				if step++; step != m.step {
					return s.Kernel.Ioctl(fd, verbsIoctl, arg)
				}
				r := capture(arg)
				m.change(r)
				if err := r.send(s.Kernel, fd); err != nil {
					again := s.Kernel.Ioctl(fd, verbsIoctl, arg)
					if again != nil {
						err = fmt.Errorf("%s, and then %s", outcome(err), outcome(again))
					}
					s.note(m.name, err)
					return again
				}
				s.record(m.name, describe(r, nil))
				r.respond(arg)
				return nil
			}
			scenes[scene](x)
		}
		s.intercept = nil
	})
}
