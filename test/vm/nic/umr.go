package nic

// Bits of a UMR WQE's mask: the parts of the key that it changes.
const (
	umrLength   = 1 << 0
	umrPageSize = 1 << 1
	umrStart    = 1 << 6
	umrPD       = 1 << 7
	umrVariant  = 1 << 13
	umrWrite    = 1 << 18
	umrFree     = 1 << 29
)

// Flags of a UMR WQE.
const (
	umrHasOffset = 1 << 4
	umrInline    = 1 << 7
)

// remapKey carries out a UMR WQE. That is how the kernel fills a key with pages,
// both for memory registration and for its own striding RQs.
func (d *Device) remapKey(q *sq, wqe []byte) *fault {
	const contextAt, pagesAt = 64, 128
	key := be.Uint32(wqe[12:])
	k := find[mkey](d, kindMkey, key>>8)
	if !q.umr || len(wqe) < pagesAt || k == nil || !k.remappable {
		return faultf(operationError, "UMR on key %#x is not allowed", key)
	}
	flags, size, mask := wqe[16], 16*int(be.Uint16(wqe[20:])), be.Uint64(wqe[24:])
	if size > 0 {
		pages, offset := wqe[pagesAt:], 0
		if flags&umrInline == 0 && len(pages) >= segmentSize {
			var f *fault
			if pages, f = d.gather(nil, q.pd, pointerAt(pages)); f != nil {
				return f
			}
		}
		if flags&umrHasOffset != 0 {
			offset = 16 * (int(be.Uint32(wqe[32:]))<<16 | int(be.Uint16(wqe[22:])))
		}
		if offset > len(k.pages) {
			return faultf(operationError, "UMR writes past the page list of key %#x", key)
		}
		copy(k.pages[offset:], pages[:min(size, len(pages))])
	}
	c := d.cfg.Header.View("mkc", wqe[contextAt:pagesAt])
	if mask&umrLength != 0 {
		k.length, k.everything = c.Get64("len"), c.Is("length64")
	}
	if mask&umrPageSize != 0 {
		k.logPage = c.Get("log_page_size")
	}
	if mask&umrStart != 0 {
		k.start = c.Get64("start_addr")
	}
	if mask&umrPD != 0 {
		k.pd = c.Get("pd")
	}
	if mask&umrVariant != 0 {
		k.variant = byte(c.Get("mkey_7_0"))
	}
	if mask&umrWrite != 0 {
		k.writable = c.Is("lw")
	}
	if mask&umrFree != 0 {
		k.free = c.Is("free")
	}
	return nil
}
