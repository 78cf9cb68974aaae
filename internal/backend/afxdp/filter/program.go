package filter

import (
	"math/bits"

	"github.com/cilium/ebpf/asm"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// Registers that outlast calls.
const (
	context = asm.R6
	offset  = asm.R7
	next    = asm.R8 // while matching, the masks to try
	host    = asm.R9 // the value of the frame's kindHost entry
)

// The ends of the program.
const (
	pass    = "pass"
	take    = "take"
	matched = "matched" // take, unless the flow's kernel socket would do better
)

// Offsets in struct xdp_md, and a verdict.
const (
	contextData     = 0
	contextDataEnd  = 4
	contextMetadata = 8
	contextQueue    = 16
	xdpPass         = 2
)

type program struct {
	builder
	*Filter
	stamps bool
}

func (f *Filter) assemble(quick, stamps bool) asm.Instructions {
	p := &program{Filter: f, stamps: stamps}
	p.emit(asm.Mov.Reg(context, asm.R1))
	if quick {
		p.quickPath()
	}
	p.emit(asm.Mov.Imm(offset, 0))
	for at := int16(stackEnd); at < 0; at += 8 {
		p.emit(put(at, offset))
	}
	p.set(frameMasks, int32(allMasks&^masksWith(byKey)))
	p.ethernet()
	p.ip()
	p.unless(next, asm.JEq, packet.ProtoUDP, func() { p.emit(asm.JNE.Imm(next, packet.ProtoGRE, pass)) })
	p.findHost()
	inTunnel := p.newLabel()
	p.unless(next, asm.JNE, packet.ProtoUDP, func() {
		p.datagram(nil)
		p.requireLocal()
		p.overlay()
		p.emit(asm.Ja.Label(inTunnel))
	})
	p.requireLocal()
	p.gre()
	p.place(inTunnel)
	p.tunnel()

	p.place(matched)
	p.leaveToSocket()
	p.place(take)
	p.redirect()
	p.place(pass)
	p.emit(asm.Mov.Imm(asm.R0, xdpPass), asm.Return())
	return p.code
}

func (p *program) redirect() {
	if p.stamps {
		p.stamp()
	}
	p.emit(
		asm.LoadMapPtr(asm.R1, p.sockets.FD()), asm.LoadMem(asm.R2, context, contextQueue, asm.Word),
		asm.Mov.Imm(asm.R3, xdpPass), asm.FnRedirectMap.Call(), asm.Return(),
	)
}

func (p *program) setting(r asm.Register, at uint32) asm.Instruction {
	return asm.LoadMapValue(r, p.array.FD(), at)
}

// lookUp points R0 at row R1 of one of the arrays. The kernel inlines the call.
// Adding an index to a pointer would, without CAP_PERFMON, stop Linux 6.1's verifier
// from joining paths anywhere in the program (explore_alu_limits).
func (p *program) lookUp(firstRow int32) {
	p.emit(asm.Add.Imm(asm.R1, firstRow), put(header, asm.R1), asm.LoadMapPtr(asm.R1, p.rows.FD()))
	p.emit(asm.Mov.Reg(asm.R2, asm.RFP), asm.Add.Imm(asm.R2, header), asm.FnMapLookupElem.Call(), asm.JEq.Imm(asm.R0, 0, pass))
}

func swapped(field uint16) int32 { return int32(bits.ReverseBytes16(field)) }

// search completes the key with the kind in R1 and a mask, and looks it up.
func (p *program) search(s mask) {
	p.emit(asm.LSh.Imm(asm.R1, 8*kindAt), asm.LoadImm(asm.R2, int64(s)<<(8*maskAt)|(bitsBeforeSrc+128), asm.DWord), asm.Or.Reg(asm.R1, asm.R2))
	p.pack(frameV6, maskAt)
	p.pack(frameOuterPort, outerPortAt)
	p.emit(put(keyHead, asm.R1), asm.LoadMapPtr(asm.R1, p.trie.FD()), asm.Mov.Reg(asm.R2, asm.RFP), asm.Add.Imm(asm.R2, keyHead), asm.FnMapLookupElem.Call())
}

// findHost passes a frame that is meant for another host.
func (p *program) findHost() {
	p.move(keyFields, frameMAC)
	p.moveAddr(keyDst, frameDst)
	p.emit(asm.Mov.Imm(asm.R1, kindHost))
	p.search(0)
	p.emit(p.setting(host, settingsPromiscuous), asm.LoadMem(host, host, 0, asm.Word))
	p.unless(asm.R0, asm.JEq, 0, func() { p.emit(asm.LoadMem(asm.R1, asm.R0, 0, asm.Word), asm.Or.Reg(host, asm.R1)) })
	p.emit(asm.JEq.Imm(host, 0, pass))
}

func (p *program) requireLocal() {
	p.emit(asm.Mov.Reg(asm.R1, host), asm.And.Imm(asm.R1, hostLocal), asm.JEq.Imm(asm.R1, 0, pass))
}

// tunnel takes a whole tunnel's frame, or goes on to the datagram inside.
func (p *program) tunnel() {
	p.emit(put(frameCarried, next))
	p.match(kindWhole, tunnels, allMasks&^masksWith(byPort|byBlock|byDst))
	p.emit(get(next, frameCarried, asm.DWord))
	p.carried()
	p.emit(asm.JNE.Imm(next, packet.ProtoUDP, pass))
	p.datagram(tunnels)
	p.emit(asm.Ja.Label(pass))
}

// datagram matches one that is in one of these tunnels, or with none, a plain one.
func (p *program) datagram(in []flow.Tunnel) {
	p.read(4, pass)
	p.field16(asm.R1, 2)
	p.emit(put(framePort, asm.R1))
	if in != nil {
		p.match(0, in, allMasks)
		return
	}
	p.emit(asm.Mov.Reg(asm.R1, host), asm.And.Imm(asm.R1, hostLocal))
	p.unless(asm.R1, asm.JNE, 0, func() { p.set(frameMasks, int32(masksWith(byDst))) })
	p.match(0, nil, allMasks&^masksWith(byKey))
}

// match searches the trie once for each of the masks that is in use.
func (p *program) match(kind int32, in []flow.Tunnel, masks maskSet) {
	done := p.newLabel()
	// Without CAP_PERFMON, Linux 6.1 refuses an index that is a different constant on each path.
	p.emit(p.setting(asm.R0, uint32(settingsMasks+4*kind)), get(asm.R2, frameTunnel, asm.DWord), asm.LoadMem(asm.R1, asm.R0, 0, asm.Word))
	for _, tunnel := range in {
		p.unless(asm.R2, asm.JNE, int32(tunnel), func() { p.emit(asm.LoadMem(asm.R1, asm.R0, 4*int16(tunnel), asm.Word)) })
	}
	p.emit(get(next, frameMasks, asm.DWord), asm.And.Reg(next, asm.R1), asm.JEq.Imm(next, 0, done))
	for s := range mask(numMasks) {
		if masks&(1<<s) == 0 {
			continue
		}
		// Testing a copy teaches the verifier nothing, so its paths join again.
		p.emit(asm.Mov.Reg(asm.R1, next), asm.And.Imm(asm.R1, 1<<s))
		p.unless(asm.R1, asm.JEq, 0, func() { p.try(kind, s) })
	}
	p.place(done)
}

func (p *program) try(kind int32, s mask) {
	p.emit(asm.Mov.Imm(asm.R1, 0))
	if s&byPort != 0 {
		p.pack(framePort, portAt)
	}
	if s&byBlock != 0 {
		p.pack(framePort, portAt)
		p.emit(asm.And.Imm(asm.R1, -blockSize))
	}
	if s&byVLAN != 0 {
		p.pack(frameVLAN, vlanAt)
	}
	if s&byKey != 0 {
		p.pack(frameKey, tunnelKeyAt)
	}
	p.emit(put(keyFields, asm.R1))
	if s&byDst != 0 {
		p.moveAddr(keyDst, frameDst)
	} else {
		p.set(keyDst, 0)
		p.set(keyDst+8, 0)
	}
	p.emit(get(asm.R1, frameTunnel, asm.DWord), asm.Add.Imm(asm.R1, kind))
	p.search(s)
	p.emit(asm.JNE.Imm(asm.R0, 0, matched))
}

// leaveToSocket passes a frame that only the kernel can deliver properly.
// Where no socket would get it, it is taken, so that its loss is counted.
func (p *program) leaveToSocket() {
	const tunnel = next
	p.emit(get(tunnel, frameTunnel, asm.DWord))
	p.unless(tunnel, asm.JNE, 0, func() { // no socket listens on every port
		p.emit(get(asm.R1, keyHead, asm.DWord), asm.RSh.Imm(asm.R1, 8*maskAt), asm.And.Imm(asm.R1, int32(byPort|byBlock)), asm.JEq.Imm(asm.R1, 0, take))
	})
	p.emit(get(asm.R1, frameVLAN, asm.DWord))
	p.unless(asm.R1, asm.JNE, 0, func() { // the tag was stripped, and a reply from the ring would lack it
		p.emit(asm.Mov.Reg(asm.R1, host), asm.And.Imm(asm.R1, hostTagged), asm.JNE.Imm(asm.R1, 0, pass))
	})
	p.emit(
		asm.And.Imm(host, hostHasSocket), asm.JEq.Imm(host, 0, take),
		asm.Mov.Reg(asm.R1, context), asm.FnXdpGetBuffLen.Call(), asm.JGT.Imm(asm.R0, int32(p.cfg.MaxFrame), pass),
	)
	if !p.cfg.PassUnfinished {
		return
	}
	const sum = asm.R2
	p.emit(asm.JNE.Imm(tunnel, 0, take)) // a raw socket would not segment it either
	p.read(packet.UDPSize, take)
	p.emit(get(sum, header+4, asm.Half), asm.Add.Imm(sum, swapped(packet.ProtoUDP)))
	for at := int16(0); at < 16; at += 4 {
		p.emit(get(asm.R1, keySrc+at, asm.Word), asm.Add.Reg(sum, asm.R1), get(asm.R1, frameDst+at, asm.Word), asm.Add.Reg(sum, asm.R1))
	}
	for range 4 {
		p.emit(asm.Mov.Reg(asm.R1, sum), asm.RSh.Imm(asm.R1, 16), asm.And.Imm(sum, 0xffff), asm.Add.Reg(sum, asm.R1))
	}
	p.emit(get(asm.R1, header+6, asm.Half), asm.JEq.Reg(asm.R1, sum, pass))
}
