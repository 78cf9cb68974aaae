package filter

import (
	"sync/atomic"

	"github.com/cilium/ebpf/asm"
)

// A stamp is two words just before the frame: the time by CLOCK_TAI, and that
// time XOR a key. Unlike the monotonic clock, CLOCK_TAI is the same in every time
// namespace, and is a whole number of seconds from the system's clock.
const stampSize = 16

// StampWith has the program stamp the frames that it takes, unless NoStamps is set.
// The key must not be 0.
func (f *Filter) StampWith(key uint64) { atomic.StoreUint64(&f.settings.stampKey, key) }

// stamp leaves a frame as it is if there is no key, or the driver has no room for metadata.
func (p *program) stamp() {
	const key, metadata, frame = asm.R7, asm.R2, asm.R3
	done := p.newLabel()
	p.emit(p.setting(key, settingsStampKey), asm.LoadMem(key, key, 0, asm.DWord), asm.JEq.Imm(key, 0, done))
	p.emit(asm.Mov.Reg(asm.R1, context), asm.Mov.Imm(asm.R2, -stampSize), asm.FnXdpAdjustMeta.Call(), asm.JNE.Imm(asm.R0, 0, done))
	p.emit(asm.FnKtimeGetTaiNs.Call())
	p.emit(asm.LoadMem(metadata, context, contextMetadata, asm.Word), asm.LoadMem(frame, context, contextData, asm.Word))
	p.emit(asm.Mov.Reg(asm.R1, metadata), asm.Add.Imm(asm.R1, stampSize), asm.JGT.Reg(asm.R1, frame, done))
	p.emit(asm.StoreMem(metadata, 0, asm.R0, asm.DWord), asm.Xor.Reg(asm.R0, key), asm.StoreMem(metadata, 8, asm.R0, asm.DWord))
	p.place(done)
}
