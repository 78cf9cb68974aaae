package softnic

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/hw/mem"
)

// Commands are in the host's order; whatever the card reads or writes is big-endian.
var (
	native = binary.LittleEndian
	be     = binary.BigEndian
)

// fields is a C struct, read and written by offset.
type fields []byte

func (f fields) u16(at int) uint16 { return native.Uint16(f[at:]) }
func (f fields) u32(at int) uint32 { return native.Uint32(f[at:]) }
func (f fields) u64(at int) uint64 { return native.Uint64(f[at:]) }

func (f fields) put32(at int, values ...uint32) {
	for i, v := range values {
		native.PutUint32(f[at+4*i:], v)
	}
}

func zero(b []byte) bool { return !slices.ContainsFunc(b, func(v byte) bool { return v != 0 }) }

// A refusal is an errno that also counts as a fault.
type refusal struct {
	errno unix.Errno
	why   string
}

func (r *refusal) Error() string { return r.why }

func refuse(errno unix.Errno, format string, args ...any) error {
	return &refusal{errno, fmt.Sprintf(format, args...)}
}

// answer records a refusal, and returns only what a kernel would.
func (c *Card) answer(call Call, err error) error {
	if r, ok := errors.AsType[*refusal](err); ok {
		c.fault("%s: %s (%s)", call, r.why, unix.ErrnoName(r.errno))
		return r.errno
	}
	return err
}

// An attribute is the 16 bytes of a struct ib_uverbs_attr, in the caller's request.
type attribute fields

func (a attribute) size() int {
	if a == nil {
		return 0
	}
	return int(fields(a).u16(2))
}

func (a attribute) data() uint64 { return fields(a).u64(8) }

// input follows uverbs_fill_udata: up to 8 bytes lie in the attribute itself.
func (a attribute) input() []byte {
	if n := a.size(); n > 0 && n <= 8 {
		return a[8:][:n]
	}
	return a.output()
}

func (a attribute) output() []byte {
	if a.size() == 0 {
		return nil
	}
	return mem.Slice[byte](uintptr(a.data()), a.size())
}

// write fills an output, and marks it as uverbs_set_output does.
func (a attribute) write(b []byte) {
	const validOutput = 2
	if out := a.output(); out != nil {
		clear(out[copy(out, b):])
		a[4] |= validOutput
	}
}

// An attrSpec is what a method allows of one attribute.
type attrSpec struct {
	min, max            int
	mandatory, isOutput bool
}

const anySize = 0xffff

type method struct {
	attrs map[uint16]attrSpec
	run   func(ctx *context, attrs map[uint16]attribute) error
}

// methods is keyed by object and method.
var methods = map[[2]uint16]method{
	{0, 0}: {map[uint16]attrSpec{
		attrCoreIn: {min: 4, max: anySize}, attrCoreOut: {max: anySize, isOutput: true}, attrCommand: {min: 8, max: 8, mandatory: true},
		attrDriverIn: {max: anySize}, attrDriverOut: {max: anySize, isOutput: true},
	}, (*context).invokeWrite},
	{0x1008, 0x1000}: {map[uint16]attrSpec{
		attrUARHandle: {mandatory: true}, attrUARType: {8, 8, true, false},
		attrUAROffset: {8, 8, true, true}, attrUARLength: {4, 4, true, true}, attrUARPage: {4, 4, true, true},
	}, (*context).allocUAR},
	{0x1008, 0x1001}: {map[uint16]attrSpec{attrUARHandle: {mandatory: true}}, (*context).destroyUAR},

	{objectMatcher, 0x1000}: {map[uint16]attrSpec{
		attrMatcherHandle: {mandatory: true}, attrMatcherMask: {1, matchParamsSize, true, false},
		attrMatcherType: {2, 2, true, false}, attrMatcherSections: {1, 1, true, false},
	}, (*context).createMatcher},
	{objectMatcher, 0x1001}: {map[uint16]attrSpec{attrMatcherHandle: {mandatory: true}}, (*context).destroyMatcher},
	{objectFlow, 0x1000}: {map[uint16]attrSpec{
		attrFlowHandle: {mandatory: true}, attrFlowValue: {1, matchParamsSize, true, false}, attrFlowQP: {}, attrFlowFlags: {min: 4, max: 8},
		attrFlowMatcher: {mandatory: true}, attrFlowTag: {min: 4, max: 4}, attrFlowCounters: {min: 4, max: 4},
	}, (*context).createMatchedFlow},

	{objectDEVX, 0x1000}: firmwareMethod(
		firmwareCommand{AllocCounters, opAllocCounters, 16, 16, (*context).allocCounters},
		firmwareCommand{AllocFlowCounter, opAllocFlowCounter, 16, 16, (*context).allocFlowCounter}),
	{objectDEVX, 0x1001}: {map[uint16]attrSpec{attrDEVXHandle: {mandatory: true}}, (*context).freeCounters},
	{objectDEVX, 0x1002}: firmwareMethod(firmwareCommand{AttachCounters, opModifyRQ, 272, 16, (*context).attachCounters}),
	{objectDEVX, 0x1003}: firmwareMethod(
		firmwareCommand{QueryCounters, opQueryCounters, 32, 256, (*context).queryCounters},
		firmwareCommand{QueryFlowCounter, opQueryFlowCounter, 32, 32, (*context).queryFlowCounter}),
}

