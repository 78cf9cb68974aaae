package filter

import (
	"strconv"

	"github.com/cilium/ebpf/asm"
)

// A builder collects instructions, and gives names to places among them.
type builder struct {
	code    asm.Instructions
	pending string // the label of the next instruction
	labels  int
}

func (b *builder) emit(code ...asm.Instruction) {
	if b.pending != "" {
		code[0] = code[0].WithSymbol(b.pending)
		b.pending = ""
	}
	b.code = append(b.code, code...)
}

func (b *builder) newLabel() string {
	b.labels++
	return "L" + strconv.Itoa(b.labels)
}

// place puts a label on the next instruction.
func (b *builder) place(label string) {
	if b.pending != "" {
		b.emit(asm.Ja.Label(label)) // an instruction has one name; the kernel removes this jump
	}
	b.pending = label
}

// unless emits body, to be skipped if `r op value` holds.
func (b *builder) unless(r asm.Register, op asm.JumpOp, value int32, body func()) {
	end := b.newLabel()
	b.emit(op.Imm(r, value, end))
	body()
	b.place(end)
}

func get(r asm.Register, at int16, size asm.Size) asm.Instruction {
	return asm.LoadMem(r, asm.RFP, at, size)
}

// put stores a whole register. Without CAP_PERFMON, Linux 6.1's verifier refuses
// a narrower store to a stack slot that has held one.
func put(at int16, r asm.Register) asm.Instruction { return asm.StoreMem(asm.RFP, at, r, asm.DWord) }

func (b *builder) set(at int16, value int32) { b.emit(asm.Mov.Imm(asm.R1, value), put(at, asm.R1)) }

func (b *builder) move(to, from int16) { b.emit(get(asm.R1, from, asm.DWord), put(to, asm.R1)) }

func (b *builder) moveAddr(to, from int16) {
	b.move(to, from)
	b.move(to+8, from+8)
}

// pack adds a fact about the frame to R1, as the field at a byte offset.
func (b *builder) pack(fact int16, at int32) {
	b.emit(get(asm.R2, fact, asm.DWord), asm.LSh.Imm(asm.R2, 8*at), asm.Or.Reg(asm.R1, asm.R2))
}

// field16 loads a big-endian field of the header that was read last.
func (b *builder) field16(r asm.Register, at int16) {
	b.emit(get(r, header+at, asm.Half), asm.HostTo(asm.BE, r, asm.Half))
}

// read copies size bytes from the frame at offset to header. The helper, unlike
// a packet pointer with a variable offset, needs no CAP_PERFMON, and it reaches
// into all of a jumbo frame's buffers.
func (b *builder) read(size int32, short string) {
	b.emit(
		asm.Mov.Reg(asm.R1, context), asm.Mov.Reg(asm.R2, offset),
		asm.Mov.Reg(asm.R3, asm.RFP), asm.Add.Imm(asm.R3, header), asm.Mov.Imm(asm.R4, size),
		asm.FnXdpLoadBytes.Call(), asm.JNE.Imm(asm.R0, 0, short),
	)
}
