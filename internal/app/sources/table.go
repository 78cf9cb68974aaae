package sources

import (
	"encoding/binary"
	"math"
	"math/bits"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/millrace-io/millrace/internal/wire/packet"
)

const (
	ways = 8 // entries in a set

	// A source is steady once its packets span this long.
	steadySpan = time.Second
	// After these silences, a source's past no longer protects its entry.
	briefExpiry  = 10 * time.Minute
	steadyExpiry = 7 * 24 * time.Hour
)

// A key is a source of one flow. An IPv4 address is in its mapped form.
type key struct {
	high, low uint64
	flow      uint32
}

// An entry holds no pointer, so the collector never scans a table. It is free
// while it has no packets.
type entry struct {
	key
	Counts
	first, last time.Duration // since the tracker began
}

// worth ranks the entries of a full set; the lowest gives way to a new source. A
// spoofed source is seldom heard twice, and so displaces only its like.
func (e *entry) worth(now time.Duration) uint64 {
	switch steady, silence := e.last-e.first >= steadySpan, now-e.last; {
	case steady && silence < steadyExpiry:
		return protected
	case silence < briefExpiry:
		return e.Packets
	}
	return 0
}

const protected = math.MaxUint64

// A table is one tile's sources, in a set-associative cache of a fixed size.
type table struct {
	mu        sync.Mutex // the tile's own, but for a reader that copies a few sets
	sets      [][ways]entry
	seed      [2]uint64 // so that nobody can choose addresses that share a set
	untracked Counts
	_         [64]byte // keeps the next tile's table off this cache line
}

func newTable(size int) *table {
	return &table{sets: make([][ways]entry, (size+ways-1)/ways), seed: [2]uint64{rand.Uint64(), rand.Uint64()}}
}

func (t *table) addPackets(flow uint32, packets []packet.Desc, now time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for i := range packets {
		d := &packets[i]
		t.add(keyOf(flow, d.Bytes()[d.IPAt:]), uint64(d.PayloadLen), now)
	}
}

// keyOf reads an IP header itself, as the way through netip costs more than the lookup.
func keyOf(flow uint32, ip []byte) key {
	const mapped = 0xffff << 32
	if ip[0]>>4 == 4 {
		return key{0, mapped | uint64(binary.BigEndian.Uint32(ip[12:])), flow}
	}
	return key{binary.BigEndian.Uint64(ip[8:]), binary.BigEndian.Uint64(ip[16:]), flow}
}

func (t *table) add(k key, bytes uint64, now time.Duration) {
	const goldenRatio = 0x9e3779b97f4a7c15
	hash := mix(mix(k.high^t.seed[0], k.low^t.seed[1])^uint64(k.flow), goldenRatio)
	index, _ := bits.Mul64(hash, uint64(len(t.sets)))
	set := &t.sets[index]
	for way := range uint64(ways) {
		e := &set[(hash+way)%ways] // each key has its own first way, so most searches end there
		if e.Packets == 0 {        // entries are never freed, so the key is in no later way
			*e = entry{key: k, first: now}
		}
		if e.low == k.low && e.high == k.high && e.flow == k.flow {
			e.Packets++
			e.Bytes += bytes
			e.last = now
			return
		}
	}
	t.replace(set, entry{k, Counts{1, bytes}, now, now})
}

func mix(a, b uint64) uint64 {
	high, low := bits.Mul64(a, b)
	return high ^ low
}

// replace puts a new source in a full set. The counts of whichever source has no
// place then are untracked.
func (t *table) replace(set *[ways]entry, newcomer entry) {
	victim := &set[0]
	least := victim.worth(newcomer.last)
	for way := 1; way < ways; way++ {
		e := &set[way]
		if worth := e.worth(newcomer.last); worth < least || worth == least && e.last < victim.last {
			victim = e
			least = worth
		}
	}
	if least == protected {
		t.untracked.add(newcomer.Counts)
		return
	}
	t.untracked.add(victim.Counts)
	*victim = newcomer
}

// each calls f with copies of the entries, and returns what is untracked. It holds
// the lock only to copy a few sets, so a slow f does not delay the tile.
func (t *table) each(f func(*entry) error) (Counts, error) {
	var copied [16][ways]entry
	for at := 0; at < len(t.sets); at += len(copied) {
		t.mu.Lock()
		n := copy(copied[:], t.sets[at:])
		t.mu.Unlock()
		for i := range n * ways {
			if e := &copied[i/ways][i%ways]; e.Packets > 0 {
				if err := f(e); err != nil {
					return Counts{}, err
				}
			}
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.untracked, nil
}
