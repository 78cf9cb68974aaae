package uverbs

import (
	"errors"
	"fmt"
	"math"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/hw/mem"
)

// A UAR is a mapped page of doorbell registers.
type UAR struct {
	handle  Handle
	page    uint32
	mapping []byte // never to be read
}

// Addr returns the address of the page.
func (u *UAR) Addr() uintptr { return mem.Addr(u.mapping) }

// AllocUAR makes and maps a non-cached UAR. That kind is never refused, and
// needs no fence on amd64.
func (c *Context) AllocUAR() (*UAR, error) {
	var out struct {
		offset       uint64
		length, page uint32
	}
	r := newRequest(objectUAR, methodAllocUAR)
	handle := r.handle(attrUARHandle, 0)
	r.constant(attrUARType, uarNonCached)
	r.output(attrUAROffset, raw(&out.offset))
	r.output(attrUARLength, raw(&out.length))
	r.output(attrUARPage, raw(&out.page))
	if err := c.send("allocating a doorbell page", r); err != nil {
		return nil, err
	}
	u := &UAR{handle: Handle(handle.data), page: out.page}
	const doorbellsEnd = 0x808
	if out.page > math.MaxUint16 || out.length < doorbellsEnd { // CreateCQ has 16 bits for the page
		unusable := fmt.Errorf("the kernel gave doorbell page %d, of %d bytes, which a completion queue cannot use; close other programs that use the card", out.page, out.length)
		return nil, errors.Join(unusable, c.destroyUAR(u))
	}
	var err error
	if u.mapping, err = c.kernel.Mmap(c.fd, int64(out.offset), int(out.length), unix.PROT_WRITE, unix.MAP_SHARED); err != nil {
		return nil, errors.Join(&Error{Op: "mapping a doorbell page", Err: err}, c.destroyUAR(u))
	}
	return u, nil
}

// FreeUAR undoes AllocUAR.
func (c *Context) FreeUAR(u *UAR) error {
	return errors.Join(c.kernel.Munmap(u.mapping), c.destroyUAR(u))
}

func (c *Context) destroyUAR(u *UAR) error {
	r := newRequest(objectUAR, methodDestroyUAR)
	r.handle(attrUARToDestroy, u.handle)
	return goneIsDone(c.send("freeing a doorbell page", r))
}

// goneIsDone is for the provider's own ways to destroy. A removed device has
// freed its objects, and taken those methods with it (uverbs_disassociate_api_pre).
func goneIsDone(err error) error {
	if errors.Is(err, unix.EIO) {
		return nil
	}
	return err
}
