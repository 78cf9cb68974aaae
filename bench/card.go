package main

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/millrace-io/millrace/bench/internal/cache"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5/ring"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/undo"
)

var (
	frameRoom   = backend.FrameRoom(1500)
	frameStride = backend.FrameStride(frameRoom)
)

// A cardMemory is mapped as the driver maps it. The benchmark plays the card.
type cardMemory struct{ mapped undo.Stack }

func (m *cardMemory) keep(r *mem.Region, err error) *mem.Region {
	if err != nil {
		panic(err)
	}
	m.mapped.Push(r.Close)
	return r
}

func (m *cardMemory) frames(n int) *mem.Region {
	return m.keep(mem.MapHuge(mem.System{}, n*frameStride))
}

func (m *cardMemory) pages(size int) uintptr {
	return mem.Addr(m.keep(mem.Map(mem.System{}, size)).Bytes)
}

func (m *cardMemory) ring(size, entry int) ring.Memory {
	return ring.Memory{Entries: m.pages(size * entry), Size: size, Record: m.pages(8)}
}

func (m *cardMemory) close() { _ = m.mapped.Run() }

// A script is all that the model card writes in one lap. Every contender's queue
// is fed from the same one: ours by receiveCard, and the peers' by c/card.h.
type script struct {
	scriptHeader
	packets []scriptPacket
}

// The fields are exported for encoding/binary, and are those of c/card.h.
type scriptHeader struct{ Ring, Stride, Burst, Flows, Cold, Packets uint32 }

type scriptPacket struct {
	slot  [ring.CQESize]byte // of the completion queue
	use   slotUse
	frame []byte
}

type slotUse uint8

const (
	slotCompletion slotUse = iota // the card adds the entry's number and the owner bit
	slotMinis                     // of a compressed block
	slotSkipped                   // the rest of such a block
)

// Offsets and values in a completion (struct mlx5_cqe64).
const (
	cqeTunnelAt, cqeValidAt, cqeHeadersAt = 0, 28, 29
	cqeSizeAt, cqeStampAt, cqeEntryAt     = 44, 48, 60
	cqeOwnerAt                            = 63

	cqeSumsHold, cqeUDPOverIPv4         = 7, 0x28
	cqeReceived, cqeCompressed, cqeNone = 0x20, 0x0c, 0xf0
)

// add appends a frame whose checksums the card has verified.
func (s *script) add(frame []byte, tunnelled bool) {
	p := scriptPacket{frame: frame}
	if tunnelled {
		p.slot[cqeTunnelAt] = 1
	}
	p.slot[cqeValidAt] = cqeSumsHold
	p.slot[cqeHeadersAt] = cqeUDPOverIPv4
	binary.BigEndian.PutUint32(p.slot[cqeSizeAt:], uint32(len(frame)))
	binary.BigEndian.PutUint64(p.slot[cqeStampAt:], uint64(s.Packets))
	p.slot[cqeOwnerAt] = cqeReceived
	s.packets = append(s.packets, p)
	s.Packets++
}

// compress makes a block of each burst: a title, and then arrays of eight sizes in
// the second slot and in every eighth.
func (s *script) compress() {
	const perArray, miniSize, sizeAt = 8, 8, 4
	for block := range slices.Chunk(s.packets, backend.BurstSize) {
		for i := 1; i < len(block); i++ {
			block[i].use = slotSkipped
			clear(block[i].slot[:])
		}
		for i, p := range block {
			array := &block[max(i-i%perArray, 1)]
			array.use = slotMinis
			binary.BigEndian.PutUint32(array.slot[i%perArray*miniSize+sizeAt:], uint32(len(p.frame)))
		}
		binary.BigEndian.PutUint32(block[0].slot[cqeSizeAt:], uint32(len(block)))
		block[0].slot[cqeOwnerAt] |= cqeCompressed
	}
}

// save writes the script for a peer, and returns the file's name.
func (s *script) save(dir string) (string, error) {
	data, err := binary.Append(nil, binary.NativeEndian, s.scriptHeader)
	if err != nil {
		return "", err
	}
	for _, p := range s.packets {
		data = append(data, p.slot[:]...)
		data = binary.NativeEndian.AppendUint32(data, uint32(p.use))
		data = binary.NativeEndian.AppendUint32(data, uint32(len(p.frame)))
		data = append(data, p.frame...)
	}
	name := filepath.Join(dir, "script")
	return name, os.WriteFile(name, data, 0o600)
}

// A receiveCard plays a script into our receive queue, as c/card.h does into a peer's.
type receiveCard struct {
	script   *script
	wq, cq   ring.Memory
	produced uint32
}

func (c *receiveCard) slot(n uint32) *[ring.CQESize]byte {
	return mem.At[[ring.CQESize]byte](c.cq.Entries + uintptr(n&(c.script.Ring-1))*ring.CQESize)
}

func (c *receiveCard) owner(n uint32) byte { return byte(min(n&c.script.Ring, 1)) }

// frame returns the address that entry n was posted with.
func (c *receiveCard) frame(n uint32) uintptr {
	entry := mem.At[[ring.SegmentSize]byte](c.wq.Entries + uintptr(n&(c.script.Ring-1))*ring.SegmentSize)
	return uintptr(binary.BigEndian.Uint64(entry[8:]))
}

// fill writes a lap. With small bursts it holds the owner bytes back.
func (c *receiveCard) fill() {
	s := c.script
	posted := binary.BigEndian.Uint32(mem.Slice[byte](c.wq.Record, 4))
	if uint16(posted-c.produced) < uint16(s.Packets) {
		panic("the receive queue has not posted enough entries for a lap")
	}
	for i := range s.packets {
		p, n := &s.packets[i], c.produced+uint32(i)
		copy(mem.Slice[byte](c.frame(n), len(p.frame)), p.frame)
		e := c.slot(n)
		if p.use != slotSkipped {
			*e = p.slot
		}
		if p.use == slotCompletion {
			binary.BigEndian.PutUint16(e[cqeEntryAt:], uint16(n))
			e[cqeOwnerAt] |= c.owner(n)
		}
		if s.Burst < backend.BurstSize {
			e[cqeOwnerAt] = cqeNone
		}
	}
	if s.Cold != 0 {
		for i := range s.packets {
			n := c.produced + uint32(i)
			cache.Evict(c.frame(n), len(s.packets[i].frame))
			cache.Evict(mem.AddrOf(c.slot(n)), ring.CQESize)
		}
		cache.Wait()
	}
}

// lap fills the queue, untimed, and times a call of poll for each burst. Handing
// over a small burst's owner bytes has to be inside the timing.
func (c *receiveCard) lap(poll func() int) time.Duration {
	c.fill()
	burst, size, end := c.script.Burst, c.script.Ring, c.produced+c.script.Packets
	slots := mem.Slice[[ring.CQESize]byte](c.cq.Entries, int(size))
	start := time.Now()
	for n := c.produced; n != end; n += burst {
		if burst < backend.BurstSize {
			for i := n; i != n+burst; i++ {
				slots[i&(size-1)][cqeOwnerAt] = cqeReceived | byte(min(i&size, 1))
			}
		}
		poll()
	}
	took := time.Since(start)
	c.produced = end
	return took
}
