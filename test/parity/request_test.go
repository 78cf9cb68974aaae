//go:build vm

package parity

import (
	"encoding/binary"
	"fmt"
	"runtime"
	"slices"

	"github.com/millrace-io/millrace/internal/backend/mlx5/sys"
	"github.com/millrace-io/millrace/internal/hw/mem"
)

var native = binary.NativeEndian

const (
	verbsIoctl           = 0xc0181b01
	headerSize, attrSize = 24, 16
	rssRequestSize       = 152
	extended             = 1 << 31

	// The attributes of UVERBS_METHOD_INVOKE_WRITE.
	coreIn, coreOut, commandNumber, driverIn, driverOut = 0, 1, 2, 0x1000, 0x1001
)

var commandNames = map[uint32]string{
	0: "GET_CONTEXT", 1: "QUERY_DEVICE", 2: "QUERY_PORT", 3: "ALLOC_PD", 4: "DEALLOC_PD", 9: "REG_MR", 13: "DEREG_MR",
	17: "CREATE_COMP_CHANNEL", 18: "CREATE_CQ", 20: "DESTROY_CQ", 24: "CREATE_QP", 25: "QUERY_QP", 26: "MODIFY_QP", 27: "DESTROY_QP",
	50: "CREATE_FLOW", 51: "DESTROY_FLOW", 52: "CREATE_WQ", 53: "MODIFY_WQ", 54: "DESTROY_WQ", 55: "CREATE_TABLE", 56: "DESTROY_TABLE",
}

// A request is a copy of an ioctl with all that it points to, free to be changed.
type request struct {
	header [headerSize]byte
	attrs  []attribute
}

type attribute struct {
	id, flags, reserved uint16
	output              bool
	handle              uint64 // of an attribute without data
	data                []byte
}

func isOutput(arg []byte, id uint16) bool {
	if native.Uint16(arg[2:]) == 0 {
		return id == coreOut || id == driverOut
	}
	return native.Uint16(arg[2:]) == 0x1008 && id >= 0x1002 // of a UAR's allocation
}

// live returns the data of one of an ioctl's attributes, in place.
func live(arg []byte, id uint16) []byte {
	for a := range slices.Chunk(arg[headerSize:], attrSize) {
		if size := int(native.Uint16(a[2:])); native.Uint16(a) != id {
			continue
		} else if size > 8 || isOutput(arg, id) {
			return mem.Slice[byte](uintptr(native.Uint64(a[8:])), size)
		} else {
			return a[8:][:size]
		}
	}
	return nil
}

func capture(arg []byte) *request {
	r := &request{header: [headerSize]byte(arg)}
	for a := range slices.Chunk(arg[headerSize:], attrSize) {
		id := native.Uint16(a)
		r.attrs = append(r.attrs, attribute{id, native.Uint16(a[4:]) & 1, 0, isOutput(arg, id), native.Uint64(a[8:]), slices.Clone(live(arg, id))})
	}
	return r
}

func (r *request) clone() *request {
	c := &request{r.header, slices.Clone(r.attrs)}
	for i := range c.attrs {
		c.attrs[i].data = slices.Clone(c.attrs[i].data)
	}
	return c
}

func (r *request) attr(id uint16) *attribute {
	if i := slices.IndexFunc(r.attrs, func(a attribute) bool { return a.id == id }); i >= 0 {
		return &r.attrs[i]
	}
	return new(attribute)
}

func (r *request) part(id uint16) []byte { return r.attr(id).data }

func (r *request) name() string {
	switch object, method := native.Uint16(r.header[2:]), native.Uint16(r.header[4:]); {
	case object == 0:
		return commandNames[native.Uint32(r.part(commandNumber))&^extended]
	case object == 0x1008 && method == 0x1000:
		return "ALLOC_UAR"
	case object == 0x1008:
		return "DESTROY_UAR"
	default:
		return fmt.Sprintf("method %#x of object %#x", method, object)
	}
}

// send leaves the response in the request's outputs.
func (r *request) send(k sys.Kernel, fd int) error {
	var pins runtime.Pinner
	defer pins.Unpin()
	arg := slices.Clone(r.header[:])
	native.PutUint16(arg, uint16(headerSize+attrSize*len(r.attrs)))
	native.PutUint16(arg[6:], uint16(len(r.attrs)))
	for _, a := range r.attrs {
		var data [8]byte
		if len(a.data) == 0 {
			native.PutUint64(data[:], a.handle)
		} else if len(a.data) > 8 || a.output {
			pins.Pin(&a.data[0])
			native.PutUint64(data[:], uint64(mem.Addr(a.data)))
		} else {
			copy(data[:], a.data)
		}
		for _, v := range []uint16{a.id, uint16(len(a.data)), a.flags, a.reserved} {
			arg = native.AppendUint16(arg, v)
		}
		arg = append(arg, data[:]...)
	}
	err := k.Ioctl(fd, verbsIoctl, arg)
	for i := range r.attrs {
		r.attrs[i].handle = native.Uint64(arg[headerSize+attrSize*i+8:])
	}
	return err
}

// respond copies the outputs of a request that was sent to the ioctl that it copies.
func (r *request) respond(arg []byte) {
	for a := range slices.Chunk(arg[headerSize:], attrSize) {
		if from := r.attr(native.Uint16(a)); from.output {
			copy(live(arg, from.id), from.data)
		} else if native.Uint16(a[2:]) == 0 {
			native.PutUint64(a[8:], from.handle)
		}
	}
}
