package udp

import (
	"encoding/binary"
	"hash/fnv"

	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// A roster lists the members that are given exporters. It never changes.
type roster struct {
	seeds   []uint64
	members []uint8 // the place in the pool of each seed's member
}

func seedOf(name string) uint64 {
	h := fnv.New64a()
	h.Write([]byte(name))
	return h.Sum64()
}

// keyOf hashes an exporter's address, in its IPv6 form.
func keyOf(addr [16]byte) uint64 {
	return mix(mix(binary.BigEndian.Uint64(addr[:])) ^ binary.BigEndian.Uint64(addr[8:]))
}

// owner is a rendezvous hash: the highest score wins, so a member that comes or
// goes moves only its own sources. A change here would move them all.
func owner(seeds []uint64, key uint64) (best int) {
	var highest uint64
	for i, seed := range seeds {
		if score := mix(key ^ seed); score > highest {
			best, highest = i, score
		}
	}
	return best
}

// mix is the finalizer of SplitMix64.
func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

const cacheBits = 12

// A chooser divides one tile's batches among a pool. It remembers recent
// exporters, as owner takes time for each member.
type chooser struct {
	roster *roster
	// An entry has a member in its low byte. Above that is an IPv4 address and a set
	// bit, or 55 bits of an IPv6 address's key and a higher set bit.
	cache  [1 << cacheBits]uint64
	shares [maxPool]kind.Selection
	chosen [maxPool]uint8
}

// divide returns the members that have a share. The caller must clear each share.
func (c *chooser) divide(r *roster, descs []packet.Desc, which kind.Selection) []uint8 {
	const golden = 0x9e3779b97f4a7c15 // for Fibonacci hashing
	if r != c.roster {
		c.roster = r
		clear(c.cache[:])
	}
	var chosen uint8
	for ; which != 0; which = which.Rest() {
		d := &descs[which.First()]
		ip := d.Frame + uintptr(d.IPAt)
		exporter := 1<<32 | uint64(binary.BigEndian.Uint32(mem.At[[4]byte](ip + 12)[:]))
		if *mem.At[byte](ip)>>4 != 4 {
			exporter = keyOf(*mem.At[[16]byte](ip + 8))>>8 | 1<<55
		}
		entry := &c.cache[exporter*golden>>(64-cacheBits)]
		if *entry>>8 != exporter {
			*entry = exporter<<8 | uint64(r.members[owner(r.seeds, keyOf(d.Src().Addr().As16()))])
		}
		member := uint8(*entry)
		// This has no branch, which would be mispredicted for one packet in a few.
		share := c.shares[member]
		c.shares[member] = share | which&-which
		c.chosen[chosen] = member
		chosen += uint8((share - 1) &^ share >> 63) // 1 if the share was empty
	}
	return c.chosen[:chosen]
}
