package filter

import (
	"math/bits"
	"math/rand/v2"
	"net/netip"

	"github.com/cilium/ebpf/asm"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// The quick path takes unicast UDP, without tags, options or extension headers,
// with no copy and no search of the trie. It leaves every other frame
// undecided, so it need not hold every rule.
//
// IPv4 rules with no source are settled by an array of ports. For the rest, the
// port gives a length of source prefix, and the packet's port and addresses are
// hashed to a slot that must hold their fingerprint. The hash has a secret key and
// 47 bits of it are compared. A packet that matched by chance would count as no_flow.

// Limits on the slots that one rule fills.
const (
	maxQuickPorts        = 4096
	maxQuickFingerprints = 64
	maxQuickAddrs        = 8
)

// A hashKey multiplies the words of the source, those of the destination, and
// last the port and the prefix's length.
type hashKey [9]uint64

func newHashKey() (key hashKey) {
	for i := range key {
		key[i] = rand.Uint64()
	}
	return key
}

// A form is one more than the length of a source prefix, plus formV6.
const formV6 = 64

func formOf(srcBits int, v6 bool) uint32 {
	if v6 {
		return uint32(1 + srcBits + formV6)
	}
	return uint32(1 + srcBits)
}

func (a *arrays) fillSourceMasks() {
	for _, ones := range []netip.Addr{netip.MustParseAddr("255.255.255.255"), netip.MustParseAddr("ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff")} {
		for length := range ones.BitLen() + 1 {
			a.sourceMasks[formOf(length, ones.Is6())] = addrBytes(netip.PrefixFrom(ones, length).Masked().Addr())
		}
	}
}

func (t *table) fingerprintEntry(src, dst netip.Addr, swappedPort uint16, form uint32) entry {
	srcBytes, dstBytes := addrBytes(src), addrBytes(dst)
	hash := t.hashKey[8] * uint64(form<<16|uint32(swappedPort))
	for i := range 4 {
		hash += t.hashKey[i] * uint64(le.Uint32(srcBytes[4*i:]))
		hash += t.hashKey[4+i] * uint64(le.Uint32(dstBytes[4*i:]))
	}
	return entry{slot: &t.arrays.fingerprints[hash>>48].word, word: uint32(hash>>16) | 1}
}

// quickAddr returns an address as the array of ports holds it, if that can take it.
func quickAddr(addr netip.Addr, scope *backend.Scope) (word uint32, ok bool) {
	b := addrBytes(addr)
	return le.Uint32(b[:]), addr.Is4() && packet.MACFor(addr, scope.MAC) == scope.MAC
}

// quickEntries returns the slots that a plain rule fills.
func (t *table) quickEntries(r flow.Rule, scope *backend.Scope) (entries []entry) {
	first, last := r.Ports()
	ports := int(last-first) + 1
	if r.VLAN != 0 || ports > maxQuickPorts {
		return nil
	}
	dsts := scope.Addrs
	word, byPort := uint32(anyLocal), !r.Src.IsValid() && !r.Addr.Is6()
	if dst := backend.Specific(r.Addr); dst.IsValid() {
		if packet.MACFor(dst, scope.MAC) != scope.MAC || scope.IsTagged(dst) {
			return nil
		}
		dsts = []netip.Addr{dst}
		word, _ = quickAddr(dst, scope)
	}
	var hashed []netip.Addr
	for _, dst := range dsts {
		wanted := backend.InFamily(dst.Is6(), r.Addr, r.Src.Addr()) && (dst.Is6() || !byPort) && !dst.IsMulticast()
		if wanted && !scope.IsTagged(dst) && len(hashed) < min(maxQuickAddrs, maxQuickFingerprints/ports) {
			hashed = append(hashed, dst)
		}
	}
	for i := range ports {
		port := bits.ReverseBytes16(first + uint16(i))
		if byPort {
			entries = append(entries, entry{slot: &t.arrays.ports[port].dst, word: word})
		}
		for _, dst := range hashed {
			form, slot := formOf(max(r.Src.Bits(), 0), dst.Is6()), &t.arrays.ports[port].form4
			if dst.Is6() {
				slot = &t.arrays.ports[port].form6
			}
			entries = append(entries, entry{slot: slot, word: form}, t.fingerprintEntry(r.Src.Addr(), dst, port, form))
		}
	}
	return entries
}

// Registers of the quick path.
const (
	data     = asm.R7
	portForm = asm.R8
	dataEnd  = asm.R3 // until the first call
)

const ipAt = packet.EthernetSize

func (p *program) quickPath() {
	const udp4At, udp6At = ipAt + packet.IPv4Size, ipAt + packet.IPv6Size
	slow, v6, hashed := p.newLabel(), p.newLabel(), p.newLabel()
	require := func(at int16, size asm.Size, value int32, otherwise string) {
		p.emit(asm.LoadMem(asm.R1, data, at, size), asm.JNE.Imm(asm.R1, value, otherwise))
	}
	requireLength := func(length int32) {
		p.emit(asm.Mov.Reg(asm.R1, data), asm.Add.Imm(asm.R1, length), asm.JGT.Reg(asm.R1, dataEnd, slow))
	}
	p.emit(asm.LoadMem(data, context, contextData, asm.Word), asm.LoadMem(dataEnd, context, contextDataEnd, asm.Word))
	requireLength(udp4At + packet.UDPSize)
	p.emit(
		asm.Mov.Reg(asm.R1, data), asm.Add.Imm(asm.R1, int32(p.cfg.MaxFrame)), asm.JLT.Reg(asm.R1, dataEnd, slow),
		asm.LoadMem(asm.R1, data, 0, asm.DWord), asm.LSh.Imm(asm.R1, 16), asm.RSh.Imm(asm.R1, 16),
		p.setting(asm.R0, settingsMAC), asm.LoadMem(asm.R0, asm.R0, 0, asm.DWord), asm.JNE.Reg(asm.R1, asm.R0, slow),
	)
	require(12, asm.Half, swapped(packet.TypeIPv4), v6)
	require(ipAt, asm.Byte, 0x45, slow)
	require(ipAt+9, asm.Byte, packet.ProtoUDP, slow)
	p.emit(asm.LoadMem(asm.R1, data, ipAt+6, asm.Half), asm.JSet.Imm(asm.R1, swapped(0x3fff), slow))
	p.takeByPort(udp4At+2, hashed)
	p.place(hashed)
	p.takeByFingerprint(ipAt+12, 1, udp4At+2, slow)

	p.place(v6)
	requireLength(udp6At + packet.UDPSize)
	require(12, asm.Half, swapped(packet.TypeIPv6), slow)
	require(ipAt+6, asm.Byte, packet.ProtoUDP, slow)
	p.emit(asm.LoadMem(asm.R1, data, ipAt, asm.Byte), asm.RSh.Imm(asm.R1, 4), asm.JNE.Imm(asm.R1, 6, slow))
	p.emit(asm.LoadMem(asm.R1, data, udp6At+2, asm.Half))
	p.lookUp(portRows)
	p.emit(asm.LoadMem(portForm, asm.R0, form6At, asm.Word))
	p.takeByFingerprint(ipAt+8, 4, udp6At+2, slow)
	p.place(slow)
}

// takeByPort also loads the form.
func (p *program) takeByPort(portAt int16, otherwise string) {
	compare := p.newLabel()
	p.emit(asm.LoadMem(asm.R1, data, portAt, asm.Half))
	p.lookUp(portRows)
	p.emit(asm.LoadMem(portForm, asm.R0, form4At, asm.Word), asm.LoadMem(asm.R1, asm.R0, dstAt, asm.Word))
	p.emit(asm.JNE.Imm32(asm.R1, int32(anyLocal-1<<32), compare), asm.LoadMem(asm.R1, data, ipAt+19, asm.Byte))
	p.lookUp(localRows)
	p.emit(asm.LoadMem(asm.R1, asm.R0, 0, asm.Word))
	p.place(compare)
	p.emit(asm.JEq.Imm(asm.R1, 0, otherwise), asm.LoadMem(asm.R0, data, ipAt+16, asm.Word), asm.JNE.Reg(asm.R1, asm.R0, otherwise))
	p.redirect()
}

// takeByFingerprint computes what table.fingerprintEntry does. Each address has this many words.
func (p *program) takeByFingerprint(srcAt, words, portAt int16, otherwise string) {
	const hash, sourceMask = asm.R9, asm.R5
	addProduct := func(factor uint64) {
		p.emit(asm.LoadImm(asm.R0, int64(factor), asm.DWord), asm.Mul.Reg(asm.R1, asm.R0), asm.Add.Reg(hash, asm.R1))
	}
	p.emit(asm.JEq.Imm(portForm, 0, otherwise), asm.Mov.Reg(asm.R1, portForm))
	p.lookUp(sourceMaskRows)
	p.emit(asm.Mov.Reg(sourceMask, asm.R0), asm.Mov.Imm(hash, 0))
	p.emit(asm.LSh.Imm(portForm, 16), asm.LoadMem(asm.R1, data, portAt, asm.Half), asm.Or.Reg(asm.R1, portForm))
	addProduct(p.hashKey[8])
	for i := range words {
		p.emit(asm.LoadMem(asm.R1, data, srcAt+4*i, asm.Word), asm.LoadMem(asm.R0, sourceMask, 4*i, asm.Word), asm.And.Reg(asm.R1, asm.R0))
		addProduct(p.hashKey[i])
		p.emit(asm.LoadMem(asm.R1, data, srcAt+4*(words+i), asm.Word))
		addProduct(p.hashKey[4+i])
	}
	p.emit(asm.Mov.Reg(asm.R1, hash), asm.RSh.Imm(asm.R1, 48))
	p.lookUp(fingerprintRows)
	p.emit(asm.LoadMem(asm.R1, asm.R0, 0, asm.Word), asm.RSh.Imm(hash, 16), asm.Or.Imm(hash, 1), asm.JNE.Reg32(asm.R1, hash, otherwise))
	p.redirect()
}
