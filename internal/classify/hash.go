package classify

import (
	"math/bits"
	"slices"
)

// A leaf gives the value of one masked key. It fits a cache line, and never changes.
type leaf struct {
	key
	next  *leaf
	scope scope
	value uint32
	hash  uint32
}

// noLeaf is in every empty bucket, so that a search need not branch on one.
var noLeaf leaf

// flowBits is the value of a flow's leaf. The flow's complement is in the high half,
// so that one OR over a burst gives both the OR and the AND of its flows.
func flowBits(id uint16) uint32 { return uint32(id) | uint32(^id)<<16 }

const (
	bucketsPerPage = 256
	// Most buckets are empty, so that a search seldom mispredicts a second step.
	// The gap between the two bounds keeps resizing rare.
	fewestBucketsPerLeaf = 8
	mostBucketsPerLeaf   = 64
)

type hashPage struct {
	buckets [bucketsPerPage]*leaf
	version version
}

// A hashTable holds the leaves of all scopes. An edit copies only the list of
// pages, one page and the start of one chain.
type hashTable struct {
	pages   []*hashPage // a power of two of them
	leaves  int
	version version // of the list
}

func mix(a, b uint64) uint64 {
	hi, lo := bits.Mul64(a, b)
	return hi ^ lo
}

// Odd numbers with no pattern: the fractions of the golden ratio and of two roots.
const (
	golden = 0x9e3779b97f4a7c15
	root2  = 0x6a09e667f3bcc909
	root3  = 0xbb67ae8584caa73b
)

// salt is the part of a hash that does not depend on the addresses. With no tags,
// it is the scope.
func salt(tags uint64, s scope) uint64 { return tags*root3 + uint64(s) }

// hash4 is the hash of a key whose addresses fill one word.
func hash4(addrs, salt uint64) uint32 { return uint32(mix(addrs^salt, golden)) }

// fold6 reduces IPv6 addresses to one word.
func fold6(a, b, c, d uint64) uint64 { return mix(a^root2, b^root3) + mix(c^golden, d^root2) }

func (k *key) hash(s scope, v6 bool) uint32 {
	addrs := k.addrs[0]
	if v6 {
		addrs = fold6(addrs, k.addrs[1], k.addrs[2], k.addrs[3])
	}
	return hash4(addrs, salt(k.tags, s))
}

func (l *leaf) is(k *key, s scope) bool {
	a, b := &l.addrs, &k.addrs
	return (a[0]^b[0])|(a[1]^b[1])|(a[2]^b[2])|(a[3]^b[3])|(l.tags^k.tags)|uint64(l.scope^s) == 0
}

func chain(pages []*hashPage, hash uint32) *leaf {
	return pages[int(hash/bucketsPerPage)&(len(pages)-1)].buckets[hash%bucketsPerPage]
}

func (h *hashTable) find(k *key, s scope, v6 bool) *leaf {
	return chain(h.pages, k.hash(s, v6)).find(k, s)
}

// find follows the chain from l.
func (l *leaf) find(k *key, s scope) *leaf {
	for l != nil && !l.is(k, s) {
		l = l.next
	}
	return l
}

// find4 is find for IPv4.
func (l *leaf) find4(addrs, tags uint64, s scope) *leaf {
	for l != nil && (l.addrs[0] != addrs || l.scope != s || l.tags != tags) {
		l = l.next
	}
	return l
}

// bucket returns a bucket that v may write.
func (h *hashTable) bucket(hash uint32, v version) **leaf {
	if h.version != v {
		h.pages = slices.Clone(h.pages)
		h.version = v
	}
	page := &h.pages[int(hash/bucketsPerPage)&(len(h.pages)-1)]
	if (*page).version != v {
		*page = new(**page)
		(*page).version = v
	}
	return &(*page).buckets[hash%bucketsPerPage]
}

func (h *hashTable) link(l leaf, v version) {
	bucket := h.bucket(l.hash, v)
	l.next = *bucket
	if l.next == &noLeaf {
		l.next = nil
	}
	*bucket = &l
}

// insert adds a leaf whose key is not there.
func (h *hashTable) insert(k *key, s scope, v6 bool, value uint32, v version) {
	h.leaves++
	if h.leaves*fewestBucketsPerLeaf > len(h.pages)*bucketsPerPage {
		h.resize(2*len(h.pages), v)
	}
	h.link(leaf{key: *k, scope: s, value: value, hash: k.hash(s, v6)}, v)
}

// delete removes a leaf that is there.
func (h *hashTable) delete(k *key, s scope, v6 bool, v version) {
	bucket := h.bucket(k.hash(s, v6), v)
	link := bucket
	for !(*link).is(k, s) {
		*link = new(**link)
		link = &(*link).next
	}
	*link = (*link).next
	if *bucket == nil {
		*bucket = &noLeaf
	}
	h.leaves--
	if len(h.pages) > 1 && h.leaves*mostBucketsPerLeaf < len(h.pages)*bucketsPerPage {
		h.resize(len(h.pages)/2, v)
	}
}

var noLeaves = hashPage{buckets: [bucketsPerPage]*leaf(slices.Repeat([]*leaf{&noLeaf}, bucketsPerPage))}

func newHashTable() hashTable { return hashTable{pages: []*hashPage{&noLeaves}} }

func (h *hashTable) resize(pages int, v version) {
	old := h.pages
	h.pages = slices.Repeat([]*hashPage{&noLeaves}, pages)
	h.version = v
	for _, page := range old {
		for _, l := range &page.buckets {
			for ; l != nil && l != &noLeaf; l = l.next {
				h.link(*l, v)
			}
		}
	}
}
