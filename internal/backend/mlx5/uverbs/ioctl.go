// Package uverbs sends commands to the kernel's mlx5 RDMA driver.
//
// Every command goes by ioctl. The older write interface demands the very
// credentials that opened the file, which a goroutine loses by changing thread
// after a setuid (ib_safe_file_access).
package uverbs

import (
	"encoding/binary"
	"fmt"
	"runtime"

	"github.com/millrace-io/millrace/internal/hw/mem"
)

// An Error is the kernel's refusal of a command.
type Error struct {
	Op      string // for people to read
	Subject Subject
	Err     error
}

// A Subject is what a command was about, where that changes an errno's meaning.
type Subject uint8

// The subjects.
const (
	OtherSubject Subject = iota
	DeviceNode
	MemoryRegion
	FlowRule
)

func (e *Error) Error() string { return fmt.Sprintf("%s: %v", e.Op, e.Err) }

func (e *Error) Unwrap() error { return e.Err }

// A request is one ioctl. It holds addresses as integers, so it pins what they
// point to until it has been sent.
type request struct {
	wire struct {
		header ioctlHeader
		attrs  [6]ioctlAttr
	}
	pins    runtime.Pinner
	subject Subject
}

func newRequest(object, method uint16) *request {
	r := new(request)
	r.wire.header = ioctlHeader{objectID: object, methodID: method, driverID: driverMLX5}
	return r
}

func (r *request) add(id uint16, size int, data uint64) *ioctlAttr {
	a := &r.wire.attrs[r.wire.header.numAttrs]
	*a = ioctlAttr{attrID: id, len: uint16(size), flags: attrMandatory, data: data}
	r.wire.header.numAttrs++
	return a
}

// handle names an object, or has the kernel write a new one's handle.
func (r *request) handle(id uint16, h Handle) *ioctlAttr { return r.add(id, 0, uint64(h)) }

func (r *request) constant(id uint16, value uint64) { r.add(id, 8, value) }

// input puts 8 bytes or fewer in the attribute itself (uverbs_fill_udata).
func (r *request) input(id uint16, b []byte) {
	var small [8]byte
	if len(b) > len(small) {
		r.output(id, b)
	} else if len(b) > 0 {
		copy(small[:], b)
		r.add(id, len(b), binary.NativeEndian.Uint64(small[:]))
	}
}

func (r *request) output(id uint16, b []byte) {
	if len(b) > 0 {
		r.pins.Pin(&b[0])
		r.add(id, len(b), uint64(mem.Addr(b)))
	}
}

func (c *Context) send(op string, r *request) error {
	defer r.pins.Unpin()
	header := &r.wire.header
	size := len(mem.BytesOf(header)) + int(header.numAttrs)*len(mem.BytesOf(&r.wire.attrs[0]))
	header.length = uint16(size)
	if err := c.kernel.Ioctl(c.fd, ioctlRequest, mem.BytesOf(&r.wire)[:size]); err != nil {
		return &Error{Op: op, Subject: r.subject, Err: err}
	}
	return nil
}

// A command is one of the write interface's, with the core's and the
// provider's parts of its request and its response.
type command struct {
	number              uint32
	in, out             []byte
	driverIn, driverOut []byte
}

var subjects = map[uint32]Subject{cmdRegMR: MemoryRegion, extended | cmdCreateFlow: FlowRule, extended | cmdDestroyFlow: FlowRule}

func (c *Context) invoke(op string, cmd command) error {
	r := newRequest(objectDevice, methodInvokeWrite)
	r.subject = subjects[cmd.number]
	r.constant(attrWriteCommand, uint64(cmd.number))
	r.input(attrCoreIn, cmd.in)
	r.output(attrCoreOut, cmd.out)
	r.input(attrDriverIn, cmd.driverIn)
	r.output(attrDriverOut, cmd.driverOut)
	return c.send(op, r)
}

func raw[T any](p *T) []byte { return mem.BytesOf(p) }

// checkResponse refuses an answer that ends before the fields that are read from it.
func checkResponse(object string, length uint32, needed int) error {
	if int(length) < needed {
		return fmt.Errorf("the kernel described %s in %d bytes, and millrace needs %d; use the kernel's own mlx5_ib, from Linux 5.8 or later", object, length, needed)
	}
	return nil
}
