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

// sourceKey is keyOf for a packet's source.
func sourceKey(d *packet.Desc) uint64 {
	ip := d.Frame + uintptr(d.IPAt)
	if *mem.At[byte](ip)>>4 == 4 {
		const mapped = 0xffff << 32 // and mix(0) is 0
		return mix(mapped | uint64(binary.BigEndian.Uint32(mem.At[[4]byte](ip + 12)[:])))
	}
	return keyOf(*mem.At[[16]byte](ip + 8))
}

const cachedOwners = 4096

// A chooser divides one tile's batches among a pool. It remembers recent
// exporters, as owner takes time for each member.
type chooser struct {
	roster *roster
	// An entry is a key, with the member in its low byte and a set bit above that.
	// The key's low bits are the entry's place, so none is lost.
	cache  [cachedOwners]uint64
	shares [maxPool]kind.Selection
	chosen [maxPool]uint8
}

// divide returns the members that have a share. The caller must clear each share.
func (c *chooser) divide(r *roster, descs []packet.Desc, which kind.Selection) []uint8 {
	if r != c.roster {
		c.roster = r
		clear(c.cache[:])
	}
	var chosen uint8
	for ; which != 0; which = which.Rest() {
		key := sourceKey(&descs[which.First()])
		entry := &c.cache[key%cachedOwners]
		if tag := key>>8 | 1; *entry>>8 != tag {
			*entry = tag<<8 | uint64(r.members[owner(r.seeds, key)])
		}
		member := uint8(*entry)
		c.chosen[chosen] = member
		if c.shares[member] == 0 {
			chosen++
		}
		c.shares[member] |= which & -which
	}
	return c.chosen[:chosen]
}
