package nic

import "github.com/millrace-io/millrace/test/vm/ifc"

const (
	modePhysical = 0
	modePages    = 1
	endOfListKey = 0x100 // ends a receive WQE's scatter list
)

type mkey struct {
	variant        byte
	pd             uint32
	free, writable bool
	physical       bool // addresses are bus addresses
	remappable     bool // by UMR
	everything     bool // there are no bounds
	start, length  uint64
	logPage        uint32
	pages          []byte // eight bytes for each page
}

func (d *Device) querySpecialKeys(_, out ifc.View) {
	out.Set("terminate_scatter_list_mkey", endOfListKey)
}

func (d *Device) createMkey(in, out ifc.View) {
	c := in.Sub("memory_key_mkey_entry")
	mode := c.Get("access_mode_4_2")<<2 | c.Get("access_mode_1_0")
	if mode != modePhysical && mode != modePages || in.Is("mkey_umem_valid") {
		refuse(badParameter, "indirect keys and keys over umems are not modelled")
	}
	k := &mkey{
		variant: byte(c.Get("mkey_7_0")), pd: d.need(kindPD, c.Get("pd")).id,
		free: c.Is("free"), writable: c.Is("lw"), physical: mode == modePhysical, remappable: c.Is("umr_en"),
		everything: c.Is("length64"), start: c.Get64("start_addr"), length: c.Get64("len"),
		logPage: c.Get("log_page_size"), pages: make([]byte, 16*int(c.Get("translations_octword_size"))),
	}
	copy(k.pages, in.Bytes("klm_pas_mtt"))
	d.create(kindMkey, out, k)
}

// translate checks an access through a key and returns the memory it covers.
func (d *Device) translate(pd, key uint32, addr uint64, n int, write bool) ([][]byte, *fault) {
	k := find[mkey](d, kindMkey, key>>8)
	switch {
	case k == nil || k.variant != byte(key) || k.free:
		return nil, faultf(protectionError, "lkey %#x is not valid", key)
	case k.pd != pd:
		return nil, faultf(protectionError, "lkey %#x belongs to another protection domain", key)
	case write && !k.writable:
		return nil, faultf(protectionError, "lkey %#x lacks local write access", key)
	case !k.everything && (addr-k.start > k.length || uint64(n) > k.length-(addr-k.start)):
		return nil, faultf(protectionError, "%d bytes at %#x are outside lkey %#x (%d bytes at %#x)", n, addr, key, k.length, k.start)
	}
	var pieces [][]byte
	for n > 0 {
		bus, size := addr, n
		if !k.physical {
			within := addr & (1<<k.logPage - 1)
			i := 8 * (addr>>k.logPage - k.start>>k.logPage)
			if i >= uint64(len(k.pages)) {
				return nil, faultf(protectionError, "lkey %#x has no page for %#x", key, addr)
			}
			bus, size = be.Uint64(k.pages[i:])&^0xff+within, min(n, int(1<<k.logPage-within))
		}
		piece := d.cfg.DMA(bus, size)
		if piece == nil {
			return nil, faultf(protectionError, "lkey %#x leads outside RAM at %#x", key, bus)
		}
		pieces = append(pieces, piece)
		addr, n = addr+uint64(size), n-size
	}
	return pieces, nil
}

// A pointer is a data segment of a WQE.
type pointer struct {
	size int
	key  uint32
	addr uint64
}

func pointerAt(segment []byte) pointer {
	p := pointer{int(be.Uint32(segment) &^ (1 << 31)), be.Uint32(segment[4:]), be.Uint64(segment[8:])}
	if p.size == 0 {
		p.size = 1 << 31 // what a byte count of zero means to the card
	}
	return p
}

// gather appends the bytes that p points to.
func (d *Device) gather(dst []byte, pd uint32, p pointer) ([]byte, *fault) {
	pieces, f := d.translate(pd, p.key, p.addr, p.size, false)
	for _, piece := range pieces {
		dst = append(dst, piece...)
	}
	return dst, f
}

// scatter writes data at addr.
func (d *Device) scatter(pd, key uint32, addr uint64, data []byte) *fault {
	pieces, f := d.translate(pd, key, addr, len(data), true)
	for _, piece := range pieces {
		data = data[copy(piece, data):]
	}
	return f
}
