package pcap

import (
	"encoding/binary"

	"github.com/millrace-io/millrace/internal/wire/packet"
)

// pcapngHeader opens each file: a section, and one Ethernet interface.
var pcapngHeader = appendWords(nil,
	0x0a0d0d0a, 28, 0x1a2b3c4d, 1, 0xffffffff, 0xffffffff, 28, // version 1.0, of unknown length
	1, 32, 1, 0, 9|1<<16, 9, 0, 32, // no snap length; if_tsresol says nanoseconds
)

const (
	enhancedPacketBlock = 6
	blockHead           = 28
	blockFrameSizeAt    = 20
)

func appendWords(b []byte, words ...uint32) []byte {
	for _, word := range words {
		b = binary.LittleEndian.AppendUint32(b, word)
	}
	return b
}

// appendBlock appends the block for a frame that is in pieces.
func appendBlock(b []byte, unixNano int64, pieces ...[]byte) []byte {
	var size uint32
	for _, piece := range pieces {
		size += uint32(len(piece))
	}
	var padding [3]byte
	total := blockHead + (size+3)&^3 + 4
	b = appendWords(b, enhancedPacketBlock, total, 0, uint32(unixNano>>32), uint32(unixNano), size, size)
	for _, piece := range pieces {
		b = append(b, piece...)
	}
	return appendWords(append(b, padding[:-size&3]...), total)
}

func frameOf(block []byte) []byte {
	return block[blockHead:][:binary.LittleEndian.Uint32(block[blockFrameSizeAt:])]
}

// appendCarried appends the block for what a tunnel carried. Bare packets get
// the outer frame's MAC addresses, so that a file has one link type.
func appendCarried(b []byte, unixNano int64, d *packet.Desc) []byte {
	var h packet.Headers
	frame := h.Reparse(d)
	if h.Encap == packet.Plain { // its headers have been written over
		return appendBlock(b, unixNano, frame)
	}
	carried := frame[h.CarriedAt:h.Outer.End]
	if h.CarriesEthernet {
		return appendBlock(b, unixNano, carried)
	}
	const protocolAt = 2 // in the headers of GRE and Geneve alike
	var etherType [2]byte
	switch h.Encap {
	case packet.ERSPAN:
		binary.BigEndian.PutUint16(etherType[:], packet.TypeOfIP(carried))
	case packet.Geneve:
		copy(etherType[:], frame[h.Outer.Next+packet.UDPSize+protocolAt:])
	default:
		copy(etherType[:], frame[h.Outer.Next+protocolAt:])
	}
	return appendBlock(b, unixNano, frame[:packet.EthernetSize-2], etherType[:], carried)
}
