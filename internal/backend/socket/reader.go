package socket

import (
	"encoding/binary"
	"net/netip"
	"sync/atomic"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/socket/mmsg"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/header"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

var le, be = binary.LittleEndian, binary.BigEndian

// A slot is room for made-up headers and then the largest message. Its size is
// an odd number of cache lines and of pages, which spreads the slots over the
// sets of the cache and of the TLB. Only the pages that packets reach are used.
const (
	headroom    = 64
	messageRoom = 1 << 16
	slotSize    = headroom + messageRoom + 4096
)

type readerMemory struct {
	slots [mmsg.InboxSize][slotSize]byte
	inbox mmsg.Inbox
}

// A reader turns the messages of one read into bursts.
type reader struct {
	*readerMemory
	device *Device

	from        *socket
	count, next int // messages
	offset      int // within a coalesced message
	recentSize  int
	last        verdict
}

// A verdict is a remembered search of the rules.
type verdict struct {
	rules    *classify.Table
	datagram classify.Datagram
	flow     uint16
	found    bool
}

func (d *Device) newReader() (*reader, error) {
	m, err := mapFor[readerMemory](d)
	if err != nil {
		return nil, err
	}
	m.inbox.Init(mem.Addr(m.slots[0][headroom:]), slotSize, messageRoom)
	return &reader{readerMemory: m, device: d}, nil
}

func (r *reader) read(s *socket) {
	r.from = s
	r.next = 0
	r.count = r.inbox.Receive(s.fd)
	if r.count > 0 {
		r.recentSize = r.inbox.Len(0)
	}
}

func (r *reader) pending() bool { return r.next < r.count }

// take moves pending packets to an empty burst or its drops, and returns how many.
func (r *reader) take(b *backend.Burst) int {
	if !r.pending() {
		return 0
	}
	if r.from.gre {
		return r.takeGRE(b, b.Rules.Load())
	}
	return r.takeUDP(b, b.Rules.Load())
}

func (r *reader) takeUDP(b *backend.Burst, rules *classify.Table) (taken int) {
	s := r.from
	v6, port := s.addr.Is6(), s.port
	bound := s.addr.As16()
	bound4 := le.Uint32(bound[12:])
	arrival := mmsg.Arrival{Dst6: bound, Dst4: bound4, Local4: bound4} // unless control messages say more
	headSize := uint32(header.Received4Size)
	if v6 {
		headSize = header.Received6Size
	}
	onlyFlow, oneFlow := s.onlyFlow(rules)
	for r.next < r.count && taken < backend.BurstSize {
		i := r.next
		arrival.Segment = 0
		if r.inbox.HasControl(i) {
			r.inbox.Arrival(i, &arrival)
		}
		if arrival.Dst4 != arrival.Local4 && r.isSpareCopy(&arrival) {
			r.next, r.offset = i+1, 0
			continue
		}
		if r.inbox.Cut(i) {
			b.Drops[drop.TooLong]++
			r.next++
			taken++
			continue
		}
		slot, from, total := &r.slots[i], r.inbox.From(i), r.inbox.Len(i)
		size := total
		if arrival.Segment > 0 {
			size = min(total, int(arrival.Segment))
		}
		if v6 {
			header.PutReceived6((*[header.Received6Size]byte)(slot[headroom-header.Received6Size:]), from.Addr6(), &arrival.Dst6, from.Port(), port, size)
		} else {
			header.PutReceived4((*[header.Received4Size]byte)(slot[headroom-header.Received4Size:]), from.Addr4(), arrival.Dst4, from.Port(), port, size)
		}
		flow, found := onlyFlow, true
		if !oneFlow {
			flow, found = r.find(rules, from, &arrival)
		}
		for {
			length := min(size, total-r.offset)
			if found {
				d := &b.Descs[b.N]
				d.Frame, d.Stamp = mem.AddrOf(slot)+headroom-uintptr(headSize), 0
				d.PayloadAt, d.PayloadLen, d.Trailer = headSize+uint32(r.offset), uint16(length), 0
				d.IPAt, d.UDPAt = packet.EthernetSize, uint16(headSize-packet.UDPSize)
				d.Flow, d.Encap, d.Flags = flow, packet.Plain, packet.ViaKernel
				b.Commit()
			} else {
				b.Drops[drop.NoFlow]++
			}
			taken++
			r.offset += length
			if r.offset == total {
				r.next, r.offset = i+1, 0
				break
			} else if taken == backend.BurstSize {
				break
			}
		}
	}
	return taken
}

func addr4(loaded uint32) netip.Addr {
	var b [4]byte
	le.PutUint32(b[:], loaded)
	return netip.AddrFrom4(b)
}

func (r *reader) find(rules *classify.Table, from *mmsg.Name, a *mmsg.Arrival) (flow uint16, found bool) {
	src, dst := addr4(from.Addr4()), addr4(a.Dst4)
	if r.from.addr.Is6() {
		src, dst = netip.AddrFrom16(*from.Addr6()), netip.AddrFrom16(a.Dst6)
	}
	link := r.device.links.Load().arrivals[a.Link]
	rules = link.rulesOr(rules)
	d := classify.Datagram{Src: src, Dst: dst, Port: r.from.port, VLAN: link.vlan}
	if r.last.rules == rules && r.last.datagram == d {
		return r.last.flow, r.last.found
	}
	r.last.rules, r.last.datagram = rules, d
	r.last.flow, r.last.found = rules.FindOnSocket(&d)
	return r.last.flow, r.last.found
}

// onlyFlow returns the flow that takes all of e's packets, if one does.
func (e *endpoint) onlyFlow(rules *classify.Table) (flow uint16, found bool) {
	if e.byLink.Load() { // after the rules, since Bind sets it before they change
		return 0, false
	}
	return rules.OnlyFlow(e.addr, e.port)
}

// isSpareCopy is true for all but one of the copies of a broadcast, which the
// kernel gives to every socket on the port.
func (r *reader) isSpareCopy(a *mmsg.Arrival) bool {
	s := r.from
	if s.specific() {
		// A packet that came before askForArrival has neither link nor local address.
		return !s.first && a.Link != 0
	}
	if !s.first {
		return true
	}
	r.device.portsMu.RLock()
	defer r.device.portsMu.RUnlock()
	e := s.siblings.specific[addr4(a.Dst4)]
	return e != nil && e.shadows.Load()
}

// discard empties a socket that no tile reads, and returns how many packets a
// tile would have taken from it. Only for GRE does that depend on the rules.
func (r *reader) discard(s *socket, rules func() *classify.Table) (packets uint64) {
	for range r.device.socketCapacity() {
		r.read(s)
		if !r.pending() {
			break
		}
		var table atomic.Pointer[classify.Table]
		table.Store(rules())
		for r.pending() {
			packets += uint64(r.take(&backend.Burst{Rules: &table, Drops: new(drop.Counts)}))
		}
	}
	return packets
}
