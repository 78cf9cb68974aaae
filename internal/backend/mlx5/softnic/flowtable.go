package softnic

import "slices"

// A flowTable finds the entry for a frame. As in the card, entries of one
// priority and one mask form a group, and each group is a hash table. So no
// operation depends on the number of entries.
type flowTable struct {
	entries map[entryID]*flowEntry
	groups  []*flowGroup // by priority
}

type pattern struct{ value, mask key }

// An entryID is what makes two rules equal to the kernel.
type entryID struct {
	pattern
	priority uint16
}

// A flowEntry is a match in the card's table. Equal rules share one.
type flowEntry struct {
	id           entryID
	group        *flowGroup
	value        key
	tag          uint32
	rules        []*flowRule
	destinations []*rssQP
	exempt       bool         // its frames go to the kernel
	counter      *flowCounter // or nil
}

type flowGroup struct {
	priority uint16
	mask     key
	words    []int // the offsets of the mask's 8-byte words that are not zero
	buckets  map[uint64][]*flowEntry
}

func (g *flowGroup) masked(k *key, at int) uint64 {
	return native.Uint64(k[at:]) & native.Uint64(g.mask[at:])
}

func (g *flowGroup) hash(k *key) (h uint64) {
	const golden = 0x9e3779b97f4a7c15
	for _, at := range g.words {
		h = (h ^ h>>32 ^ g.masked(k, at)) * golden
	}
	return h
}

func (g *flowGroup) equal(k, value *key) bool {
	for _, at := range g.words {
		if g.masked(k, at) != native.Uint64(value[at:]) {
			return false
		}
	}
	return true
}

func (t *flowTable) match(k *key) *flowEntry {
	for _, g := range t.groups {
		for _, e := range g.buckets[g.hash(k)] {
			if g.equal(k, &e.value) {
				return e
			}
		}
	}
	return nil
}

// groupFor finds a group, or adds it after the others of its priority.
func (t *flowTable) groupFor(priority uint16, mask *key) *flowGroup {
	after := 0
	for i, g := range t.groups {
		if g.priority == priority && g.mask == *mask {
			return g
		}
		if g.priority <= priority {
			after = i + 1
		}
	}
	g := &flowGroup{priority: priority, mask: *mask, buckets: map[uint64][]*flowEntry{}}
	for at := 0; at < len(mask); at += 8 {
		if native.Uint64(mask[at:]) != 0 {
			g.words = append(g.words, at)
		}
	}
	t.groups = slices.Insert(t.groups, after, g)
	return g
}

func (t *flowTable) insert(id entryID, p pattern, tag uint32) *flowEntry {
	g := t.groupFor(id.priority, &p.mask)
	e := &flowEntry{id: id, group: g, value: p.value, tag: tag}
	hash := g.hash(&e.value)
	g.buckets[hash] = append(g.buckets[hash], e)
	t.entries[id] = e
	return e
}

func (t *flowTable) remove(e *flowEntry) {
	g := e.group
	hash := g.hash(&e.value)
	g.buckets[hash] = without(g.buckets[hash], e)
	if len(g.buckets[hash]) == 0 {
		delete(g.buckets, hash)
	}
	if len(g.buckets) == 0 {
		t.groups = without(t.groups, g)
	}
	delete(t.entries, e.id)
}
