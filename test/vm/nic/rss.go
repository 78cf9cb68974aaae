package nic

import "github.com/millrace-io/millrace/test/vm/ifc"

const (
	logMaxRQT    = 11
	hashToeplitz = 2
)

// An rqt is an indirection table.
type rqt struct {
	capacity uint32
	queues   []*rq
}

func (d *Device) fillRQT(t *rqt, ctx ifc.View) (uses []*object) {
	n, list := ctx.Get("rqt_actual_size"), ctx.Bytes("rq_num")
	if n == 0 || n&(n-1) != 0 || n > t.capacity || t.capacity > 1<<logMaxRQT || len(list) < 4*int(n) {
		refuse(badParameter, "%d entries in a table for %d", n, t.capacity)
	}
	var queues []*rq
	for i := uint32(0); i < n; i++ {
		o := d.need(kindRQ, be.Uint32(list[4*i:])&0xffffff)
		uses, queues = append(uses, o), append(queues, o.state.(*rq))
	}
	t.queues = queues
	return uses
}

func (d *Device) createRQT(in, out ifc.View) {
	t := &rqt{capacity: in.Get("rqt_context.rqt_max_size")}
	d.create(kindRQT, out, t, d.fillRQT(t, in.Sub("rqt_context"))...)
}

func (d *Device) modifyRQT(in, _ ifc.View) {
	o := d.need(kindRQT, in.Get("rqtn"))
	o.use(d.fillRQT(o.state.(*rqt), in.Sub("ctx"))...)
}

// A tir sends the packets that flow entries give it to one RQ, or by hash to
// those of an rqt.
type tir struct {
	table        *rqt
	tunnels      bool
	domain       uint32
	selfLoopback uint32
	function     uint32
	key          []byte
	outer, inner selector
}

// A selector says which fields enter the hash, and of which protocols.
type selector struct {
	version  int
	protocol byte
	fields   uint32 // from bit 0: source and destination address, then ports
}

func newSelector(v ifc.View) selector {
	s := selector{4, protoTCP, v.Get("selected_fields")}
	if v.Is("l3_prot_type") {
		s.version = 6
	}
	if v.Is("l4_prot_type") {
		s.protocol = protoUDP
	}
	return s
}

func (t *tir) setHash(ctx ifc.View) {
	t.function, t.key = ctx.Get("rx_hash_fn"), ctx.Bytes("rx_hash_toeplitz_key")
	t.outer, t.inner = newSelector(ctx.Sub("rx_hash_field_selector_outer")), newSelector(ctx.Sub("rx_hash_field_selector_inner"))
}

func (d *Device) createTIR(in, out ifc.View) {
	ctx := in.Sub("ctx")
	t := &tir{tunnels: ctx.Is("tunneled_offload_en"), domain: ctx.Get("transport_domain"), selfLoopback: ctx.Get("self_lb_block")}
	if t.tunnels && d.cfg.HideGRE {
		refuse(badParameter, "tunnel offload without the capability")
	}
	var target *object
	if indirect := ctx.Is("disp_type"); indirect {
		target = d.need(kindRQT, ctx.Get("indirect_table"))
		t.table = target.state.(*rqt)
		t.setHash(ctx)
	} else {
		target = d.need(kindRQ, ctx.Get("inline_rqn"))
		t.table = &rqt{queues: []*rq{target.state.(*rq)}}
	}
	d.create(kindTIR, out, t, target, d.need(kindDomain, t.domain))
}

func (d *Device) modifyTIR(in, _ ifc.View) {
	t := d.need(kindTIR, in.Get("tirn")).state.(*tir)
	if in.Is("bitmask.self_lb_en") {
		t.selfLoopback = in.Get("ctx.self_lb_block")
	}
	if in.Is("bitmask.hash") {
		t.setHash(in.Sub("ctx"))
	}
}

func (d *Device) dispatch(t *tir, p *packet, tag uint32) {
	a := arrival{packet: p, tag: tag, tunnels: t.tunnels}
	h, s := &p.outer, t.outer
	if t.inner.fields != 0 && p.innermost(t.tunnels) == &p.inner {
		h, s = &p.inner, t.inner
	}
	var input []byte
	if input, a.hashType = s.input(h); t.function == hashToeplitz {
		a.hash = toeplitz(t.key, input)
	} else {
		for _, b := range input { // stands in for the card's XOR function
			a.hash ^= uint32(b)
		}
	}
	d.deliver(t.table.queues[int(a.hash)&(len(t.table.queues)-1)], a)
}

// input returns the bytes to hash, and the CQE's description of them.
func (s selector) input(h *headers) (input []byte, hashType byte) {
	if h.version != s.version {
		return nil, 0
	}
	parts := [][]byte{h.src, h.dst}
	if s.fields&3 != 0 {
		hashType = 1 << 2 << bit(h.version == 6)
	}
	if s.fields&12 != 0 && h.hasPorts() && h.protocol == s.protocol {
		parts = append(parts, h.frame[h.l4:][:2], h.frame[h.l4+2:][:2])
		hashType |= 1 << 6 << bit(h.protocol == protoUDP)
	}
	for i, part := range parts {
		if s.fields>>i&1 != 0 {
			input = append(input, part...)
		}
	}
	return input, hashType
}

func toeplitz(key, input []byte) (hash uint32) {
	for i, b := range input {
		window := uint64(be.Uint32(key[i:]))<<8 | uint64(key[i+4])
		for j := 0; j < 8; j++ {
			if b<<j&0x80 != 0 {
				hash ^= uint32(window >> (8 - j))
			}
		}
	}
	return hash
}
