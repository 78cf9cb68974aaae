package classify

import (
	"math/bits"
	"slices"
)

// A scope is a space and a class.
type scope uint32

func scopeOf(s space, c class) scope { return scope(s)<<16 | scope(c) }

// A leaf gives the flow of one masked key. It fits a cache line, and never changes.
type leaf struct {
	key
	next  *leaf
	scope scope
	flow  uint16
}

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

func (s scope) seed() uint64 { return uint64(s) * root2 }

// salt is the part of a hash that does not depend on the addresses.
func salt(tags, seed uint64) uint64 { return tags*root3 + seed }

// hash4 is hash for a key whose addresses fill one word.
func hash4(addrs, salt uint64) uint64 { return mix(addrs^salt, golden) }

// foldAddrs reduces the addresses to one word. It leaves those of IPv4 as they are.
func foldAddrs(a, b, c, d uint64) uint64 { return a ^ mix(b, root2) ^ mix(c^mix(d, golden), root3) }

func (k *key) hash(s scope) uint64 {
	return hash4(foldAddrs(k.addrs[0], k.addrs[1], k.addrs[2], k.addrs[3]), salt(k.tags, s.seed()))
}

func (l *leaf) is(k *key, s scope) bool {
	a, b := &l.addrs, &k.addrs
	return (a[0]^b[0])|(a[1]^b[1])|(a[2]^b[2])|(a[3]^b[3])|(l.tags^k.tags)|uint64(l.scope^s) == 0
}

func chain(pages []*hashPage, hash uint64) *leaf {
	return pages[hash/bucketsPerPage&uint64(len(pages)-1)].buckets[hash%bucketsPerPage]
}

func (h *hashTable) find(k *key, s scope) *leaf { return chain(h.pages, k.hash(s)).find(k, s) }

// find follows the chain from l.
func (l *leaf) find(k *key, s scope) *leaf {
	for l != nil && !l.is(k, s) {
		l = l.next
	}
	return l
}

// bucket returns a bucket that v may write.
func (h *hashTable) bucket(hash uint64, v version) **leaf {
	if h.version != v {
		h.pages = slices.Clone(h.pages)
		h.version = v
	}
	page := &h.pages[hash/bucketsPerPage&uint64(len(h.pages)-1)]
	if (*page).version != v {
		*page = new(**page)
		(*page).version = v
	}
	return &(*page).buckets[hash%bucketsPerPage]
}

func (h *hashTable) link(l leaf, v version) {
	bucket := h.bucket(l.hash(l.scope), v)
	l.next = *bucket
	*bucket = &l
}

// insert adds a leaf whose key is not there.
func (h *hashTable) insert(l leaf, v version) {
	h.leaves++
	if h.leaves*fewestBucketsPerLeaf > len(h.pages)*bucketsPerPage {
		h.resize(2*len(h.pages), v)
	}
	h.link(l, v)
}

// delete removes a leaf that is there.
func (h *hashTable) delete(k *key, s scope, v version) {
	link := h.bucket(k.hash(s), v)
	for !(*link).is(k, s) {
		*link = new(**link)
		link = &(*link).next
	}
	*link = (*link).next
	h.leaves--
	if len(h.pages) > 1 && h.leaves*mostBucketsPerLeaf < len(h.pages)*bucketsPerPage {
		h.resize(len(h.pages)/2, v)
	}
}

var noLeaves hashPage

func (h *hashTable) resize(pages int, v version) {
	old := h.pages
	h.pages = slices.Repeat([]*hashPage{&noLeaves}, pages)
	h.version = v
	for _, page := range old {
		for _, l := range &page.buckets {
			for ; l != nil; l = l.next {
				h.link(*l, v)
			}
		}
	}
}
