package nic

import "github.com/millrace-io/millrace/test/vm/ifc"

// With DEVX a process writes firmware commands itself. It may not name physical
// pages, so its queues lie in umems: ranges that the kernel has pinned for it.
type umem struct {
	pages   []byte
	logPage uint32
	offset  uint64
}

func (d *Device) createUmem(in, out ifc.View) {
	c := in.Sub("umem")
	u := &umem{logPage: c.Get("log_page_size"), offset: c.Get64("page_offset")}
	u.pages = c.Bytes("mtt")[:8*c.Get64("num_of_mtt")]
	d.create(kindUmem, out, u)
}

// A placement says where a queue or a doorbell record is, if it is in a umem.
type placement struct {
	inUmem bool
	id     uint32
	offset uint64
}

// umemRing maps size bytes of a umem, and adds the umem to uses.
func (d *Device) umemRing(p placement, size, alignment uint64, uses *[]*object) ring {
	o := d.need(kindUmem, p.id)
	u := o.state.(*umem)
	if (u.offset+p.offset)%alignment != 0 || p.offset>>48 != 0 {
		refuse(badParameter, "offset %#x in umem %#x", p.offset, p.id)
	}
	*uses = append(*uses, o)
	return d.mapRing(u.pages, u.logPage, u.offset+p.offset, size)
}

// placeRing maps a queue from its umem, or else from the command's page list.
func (d *Device) placeRing(p placement, list []byte, logPage, quantized uint32, size uint64, uses *[]*object) ring {
	if p.inUmem {
		return d.umemRing(p, size, 64, uses)
	}
	return d.mapRing(list, logPage, pageOffset(quantized, logPage), size)
}

// placeRecord maps a doorbell record; outside a umem, offset is its address.
func (d *Device) placeRecord(p placement, uses *[]*object) record {
	if p.inUmem {
		return d.umemRing(p, 8, 8, uses).at(0, 8)
	}
	return d.mapRecord(p.offset)
}
