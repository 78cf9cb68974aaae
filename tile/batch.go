// Package tile holds what a handler works with: batches of packets, and the
// means to keep them.
//
// A tile is one goroutine, locked to its thread, that polls a receive queue and
// calls handlers. Packets point into the queue's own memory. They, and every
// slice taken from them, are valid only until the handler returns, unless it
// keeps them. After that they hold another packet's bytes. Once the engine has closed,
// the memory is unmapped, and to touch it ends the program with a fault.
//
// Package [github.com/millrace-io/millrace/tile/tiletest] runs a handler in a test.
package tile

import (
	"time"

	"github.com/millrace-io/millrace/internal/datapath/loop"
)

// A Handler takes one flow's packets on one tile. It is never called
// concurrently. While it runs its tile polls and sends nothing, for any flow, so it
// must never wait for long. A wait with a limit of some milliseconds is the way to push
// back: later packets stay in the ring or the socket, which counts what overflows.
//
// If it panics, its batch is counted as dropped, the engine reports an event,
// and the tile goes on.
type Handler func(*Batch)

// A Batch is up to 64 packets of one flow, in their order of arrival. Only the
// handler that was given it may use it, and only until it returns.
type Batch batch

type batch = loop.Batch

func (b *Batch) inner() *loop.Batch { return (*loop.Batch)(b) }

// Packets returns the batch's packets. There are none in the batches that a
// flow with a flush interval gets.
func (b *Batch) Packets() []Packet { return loop.DescsAs[Packet](b.inner()) }

// Tile returns the number of the tile, from 0.
func (b *Batch) Tile() int { return b.inner().Tile() }

// Time returns when a packet arrived. On mlx5 that is by the card's PTP clock,
// which follows the system's only if something like phc2sys makes it. On sockets
// and AF_XDP it is the kernel's stamp, after Engine.AskForMetadata. Otherwise it is
// the system's time while the tile had the batch.
func (b *Batch) Time(p *Packet) time.Time { return time.Unix(0, b.inner().UnixNano(&p.desc)) }

// Rule returns the index, in its flow's Rules, of the rule that one of the batch's
// packets met. It costs a lookup, unless the flow has one rule. It gives -1 if
// the handler has written over the packet's headers.
func (b *Batch) Rule(p *Packet) int { return b.inner().Rule(&p.desc) }

// Keep makes one of the batch's packets outlive the handler. A spare frame takes
// its place, so holding packets never starves the queue.
//
// It reports false if the tile has no spare left, or if the packet has been kept
// before. The packet is then still valid until the handler returns.
func (b *Batch) Keep(p *Packet) (k Kept, ok bool) {
	held := b.inner().Keep(&p.desc)
	if held != nil {
		k.desc, k.pool, k.ticket = held.Desc, held.Pool, held.Ticket
	}
	return k, held != nil
}

// Shed counts the selected packets as the drop "shed" rather than as delivered. It is
// for those that the handler has no room for. They stay valid until it returns.
// A packet that has been shed before, or is used up, is not counted.
func (b *Batch) Shed(which Selection) { b.inner().Shed(uint64(which)) }
