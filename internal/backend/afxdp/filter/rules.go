package filter

import (
	"encoding/binary"
	"math/bits"
	"net/netip"
	"sync/atomic"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

var le = binary.LittleEndian

// An entry is a key of the trie or, if slot is set, a value for a word of the
// mapped arrays.
type entry struct {
	key  key
	role hostRole // of a kindHost key

	slot *uint32
	word uint32
}

// A hostRole is a reason for a kindHost key. One key can have several.
type hostRole uint8

const (
	roleLocal  hostRole = 1 << iota // an address of this host
	roleGroup                       // a group, which the flow's socket has joined
	roleNamed                       // any other address that a rule names
	roleTagged                      // an address that this host has only on VLANs
)

func (roles hostRole) value() (value uint32) {
	if roles&roleLocal != 0 {
		value |= hostLocal | hostHasSocket
	}
	if roles&roleGroup != 0 {
		value |= hostHasSocket
	}
	if roles&roleNamed != 0 {
		value |= hostNamed
	}
	if roles&roleTagged != 0 {
		value |= hostTagged
	}
	return value
}

// SetScope says which frames are meant for this host; see [backend.Steering].
func (f *Filter) SetScope(scope *backend.Scope) error {
	err := f.steering.SetScope(scope)
	if inForce := f.steering.Scope(); inForce != nil {
		var promiscuous uint32
		if inForce.Promiscuous {
			promiscuous = hostLocal
		}
		atomic.StoreUint32(&f.settings.promiscuous, promiscuous)
		atomic.StoreUint64(&f.settings.mac, macWord(inForce.MAC))
	}
	return err
}

// Add takes the traffic of all the rules, or of none.
func (f *Filter) Add(rules []flow.Rule) error { return f.steering.Add(rules) }

// Remove undoes Add.
func (f *Filter) Remove(rules []flow.Rule) error { return f.steering.Remove(rules) }

func addrBytes(a netip.Addr) (b [16]byte) {
	if a.Is4() {
		*(*[4]byte)(b[:]) = a.As4()
		return b
	}
	return a.As16()
}

func macWord(mac [6]byte) uint64 { return uint64(le.Uint32(mac[:])) | uint64(le.Uint16(mac[4:]))<<32 }

func hostEntry(addr netip.Addr, role hostRole, scope *backend.Scope) entry {
	mac := macWord(packet.MACFor(addr, scope.MAC))
	k := key{bits: bitsBeforeSrc, kind: kindHost, dst: addrBytes(addr), port: uint16(mac), vlan: uint16(mac >> 16), tunnelKey: uint32(mac >> 32)}
	if addr.Is6() {
		k.mask = isV6
	}
	return entry{key: k, role: role}
}

func (t *table) ScopeEntries(scope *backend.Scope) (entries []entry) {
	for _, addr := range scope.Addrs {
		entries = append(entries, hostEntry(addr, roleLocal, scope))
		if scope.IsTagged(addr) {
			entries = append(entries, hostEntry(addr, roleTagged, scope))
		} else if word, ok := quickAddr(addr, scope); ok {
			entries = append(entries, entry{slot: &t.arrays.local[word>>24].word, word: word})
		}
	}
	return entries
}

func (t *table) RuleEntries(r flow.Rule, scope *backend.Scope) (entries []entry) {
	r.VLAN = max(r.VLAN, scope.VLAN)
	dst := backend.Specific(r.Addr)
	k := key{
		bits: uint32(bitsBeforeSrc + max(r.Src.Bits(), 0)), kind: kindOf(r),
		outerPort: r.TunnelPort(), vlan: r.VLAN, tunnelKey: r.Key, dst: addrBytes(dst), src: addrBytes(r.Src.Addr()),
	}
	if r.VLAN != 0 {
		k.mask |= byVLAN
	}
	if r.HasKey {
		k.mask |= byKey
	}
	if dst.IsValid() {
		k.mask |= byDst
	}
	if backend.InFamily(false, r.Addr, r.Src.Addr()) {
		entries = appendPorts(entries, k, r)
	}
	if backend.InFamily(true, r.Addr, r.Src.Addr()) {
		k.mask |= isV6
		entries = appendPorts(entries, k, r)
	}
	if k.outerPort != 0 {
		entries = append(entries, entry{slot: &t.arrays.ports[bits.ReverseBytes16(k.outerPort)].tunnel, word: uint32(r.Tunnel)})
	}
	if r.Tunnel != flow.NoTunnel {
		return entries
	}
	if dst.IsValid() {
		role := roleNamed
		if packet.MACFor(dst, scope.MAC) != scope.MAC {
			role = roleGroup
		}
		entries = append(entries, hostEntry(dst, role, scope))
	}
	return append(entries, t.quickEntries(r, scope)...)
}

// appendPorts appends k for each port or block of ports that a rule takes.
func appendPorts(entries []entry, k key, r flow.Rule) []entry {
	if r.Port == 0 {
		return append(entries, entry{key: k})
	}
	first, last := r.Ports()
	for port := int(first); port <= int(last); {
		e, field, step := entry{key: k}, byPort, 1
		if port%blockSize == 0 && port+blockSize-1 <= int(last) {
			field, step = byBlock, blockSize
		}
		e.key.port = uint16(port)
		e.key.mask |= field
		entries = append(entries, e)
		port += step
	}
	return entries
}
