package engine

import (
	"cmp"
	"encoding/binary"
	"net/netip"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/datapath/send"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// A Message is a datagram, with the address that it goes to or came from.
type Message struct {
	Addr    netip.AddrPort
	Payload []byte
	// Truncated is set by a read if the datagram did not fit in Payload.
	Truncated bool
}

// sourceOf returns where a flow's datagrams come from. Routing picks the address
// if the rule names no unicast one.
func sourceOf(r flow.Rule) netip.AddrPort {
	addr := backend.Specific(r.Addr)
	if packet.MACFor(addr, [6]byte{}) != [6]byte{} {
		addr = netip.Addr{}
	}
	return netip.AddrPortFrom(addr, r.Port)
}

// Send copies datagrams for the tiles to send, as [tile.Batch.Send] does, and
// returns how many it took. Any goroutine may call it, and it never blocks.
// Datagrams to one destination keep their order, except that those which go
// through the kernel while its route is looked up may be overtaken.
//
// Each that it cannot take is counted as dropped, and the error is that of the
// first. [tile.ErrQueueFull] means that 4 MiB are waiting for a tile. Once the
// flow or its engine is closing it may return [ErrClosed], which counts nothing.
func (f *Flow) Send(messages ...Message) (n int, err error) {
	n, _, err = f.send(messages, send.InboxSize, false)
	return n, err
}

func (f *Flow) send(messages []Message, limit int, willWait bool) (n int, room <-chan struct{}, err error) {
	if f.closing.Load() {
		return 0, nil, ErrClosed
	}
	e := f.engine
	for len(messages) > 0 && (err == nil || !willWait) {
		id, run := e.tileFor(messages[0].Addr), 1
		for run < len(messages) && e.tileFor(messages[run].Addr) == id {
			run++
		}
		datagram := func(i int) (netip.AddrPort, []byte) { return messages[i].Addr, messages[i].Payload }
		taken, wait, refusal := e.senders[id].Inbox.Put(f.source, run, datagram, limit, willWait)
		e.tiles[id].Wake()
		n, room, err, messages = n+taken, wait, cmp.Or(err, refusal), messages[run:]
	}
	return n, room, err
}

func (e *Engine) tileFor(dst netip.AddrPort) int {
	if len(e.tiles) == 1 {
		return 0
	}
	addr := dst.Addr().As16()
	mixed := (binary.LittleEndian.Uint64(addr[:]) ^ binary.BigEndian.Uint64(addr[8:])<<16 ^ uint64(dst.Port())) * 0x9e3779b97f4a7c15
	return int(mixed >> 32 * uint64(len(e.tiles)) >> 32)
}
