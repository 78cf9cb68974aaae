package filter

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
	"net/netip"
	"sync/atomic"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

var le = binary.LittleEndian

// A plan is what the maps should hold.
type plan struct {
	scope   *backend.Scope
	entries map[key]uint32
	shapes  [numKinds]uint32
	local   [256]uint32
	ports   map[uint16]uint32
}

func newPlan(rules []flow.Rule, scope *backend.Scope) *plan {
	p := &plan{scope: scope, entries: make(map[key]uint32, 2*len(rules)), ports: make(map[uint16]uint32, len(rules))}
	for _, addr := range scope.Addrs {
		p.addHost(addr, hostLocal|hostHasSocket)
		if word, ok := p.quickAddr(addr); ok {
			p.local[word>>24] = word
		}
	}
	for _, r := range rules {
		r.VLAN = max(r.VLAN, scope.VLAN)
		p.addRule(r)
		p.addQuick(r)
	}
	return p
}

func addrBytes(a netip.Addr) (b [16]byte) {
	if a.Is4() {
		*(*[4]byte)(b[:]) = a.As4()
		return b
	}
	return a.As16()
}

func macWord(mac [6]byte) uint64 { return uint64(le.Uint32(mac[:])) | uint64(le.Uint16(mac[4:]))<<32 }

func (p *plan) addHost(addr netip.Addr, value uint32) {
	mac := macWord(packet.MACFor(addr, p.scope.MAC))
	k := key{bits: bitsBeforeSrc, kind: kindHost, dst: addrBytes(addr), port: uint16(mac), vlan: uint16(mac >> 16), tunnelKey: uint32(mac >> 32)}
	if addr.Is6() {
		k.v6 = 1
	}
	p.entries[k] |= value
}

func (p *plan) addRule(r flow.Rule) {
	dst := backend.Specific(r.Addr)
	k := key{
		bits: uint32(bitsBeforeSrc + max(r.Src.Bits(), 0)), kind: kindOf(r),
		port: r.Port, vlan: r.VLAN, tunnelKey: r.Key, dst: addrBytes(dst), src: addrBytes(r.Src.Addr()),
	}
	for i, named := range [...]bool{r.VLAN != 0, r.HasKey, r.Port != 0, dst.IsValid()} {
		if named {
			k.shape |= byVLAN << i
		}
	}
	p.shapes[k.kind] |= 1 << k.shape
	for k.v6 = 0; k.v6 <= 1; k.v6++ {
		if backend.InFamily(k.v6 == 1, r.Addr, r.Src.Addr()) {
			p.entries[k] = 0
		}
	}
	if r.Tunnel != flow.NoTunnel || !dst.IsValid() {
		return
	}
	if packet.MACFor(dst, p.scope.MAC) != p.scope.MAC {
		p.addHost(dst, hostHasSocket) // a group, which the flow's socket has joined
	} else {
		p.addHost(dst, hostNamed)
	}
}

func (p *plan) quickAddr(addr netip.Addr) (word uint32, ok bool) {
	b := addrBytes(addr)
	return le.Uint32(b[:]), addr.Is4() && packet.MACFor(addr, p.scope.MAC) == p.scope.MAC
}

func (p *plan) addQuick(r flow.Rule) {
	if r.Tunnel != flow.NoTunnel || r.AnyPort || r.VLAN != 0 || r.Src.IsValid() || r.Addr.Is6() {
		return
	}
	if !backend.Specific(r.Addr).IsValid() {
		p.ports[bits.ReverseBytes16(r.Port)] = anyLocal
	} else if word, ok := p.quickAddr(r.Addr); ok {
		p.ports[bits.ReverseBytes16(r.Port)] = word
	}
}

// Steer makes the program take the traffic of these rules and no other. Entries
// that stay are not touched, so their flows lose nothing. After an error it
// takes what it took before.
func (f *Filter) Steer(rules []flow.Rule, scope *backend.Scope) error {
	p := newPlan(rules, scope)
	if err := f.add(p.entries); err != nil {
		return err
	}
	f.publish(p)
	for k := range f.entries {
		// An entry that will not go takes too much, which classify then
		// counts. It stays on the books for the next call.
		if _, ok := p.entries[k]; !ok && f.remove(k) == nil {
			delete(f.entries, k)
		}
	}
	return nil
}

func (f *Filter) put(k key, value uint32) error { return f.trie.Put(mem.BytesOf(&k), value) }

func (f *Filter) remove(k key) error { return f.trie.Delete(mem.BytesOf(&k)) }

// add writes the entries that are new or changed, or none of them.
func (f *Filter) add(entries map[key]uint32) error {
	var written []key
	for k, value := range entries {
		if old, ok := f.entries[k]; ok && old == value {
			continue
		}
		if err := f.put(k, value); err != nil {
			return errors.Join(fmt.Errorf("writing %d rules and addresses to a BPF map that holds %d: %w", len(entries), maxEntries, err), f.restore(written))
		}
		written = append(written, k)
	}
	for _, k := range written {
		f.entries[k] = entries[k]
	}
	return nil
}

// restore removes before it rewrites, because a full trie may refuse any write.
func (f *Filter) restore(written []key) error {
	var errs []error
	for _, k := range written {
		if _, ok := f.entries[k]; !ok {
			errs = append(errs, f.remove(k))
		}
	}
	for _, k := range written {
		if old, ok := f.entries[k]; ok {
			errs = append(errs, f.put(k, old))
		}
	}
	return errors.Join(errs...)
}

func (f *Filter) publish(p *plan) {
	s := f.settings
	var promiscuous uint32
	if p.scope.Promiscuous {
		promiscuous = hostLocal
	}
	atomic.StoreUint32(&s.promiscuous, promiscuous)
	atomic.StoreUint64(&s.mac, macWord(p.scope.MAC))
	for kind, inUse := range p.shapes {
		atomic.StoreUint32(&s.shapes[kind], inUse)
	}
	for i, addr := range p.local {
		atomic.StoreUint32(&s.local[i], addr)
	}
	for port := range f.quickPorts {
		atomic.StoreUint32(&s.ports[port], p.ports[port])
	}
	for port, addr := range p.ports {
		atomic.StoreUint32(&s.ports[port], addr)
	}
	f.quickPorts = p.ports
}
