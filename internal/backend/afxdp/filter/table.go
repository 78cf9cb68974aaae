package filter

import (
	"fmt"
	"sync/atomic"

	"github.com/cilium/ebpf"

	"github.com/millrace-io/millrace/internal/hw/mem"
)

// A table is the maps that hold the rules. It implements [backend.SteeringTable].
type table struct {
	trie     *ebpf.Map
	settings *settings
	arrays   *arrays
	hashKey  hashKey

	roles    map[key]hostRole
	maskKeys [numKinds][numMasks]int // how many keys of each are in the trie
	// words holds the values that each slot may have. A slot has room for one. The
	// packets of the others go by the trie or, for a tunnel's port, by its socket.
	words map[*uint32]map[uint32]bool
}

func (t *table) Insert(e entry) error {
	switch {
	case e.slot != nil:
		if t.words[e.slot] == nil {
			t.words[e.slot] = map[uint32]bool{}
		}
		t.words[e.slot][e.word] = true
		t.fillSlot(e.slot)
		return nil
	case e.role != 0:
		return t.setRoles(e.key, t.roles[e.key]|e.role)
	}
	if err := t.put(e.key, 0); err != nil {
		return err
	}
	t.countKey(e.key, 1)
	return nil
}

func (t *table) Delete(e entry) error {
	switch {
	case e.slot != nil:
		delete(t.words[e.slot], e.word)
		if len(t.words[e.slot]) == 0 {
			delete(t.words, e.slot)
		}
		t.fillSlot(e.slot)
		return nil
	case e.role != 0:
		return t.setRoles(e.key, t.roles[e.key]&^e.role)
	}
	if err := t.remove(e.key); err != nil {
		return err
	}
	t.countKey(e.key, -1)
	return nil
}

// fillSlot prefers anyLocal, then the value that the slot has, then any other.
func (t *table) fillSlot(slot *uint32) {
	words := t.words[slot]
	var word uint32
	switch {
	case words[anyLocal]:
		word = anyLocal
	case words[atomic.LoadUint32(slot)]:
		return
	default:
		for word = range words {
			break
		}
	}
	atomic.StoreUint32(slot, word)
}

func (t *table) setRoles(k key, roles hostRole) error {
	if roles == 0 {
		err := t.remove(k)
		if err == nil {
			delete(t.roles, k)
		}
		return err
	}
	err := t.put(k, roles.value())
	if err == nil {
		t.roles[k] = roles
	}
	return err
}

// countKey has the program search for a mask only while the trie has a key of it.
func (t *table) countKey(k key, change int) {
	k.mask &^= isV6
	t.maskKeys[k.kind][k.mask] += change
	inUse := &t.settings.masks[k.kind]
	if t.maskKeys[k.kind][k.mask] > 0 {
		atomic.OrUint32(inUse, 1<<k.mask)
	} else {
		atomic.AndUint32(inUse, ^uint32(1<<k.mask))
	}
}

func (t *table) put(k key, value uint32) error {
	if err := t.trie.Put(mem.BytesOf(&k), value); err != nil {
		return fmt.Errorf("writing to the BPF map of rules and addresses, which holds %d: %w", maxEntries, err)
	}
	return nil
}

func (t *table) remove(k key) error {
	if err := t.trie.Delete(mem.BytesOf(&k)); err != nil {
		return fmt.Errorf("deleting from the BPF map of rules and addresses: %w", err)
	}
	return nil
}
