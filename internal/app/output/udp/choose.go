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

// A cachedOwner is an exporter and its member. The zero value matches none.
type cachedOwner struct {
	exporter uint64 // an IPv4 address in the low half of its IPv6 form, or else keyOf with the top bit set
	member   uint8
}

// A chooser divides one tile's batches among a pool. It remembers recent
// exporters, as owner takes time for each member.
type chooser struct {
	roster *roster
	cache  [1 << cacheBits]cachedOwner
	shares [maxPool]kind.Selection
	chosen [maxPool]uint8
}

// divide returns the members that have a share. The caller must clear each share.
func (c *chooser) divide(r *roster, descs []packet.Desc, which kind.Selection) []uint8 {
	const mapped, golden = 0xffff << 32, 0x9e3779b97f4a7c15
	if r != c.roster {
		c.roster = r
		clear(c.cache[:])
	}
	var chosen uint8
	for ; which != 0; which = which.Rest() {
		d := &descs[which.First()]
		ip := d.Frame + uintptr(d.IPAt)
		exporter := mapped | uint64(binary.BigEndian.Uint32(mem.At[[4]byte](ip + 12)[:]))
		if *mem.At[byte](ip)>>4 != 4 {
			exporter = keyOf(*mem.At[[16]byte](ip + 8)) | 1<<63
		}
		entry := &c.cache[exporter*golden>>(64-cacheBits)]
		if entry.exporter != exporter {
			*entry = cachedOwner{exporter, r.members[owner(r.seeds, keyOf(d.Src().Addr().As16()))]}
		}
		// This has no branch, which would be mispredicted for one packet in a few.
		share := c.shares[entry.member]
		c.shares[entry.member] = share | which&-which
		c.chosen[chosen] = entry.member
		chosen += uint8((share - 1) &^ share >> 63) // 1 if the share was empty
	}
	return c.chosen[:chosen]
}
