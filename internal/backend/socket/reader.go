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
	headroom    = 192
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
	lastLink    struct {
		table *linkTable
		index int32
		arrivalLink
	}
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
	rules := b.Rules.Load()
	if r.from.tunnelled.Load() { // after the rules, since Bind sets it before they change
		return r.takeTunnelled(b, rules)
	}
	return r.takeUDP(b, rules)
}

// boundArrival is what holds for e's packets, unless control messages say more.
func (e *endpoint) boundArrival() mmsg.Arrival {
	bound := e.addr.As16()
	bound4 := le.Uint32(bound[12:])
	return mmsg.Arrival{Dst6: bound, Dst4: bound4, Local4: bound4, TTL: header.DefaultTTL}
}

// readArrival updates a for the next message. It skips a spare copy, and returns false.
func (r *reader) readArrival(a *mmsg.Arrival) bool {
	a.Segment = 0
	if r.inbox.HasControl(r.next) {
		r.inbox.Arrival(r.next, a)
	}
	if a.Dst4 != a.Local4 && r.isSpareCopy(a) {
		r.next, r.offset = r.next+1, 0
		return false
	}
	return true
}

func (r *reader) linkOf(a *mmsg.Arrival) *arrivalLink {
	last := &r.lastLink
	if table := r.device.links.Load(); table != last.table || a.Link != last.index {
		last.table, last.index = table, a.Link
		last.arrivalLink = table.arrivals[a.Link]
	}
	return &last.arrivalLink
}

// putHeaders makes up the next message's headers at the end of room, and returns their size.
func (r *reader) putHeaders(room []byte, a *mmsg.Arrival, vlan uint16, payloadLen int) (size int) {
	from, port := r.inbox.From(r.next), r.from.port
	size, etherType := header.Received4Size, uint16(packet.TypeIPv4)
	if r.from.addr.Is6() {
		size, etherType = header.Received6Size, packet.TypeIPv6
		header.PutReceived6((*[header.Received6Size]byte)(room[len(room)-size:]), from.Addr6(), &a.Dst6, from.Port(), port, payloadLen)
	} else {
		header.PutReceived4((*[header.Received4Size]byte)(room[len(room)-size:]), from.Addr4(), a.Dst4, from.Port(), port, payloadLen)
	}
	if a.TrafficClass != 0 || a.TTL != header.DefaultTTL {
		header.MarkReceived(room[len(room)-size+packet.EthernetSize:], a.TTL, a.TrafficClass)
	}
	if vlan == 0 {
		return size
	}
	header.PutEthernet(room[:len(room)-size+packet.EthernetSize], vlan, etherType)
	return size + packet.TagSize
}

func (r *reader) takeUDP(b *backend.Burst, rules *classify.Table) (taken int) {
	arrival := r.from.boundArrival()
	onlyFlow, oneFlow := r.from.onlyFlow(rules)
	for r.next < r.count && taken < backend.BurstSize {
		i := r.next
		if !r.readArrival(&arrival) {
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
		link := r.linkOf(&arrival)
		headSize := uint32(r.putHeaders(slot[:headroom], &arrival, link.vlan, size))
		ipAt := uint16(packet.EthernetSize)
		if link.vlan != 0 {
			ipAt += packet.TagSize
		}
		flow, found := onlyFlow, true
		if !oneFlow {
			flow, found = r.find(rules, from, &arrival)
		}
		for {
			length := min(size, total-r.offset)
			d := &b.Descs[b.N]
			d.Frame, d.Stamp = mem.AddrOf(slot)+headroom-uintptr(headSize), arrival.UnixNano
			d.PayloadAt, d.PayloadLen, d.Trailer = headSize+uint32(r.offset), uint16(length), 0
			d.IPAt, d.UDPAt = ipAt, uint16(headSize-packet.UDPSize)
			d.Flow, d.Encap, d.Flags = flow, packet.Plain, packet.ViaKernel|link.flags
			d.SetLink(arrival.Link)
			if found {
				b.Commit()
			} else {
				b.RefuseNext(drop.NoFlow)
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
	link := r.linkOf(a)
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
