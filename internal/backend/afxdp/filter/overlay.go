package filter

import (
	"github.com/cilium/ebpf/asm"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// overlay goes from a UDP header to what a VXLAN or Geneve header carries, and
// notes the tunnel, its port and its VNI. It passes a datagram on any other port.
func (p *program) overlay() {
	const vxlanHasVNI, geneveVersion, geneveOptionWords, geneveControl = 0x08, 0xc0, 0x3f, 0x80
	const tunnel, at = next, packet.UDPSize
	done := p.newLabel()
	p.emit(get(asm.R1, framePort, asm.DWord), put(frameOuterPort, asm.R1), asm.HostTo(asm.BE, asm.R1, asm.Half))
	p.lookUp(portRows)
	p.emit(asm.LoadMem(tunnel, asm.R0, tunnelAt, asm.Word), asm.JEq.Imm(tunnel, 0, pass))
	p.read(at+packet.OverlaySize, pass)
	p.emit(get(asm.R1, header+at+packet.VNIAt, asm.Word), asm.HostTo(asm.BE, asm.R1, asm.Word), asm.RSh.Imm(asm.R1, 8))
	p.noteKey()
	p.emit(asm.Add.Imm(offset, at+packet.OverlaySize))
	p.unless(tunnel, asm.JNE, int32(flow.VXLAN), func() {
		p.set(frameTunnel, int32(flow.VXLAN))
		p.emit(get(asm.R1, header+at, asm.Byte), asm.And.Imm(asm.R1, vxlanHasVNI), asm.JEq.Imm(asm.R1, 0, pass))
		p.emit(asm.Mov.Imm(next, packet.TypeEthernet), asm.Ja.Label(done))
	})
	p.set(frameTunnel, int32(flow.Geneve))
	p.emit(get(asm.R1, header+at, asm.Byte), asm.JSet.Imm(asm.R1, geneveVersion, pass))
	p.emit(asm.And.Imm(asm.R1, geneveOptionWords), asm.LSh.Imm(asm.R1, 2), asm.Add.Reg(offset, asm.R1))
	p.field16(next, at+2)
	p.emit(get(asm.R1, header+at+1, asm.Byte), asm.And.Imm(asm.R1, geneveControl))
	p.unless(asm.R1, asm.JEq, 0, func() { p.emit(asm.Mov.Imm(next, 0)) })
	p.place(done)
}

// maxMirrorSteps limits the tags and MPLS labels of a frame in a tunnel.
const maxMirrorSteps = 8

const (
	typeMPLS          = 0x8847
	typeMPLSMulticast = 0x8848
	typeVNTag         = 0x8926
	typeCiscoTimeTag  = 0x8988
)

// mirrored is ethernet for a frame in a tunnel, which can have more kinds of tag.
func (b *builder) mirrored() {
	done := b.newLabel()
	b.read(packet.EthernetSize, pass)
	b.field16(next, 12)
	b.emit(asm.Add.Imm(offset, packet.EthernetSize))
	for range maxMirrorSteps {
		b.emit(asm.JEq.Imm(next, packet.TypeIPv4, done), asm.JEq.Imm(next, packet.TypeIPv6, done))
		b.mirrorStep()
	}
	b.place(done)
}

// mirrorStep steps over one tag or label, and passes a frame that has neither.
func (b *builder) mirrorStep() {
	const labelSize, bottomOfStack = 4, 0x01
	const pseudowireSize = labelSize + 4 + packet.EthernetSize // with its control word
	label, vlan, done := b.newLabel(), b.newLabel(), b.newLabel()
	skip := func(size int16) {
		b.field16(next, size-2)
		b.emit(asm.Add.Imm(offset, int32(size)), asm.Ja.Label(done))
	}
	b.read(pseudowireSize, pass) // an IP header and ports must follow, and they are longer
	b.emit(asm.JEq.Imm(next, typeMPLS, label), asm.JEq.Imm(next, typeMPLSMulticast, label))
	b.unless(next, asm.JNE, typeVNTag, func() { skip(6) })
	b.unless(next, asm.JNE, typeCiscoTimeTag, func() { skip(8) })
	b.emit(asm.JEq.Imm(next, packet.TypeVLAN, vlan), asm.JEq.Imm(next, packet.TypeQinQ, vlan), asm.JNE.Imm(next, typeOldQinQ, pass))
	b.place(vlan)
	skip(packet.TagSize)

	b.place(label)
	b.emit(get(asm.R1, header+2, asm.Byte), asm.And.Imm(asm.R1, bottomOfStack))
	b.unless(asm.R1, asm.JEq, 0, func() {
		b.emit(get(asm.R1, header+labelSize, asm.Byte), asm.RSh.Imm(asm.R1, 4))
		b.unless(asm.R1, asm.JNE, 0, func() { skip(pseudowireSize) })
		b.emit(asm.Mov.Imm(next, packet.TypeIPv4))
		b.unless(asm.R1, asm.JNE, 6, func() { b.emit(asm.Mov.Imm(next, packet.TypeIPv6)) })
	})
	b.emit(asm.Add.Imm(offset, labelSize))
	b.place(done)
}
