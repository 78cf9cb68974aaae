package filter

import (
	"github.com/cilium/ebpf/asm"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// This file follows package packet's parser, but ignores lengths and checksums:
// a flow's damaged packets are taken, so that they are counted. Each step
// advances offset past a header, and leaves the type of what follows in next.

// Limits on the first Ethernet header and each IPv6 header. A frame beyond them is passed.
const (
	maxTags       = 2
	maxExtensions = 8
)

const (
	typeOldQinQ = 0x9100
	protoAuth   = 51
)

func (b *builder) ethernet() {
	done := b.newLabel()
	b.read(packet.EthernetSize, pass)
	b.emit(get(asm.R1, header, asm.DWord), asm.LSh.Imm(asm.R1, 16), asm.RSh.Imm(asm.R1, 16), put(frameMAC, asm.R1))
	b.field16(next, 12)
	b.emit(asm.Add.Imm(offset, packet.EthernetSize))
	for i := range maxTags {
		tagged := b.newLabel()
		b.emit(asm.JEq.Imm(next, packet.TypeVLAN, tagged), asm.JEq.Imm(next, packet.TypeQinQ, tagged), asm.JNE.Imm(next, typeOldQinQ, done))
		b.place(tagged)
		b.read(packet.TagSize, pass)
		if i == 0 {
			b.field16(asm.R1, 0)
			b.emit(asm.And.Imm(asm.R1, 0xfff), put(frameVLAN, asm.R1))
		}
		b.field16(next, 2)
		b.emit(asm.Add.Imm(offset, packet.TagSize))
	}
	b.place(done)
}

// ip notes the packet's family and addresses, and passes fragments.
func (b *builder) ip() {
	done := b.newLabel()
	b.unless(next, asm.JNE, packet.TypeIPv4, func() {
		b.ip4()
		b.emit(asm.Ja.Label(done))
	})
	b.emit(asm.JNE.Imm(next, packet.TypeIPv6, pass))
	b.read(packet.IPv6Size, pass)
	b.emit(get(asm.R1, header, asm.Byte), asm.RSh.Imm(asm.R1, 4), asm.JNE.Imm(asm.R1, 6, pass))
	b.set(frameV6, int32(isV6))
	b.moveAddr(keySrc, header+8)
	b.moveAddr(frameDst, header+24)
	b.emit(get(next, header+6, asm.Byte), asm.Add.Imm(offset, packet.IPv6Size))
	for range maxExtensions {
		b.extension(done)
	}
	b.place(done)
}

func (b *builder) ip4() {
	b.read(packet.IPv4Size, pass)
	b.field16(asm.R1, 6)
	b.emit(
		asm.JSet.Imm(asm.R1, 0x3fff, pass),
		get(asm.R1, header, asm.Byte), asm.JLT.Imm(asm.R1, 0x45, pass), asm.JGT.Imm(asm.R1, 0x4f, pass),
		asm.And.Imm(asm.R1, 0xf), asm.LSh.Imm(asm.R1, 2), asm.Add.Reg(offset, asm.R1),
		get(next, header+9, asm.Byte),
		get(asm.R1, header+12, asm.Word), put(keySrc, asm.R1),
		get(asm.R1, header+16, asm.Word), put(frameDst, asm.R1),
		asm.Mov.Imm(asm.R1, 0), put(keySrc+8, asm.R1), put(frameDst+8, asm.R1), put(frameV6, asm.R1),
	)
}

func (b *builder) extension(none string) {
	found, sized := b.newLabel(), b.newLabel()
	b.emit(asm.JEq.Imm(next, packet.ProtoUDP, none))
	for _, protocol := range []int32{packet.ProtoHopByHop, packet.ProtoRouting, packet.ProtoFragment, protoAuth} {
		b.emit(asm.JEq.Imm(next, protocol, found))
	}
	b.emit(asm.JNE.Imm(next, packet.ProtoDestination, none))
	b.place(found)
	b.read(8, pass)
	b.unless(next, asm.JNE, packet.ProtoFragment, func() {
		b.field16(asm.R1, 2)
		b.emit(asm.JSet.Imm(asm.R1, 0xfff9, pass), asm.Ja.Label(sized))
	})
	b.emit(get(asm.R1, header+1, asm.Byte), asm.LSh.Imm(asm.R1, 2), asm.Add.Reg(offset, asm.R1))
	b.emit(asm.JEq.Imm(next, protoAuth, sized), asm.Add.Reg(offset, asm.R1))
	b.place(sized)
	b.emit(asm.Add.Imm(offset, 8), get(next, header, asm.Byte))
}

// gre notes the kind of tunnel and its key. An ERSPAN III frame that carries
// bare IP leaves bareIP in next.
func (b *builder) gre() {
	const flags, flagsAt = asm.R2, framePort // the port is not known yet
	erspan, done := b.newLabel(), b.newLabel()
	skipField := func(flag int32, body func()) {
		b.emit(get(flags, flagsAt, asm.DWord), asm.And.Imm(flags, flag))
		b.unless(flags, asm.JEq, 0, func() {
			body()
			b.emit(asm.Add.Imm(offset, 4))
		})
	}
	b.read(packet.GRESize, pass)
	b.field16(flags, 0)
	b.field16(next, 2)
	b.emit(asm.JSet.Imm(flags, packet.GREUnsupported, pass), put(flagsAt, flags), asm.Add.Imm(offset, packet.GRESize))
	skipField(packet.GREHasChecksum, func() {})
	skipField(packet.GREHasKey, func() {
		b.read(4, pass)
		b.emit(get(asm.R1, header, asm.Word), asm.HostTo(asm.BE, asm.R1, asm.Word))
		b.noteKey()
	})
	skipField(packet.GREHasSequence, func() {})
	b.emit(asm.JEq.Imm(next, packet.TypeERSPAN, erspan), asm.JEq.Imm(next, packet.TypeERSPANIII, erspan))
	b.set(frameTunnel, int32(flow.GRE))
	b.emit(asm.Ja.Label(done))

	b.place(erspan)
	b.set(frameTunnel, int32(flow.ERSPAN))
	b.set(frameMasks, int32(allMasks&^masksWith(byKey)))
	b.unless(next, asm.JNE, packet.TypeERSPANIII, func() {
		b.erspan3()
		b.emit(asm.Ja.Label(done))
	})
	b.emit(asm.Mov.Imm(next, packet.TypeEthernet), get(flags, flagsAt, asm.DWord), asm.And.Imm(flags, packet.GREHasSequence))
	b.unless(flags, asm.JEq, 0, func() { b.session(8) }) // type I has no header
	b.place(done)
}

// bareIP is beyond any EtherType.
const bareIP = 1 << 16

func (b *builder) erspan3() {
	const frameTypeEthernet, frameTypeIP = 0, 2
	b.session(12)
	b.emit(
		get(asm.R1, header+11, asm.Byte), asm.And.Imm(asm.R1, 1), asm.LSh.Imm(asm.R1, 3), asm.Add.Reg(offset, asm.R1),
		get(asm.R1, header+10, asm.Byte), asm.RSh.Imm(asm.R1, 2), asm.And.Imm(asm.R1, 0x1f),
	)
	b.unless(asm.R1, asm.JNE, frameTypeEthernet, func() { b.emit(asm.Mov.Imm(next, packet.TypeEthernet)) })
	b.unless(asm.R1, asm.JNE, frameTypeIP, func() { b.emit(asm.Mov.Imm(next, bareIP)) })
}

func (b *builder) session(headerSize int32) {
	b.read(headerSize, pass)
	b.field16(asm.R1, 2)
	b.emit(asm.And.Imm(asm.R1, 0x3ff), asm.Add.Imm(offset, headerSize))
	b.noteKey()
}

// noteKey takes the tunnel's key from R1.
func (b *builder) noteKey() {
	b.emit(put(frameKey, asm.R1))
	b.set(frameMasks, int32(allMasks))
}

// carried goes from the end of a tunnel's headers to the end of the inner IP header.
func (b *builder) carried() {
	b.unless(next, asm.JNE, bareIP, func() {
		b.read(1, pass)
		b.emit(get(asm.R1, header, asm.Byte), asm.RSh.Imm(asm.R1, 4), asm.Mov.Imm(next, packet.TypeIPv4))
		b.unless(asm.R1, asm.JNE, 6, func() { b.emit(asm.Mov.Imm(next, packet.TypeIPv6)) })
	})
	b.unless(next, asm.JNE, packet.TypeEthernet, b.mirrored)
	b.ip()
}