// Ioctl implements [sys.Kernel], after core/uverbs_ioctl.c.
func (c *Card) Ioctl(fd int, number uint, arg []byte) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.answer("ioctl", c.ioctl(c.files[fd], number, arg))
}

func (c *Card) ioctl(ctx *context, number uint, header fields) error {
	const verbsIoctl, headerSize, attrSize = 0xc0181b01, 24, 16
	switch {
	case ctx == nil:
		return refuse(unix.EBADF, "the descriptor is not open")
	case number != verbsIoctl:
		return refuse(unix.ENOTTY, "request %#x", number)
	case len(header) < headerSize || len(header) < int(header.u16(0)):
		return refuse(unix.EFAULT, "the request is cut short")
	case int(header.u16(0)) != headerSize+attrSize*int(header.u16(6)):
		return refuse(unix.EINVAL, "the length disagrees with the attribute count")
	case header.u64(8) != 0 || header.u32(20) != 0:
		return refuse(unix.EPROTONOSUPPORT, "reserved header fields are set")
	case header.u32(16) != driverID:
		return refuse(unix.EINVAL, "driver %d", header.u32(16))
	}
	m, ok := methods[[2]uint16{header.u16(2), header.u16(4)}]
	if !ok || header.u16(2) == objectDEVX && !c.cfg.DEVX {
		return refuse(unix.EPROTONOSUPPORT, "object %#x has no method %#x", header.u16(2), header.u16(4))
	}
	attrs := map[uint16]attribute{}
	for a := range slices.Chunk(header[headerSize:header.u16(0)], attrSize) {
		const mandatory = 1
		id, size := a.u16(0), attribute(a).size()
		spec, known := m.attrs[id]
		switch {
		case !known && a.u16(4)&mandatory != 0:
			return refuse(unix.EPROTONOSUPPORT, "unknown attribute %#x", id)
		case !known:
			continue
		case attrs[id] != nil || a.u16(6) != 0 || size < spec.min || size > spec.max:
			return refuse(unix.EINVAL, "attribute %#x is repeated, has reserved bits or is of the wrong size", id)
		case (size > 8 || size > 0 && spec.isOutput) && a.u64(8) < uint64(pageSize):
			return refuse(unix.EFAULT, "attribute %#x needs a pointer", id)
		}
		attrs[id] = attribute(a)
	}
	for id, spec := range m.attrs {
		if spec.mandatory && attrs[id] == nil {
			return refuse(unix.EINVAL, "attribute %#x is missing", id)
		}
	}
	return m.run(ctx, attrs)
}

// call runs a command unless it is to fail, or the context cannot take it.
func (ctx *context) call(call Call, destroys bool, run func() error) error {
	err := ctx.card.enter(call)
	switch {
	case err != nil:
		ctx.excused = ctx.excused || destroys
	case ctx.released && (!destroys || call == DestroyUAR || call == DestroyMatcher || call == FreeCounters): // a provider's own methods go with it
		err = unix.EIO
	case (ctx.async == nil) != (call == GetContext):
		err = refuse(unix.EINVAL, "GET_CONTEXT comes first, and once")
	default:
		ctx.readDoorbells() // on a bus they would have arrived before the command
		err = run()
	}
	return ctx.card.answer(call, err)
}
