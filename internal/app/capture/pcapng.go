package capture

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/gopacket/gopacket/layers"
)

// maxInterfaces bounds the memory that one section of a pcapng file can take.
const maxInterfaces = 1 << 16

const (
	sectionBlock        = 0x0a0d0d0a
	interfaceBlock      = 1
	obsoletePacketBlock = 2
	simplePacketBlock   = 3
	enhancedPacketBlock = 6

	blockFraming = 12 // the type, and the length at either end

	optionEnd            = 0
	optionTimeResolution = 9
	optionTimeOffset     = 14
)

// fixedSize returns the size of a block's fixed fields, or 0 for a block that is skipped.
func fixedSize(blockType uint32) int {
	switch blockType {
	case sectionBlock:
		return 16
	case interfaceBlock:
		return 8
	case simplePacketBlock:
		return 4
	case obsoletePacketBlock, enhancedPacketBlock:
		return 20
	}
	return 0
}

// A pcapngFile reads pcapng. Package pcapgo rounds times, and sets no limit on memory.
type pcapngFile struct {
	in         *bufio.Reader
	order      binary.ByteOrder
	interfaces []pcapngInterface
	latest     time.Time // stands in for the time that a simple packet block lacks
	word       [8]byte
	body       []byte
}

type pcapngInterface struct {
	link       layers.LinkType
	snapLength uint32
	clock      clock
}

func newPcapng(in *bufio.Reader) (*Reader, error) {
	f := &pcapngFile{in: in, order: binary.LittleEndian, latest: time.Unix(0, 0)}
	_, body, err := f.readBlock()
	if err == nil {
		err = f.startSection(body)
	}
	if err != nil {
		return nil, fmt.Errorf("reading the pcapng header: %w", cutOr(err))
	}
	return &Reader{read: f.read}, nil
}

func (f *pcapngFile) read() (record, error) {
	for {
		blockType, body, err := f.readBlock()
		if err != nil {
			return record{}, err
		}
		switch blockType {
		case sectionBlock:
			err = f.startSection(body)
		case interfaceBlock:
			err = f.addInterface(body)
		case simplePacketBlock:
			return f.simplePacket(body)
		case obsoletePacketBlock:
			return f.timedPacket(uint32(f.order.Uint16(body)), body)
		case enhancedPacketBlock:
			return f.timedPacket(f.order.Uint32(body), body)
		}
		if err != nil {
			return record{}, err
		}
	}
}

// readBlock returns a body that holds at least the block's fixed fields. The error
// is io.EOF only between blocks.
func (f *pcapngFile) readBlock() (blockType uint32, body []byte, err error) {
	if _, err := io.ReadFull(f.in, f.word[:]); err != nil {
		return 0, nil, err
	}
	blockType = f.order.Uint32(f.word[:]) // a section's reads the same in both orders
	if blockType == sectionBlock {
		if err := f.detectOrder(); err != nil {
			return 0, nil, err
		}
	}
	length := padded(f.order.Uint32(f.word[4:])) // old writers left the padding out of the length
	size := length - blockFraming
	switch fixed := fixedSize(blockType); {
	case size < int64(fixed):
		return 0, nil, damaged("a block of type %d has only %d bytes", blockType, length)
	case fixed == 0:
		_, err = io.CopyN(io.Discard, f.in, size)
	case size > maxRecord:
		return 0, nil, tooLarge(length)
	default:
		f.body = slices.Grow(f.body[:0], int(size))[:size]
		body = f.body
		_, err = io.ReadFull(f.in, body)
	}
	if err != nil {
		return 0, nil, cutOr(err)
	}
	if _, err := io.ReadFull(f.in, f.word[:4]); err != nil {
		return 0, nil, cutOr(err)
	}
	if again := padded(f.order.Uint32(f.word[:])); again != length {
		return 0, nil, damaged("a block begins with the length %d, and ends with %d", length, again)
	}
	return blockType, body, nil
}

func padded(size uint32) int64 { return (int64(size) + 3) &^ 3 }

func (f *pcapngFile) detectOrder() error {
	magic, err := f.in.Peek(4)
	if err != nil {
		return cutOr(err)
	}
	switch string(magic) {
	case "\x1a\x2b\x3c\x4d":
		f.order = binary.BigEndian
	case "\x4d\x3c\x2b\x1a":
		f.order = binary.LittleEndian
	default:
		return damaged("a section has no byte-order mark")
	}
	return nil
}

func (f *pcapngFile) startSection(body []byte) error {
	major, minor := f.order.Uint16(body[4:]), f.order.Uint16(body[6:])
	if major != 1 || minor != 0 && minor != 2 { // some writers call the same format 1.2
		return fmt.Errorf("pcapng version %d.%d is not supported; save the capture as pcapng 1.0 or as pcap", major, minor)
	}
	f.interfaces = f.interfaces[:0]
	return nil
}

func (f *pcapngFile) addInterface(body []byte) error {
	if len(f.interfaces) == maxInterfaces {
		return fmt.Errorf("a section has over %d interfaces, which is the limit", maxInterfaces)
	}
	added := pcapngInterface{
		link:       layers.LinkType(f.order.Uint16(body)),
		snapLength: f.order.Uint32(body[4:]),
		clock:      clock{resolution: microseconds},
	}
	for options := body[8:]; len(options) >= 4; {
		code, size := f.order.Uint16(options), uint32(f.order.Uint16(options[2:]))
		if code == optionEnd {
			break
		}
		value := options[4:]
		switch {
		case padded(size) > int64(len(value)):
			return damaged("an interface's option is longer than its block")
		case code == optionTimeResolution && size == 1:
			added.clock.resolution = value[0]
		case code == optionTimeOffset && size == 8:
			added.clock.offset = int64(f.order.Uint64(value))
		case code == optionTimeResolution, code == optionTimeOffset:
			return damaged("an interface's time option has %d bytes", size)
		}
		options = value[padded(size):]
	}
	f.interfaces = append(f.interfaces, added)
	return nil
}

func (f *pcapngFile) simplePacket(body []byte) (record, error) {
	size := f.order.Uint32(body)
	if len(f.interfaces) > 0 && f.interfaces[0].snapLength > 0 {
		size = min(size, f.interfaces[0].snapLength)
	}
	return f.packet(0, size, body[4:])
}

func (f *pcapngFile) timedPacket(index uint32, body []byte) (record, error) {
	rec, err := f.packet(index, f.order.Uint32(body[12:]), body[20:])
	if err != nil {
		return rec, err
	}
	ticks := uint64(f.order.Uint32(body[4:]))<<32 | uint64(f.order.Uint32(body[8:]))
	at, ok := f.interfaces[index].clock.time(ticks)
	if !ok {
		return rec, errors.New("a packet's time is outside the years 1970 to 2262; editcap -t shifts it")
	}
	rec.at = at
	f.latest = at
	return rec, nil
}

func (f *pcapngFile) packet(index, size uint32, data []byte) (record, error) {
	if int64(index) >= int64(len(f.interfaces)) {
		return record{}, damaged("a packet is from interface %d, which is not described", index)
	}
	if int64(size) > int64(len(data)) {
		return record{}, damaged("a packet of %d bytes is longer than its block", size)
	}
	return record{data: data[:size], at: f.latest, link: f.interfaces[index].link, order: f.order}, nil
}
