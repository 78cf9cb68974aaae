package pcap

import (
	"cmp"
	"encoding/binary"

	"github.com/millrace-io/millrace/internal/app/output/queue"
	"github.com/millrace-io/millrace/internal/datapath/loop"
	"github.com/millrace-io/millrace/internal/wire/header"
	"github.com/millrace-io/millrace/internal/wire/packet"
	"github.com/millrace-io/millrace/tile"
)

// An Encoder builds a block for each packet, on a tile. Checksums wait for Finish.
type Encoder struct {
	// Decap keeps only what a tunnel carried.
	Decap   bool
	snaplen int // 0 for whole frames
}

// A Note says what Finish must do to a block's frame.
type Note uint8

const (
	asItIs Note = iota
	madeUp
	maybeUnfinished
)

// Encode implements queue.Writer.
func (e *Encoder) Encode(c *queue.Chunk[Note], b *tile.Batch, i int, _ *string) queue.Reason {
	e.EncodeWithComment(c, b, i, "")
	return queue.Sent
}

// EncodeWithComment takes a comment of up to 20 bytes, which queue.MaxFraming allows for.
func (e *Encoder) EncodeWithComment(c *queue.Chunk[Note], b *tile.Batch, i int, comment string) {
	d := &queue.Descs(b)[i]
	note, snaplen := noteFor(d), cmp.Or(e.snaplen, maxSnaplen)
	var f frame
	switch {
	case note == madeUp: // datagrams that were coalesced share their headers
		f.head = d.Head()
		f.tail = d.Tail()
	case e.Decap && d.Encap != packet.Plain:
		f = carriedBy(d)
	default:
		f.tail = d.Bytes()
	}
	if f.size() > snaplen { // no checksum can be worked out, or checked
		if note == madeUp {
			var room [header.Received6Size + packet.TagSize]byte
			f.head = room[:copy(room[:], f.head)]
			header.ResizeReceived(f.head, int(d.PayloadLen))
		}
		note = asItIs
	}
	c.Data = appendBlock(c.Data, (*loop.Batch)(b).UnixNano(d), &f, snaplen, comment)
	c.EndRecord(note)
}

// noteFor spares Finish the summing of most payloads. A sender that leaves the
// checksum to its card puts the pseudo-header's sum in its place.
func noteFor(d *packet.Desc) Note {
	switch {
	case d.Encap != packet.Plain:
		return maybeUnfinished
	case d.UDPAt == 0: // a frame that was refused
		return asItIs
	case d.Flags&packet.ViaKernel != 0:
		return madeUp
	}
	head := d.Head()
	ip, udp := head[d.IPAt:], head[d.UDPAt:]
	var addresses uint64
	switch {
	case ip[0]>>4 == 4:
		addresses = uint64(le.Uint32(ip[12:])) + uint64(le.Uint32(ip[16:]))
	case d.UDPAt-d.IPAt == packet.IPv6Size:
		addresses = packet.SumOf(packet.Fold(packet.Sum(ip[8:packet.IPv6Size], 0)))
	default: // a routing header may hold the destination
		return maybeUnfinished
	}
	pseudo := addresses + packet.SumOf(packet.ProtoUDP) + uint64(le.Uint16(udp[4:]))
	if binary.BigEndian.Uint16(udp[6:]) == packet.Fold(pseudo) {
		return maybeUnfinished
	}
	return asItIs
}

// Finish gives a chunk's frames the checksums that they would have had on a wire.
func Finish(c *queue.Chunk[Note]) {
	for i, note := range c.Notes {
		switch note {
		case madeUp:
			header.CompleteReceived(FrameOf(c.Bytes(i, i+1)))
		case maybeUnfinished:
			header.FinishChecksum(FrameOf(c.Bytes(i, i+1)))
		}
	}
}
