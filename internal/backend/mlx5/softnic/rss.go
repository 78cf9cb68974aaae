package softnic

import (
	"golang.org/x/sys/unix"
)

// From enum mlx5_rx_hash_fields. Each pair is a source bit and a destination bit.
const (
	hashIPv4, hashIPv6, hashTCP, hashUDP = 0x03, 0x0c, 0x30, 0xc0
	hashSPI                              = 0x100
	hashInner                            = 1 << 31

	toeplitz = 1
	keySize  = 40
)

type table struct {
	object
	queues []*workQueue
}

func (r *request) createTable() error {
	log := r.in.u32(4)
	switch {
	case r.in.u32(0) != 0:
		return refuse(unix.EOPNOTSUPP, "comp_mask is set")
	case log > maxTableLog:
		return refuse(unix.EINVAL, "2^%d entries", log)
	case len(r.tail) < 4<<log:
		return refuse(unix.ENOSPC, "too few handles")
	case !zero(r.tail[4<<log:]):
		return refuse(unix.EOPNOTSUPP, "too many handles")
	}
	t := new(table)
	var uses []resource
	for i := range 1 << log {
		q, err := lookup[*workQueue](r.context, fields(r.tail).u32(4*i))
		if err != nil {
			return err
		}
		t.queues, uses = append(t.queues, q), append(uses, q)
	}
	r.out.put32(4, uint32(len(r.out)), r.add(t, "table", uses...), r.card.nextNumber())
	return nil
}

// A rssQP is an RSS queue pair.
type rssQP struct {
	object
	table         *table
	fields        uint64
	tunnelOffload bool
	context       *context
	hearsItself   uint32 // the kinds of its context's own frames that it takes
	// terms holds what each value of each input byte adds to the hash.
	terms [keySize - 4][256]uint32
}

// createRSS follows create_rss_raw_qp_tir.
func (r *request) createRSS(pd *domain) (err error) {
	const tunnelOffloads = 4
	in := r.driverIn
	h := &rssQP{fields: in.u64(0), tunnelOffload: in.u32(148)&tunnelOffloads != 0, context: r.context, hearsItself: in.u32(148) & (loopUnicast | loopMulticast)}
	if h.table, err = lookup[*table](r.context, r.in.u32(56)); err != nil {
		return err
	}
	has := func(bits uint64) bool { return h.fields&bits != 0 }
	switch {
	case r.driverInSize < len(in) || r.driverOutSize < 4 || !zero(r.in[24:32]) || r.in.u32(36) != 0:
		return refuse(unix.EINVAL, "the request is short, or asks for queues of its own")
	case in.u32(148)&^(tunnelOffloads|loopUnicast|loopMulticast) != 0 || h.tunnelOffload && r.card.cfg.NoGRE:
		return refuse(unix.EINVAL, "flags %#x", in.u32(148))
	case in.u32(144) != 0 || in[8] != toeplitz || has(hashInner) && !h.tunnelOffload:
		return refuse(unix.EOPNOTSUPP, "wrong comp_mask or hash function, or inner hashing without tunnel offloads")
	case in[9] != keySize || has(hashIPv4) && has(hashIPv6) || has(hashTCP) && has(hashUDP) || has(hashSPI) && has(hashTCP|hashUDP) || h.fields == 0 && len(h.table.queues) > 1:
		return refuse(unix.EINVAL, "a key of %d bytes over fields %#x", in[9], h.fields)
	}
	r.tolerate(!zero(r.in[32:44]), "sizes of a send side are set")
	if err := r.card.refusal(CreateInnerRSS); err != nil && has(hashInner) {
		return err
	}
	if err := r.card.refusal(CreateLoopbackRSS); err != nil && h.hearsItself != 0 {
		return err
	}
	for i := range h.terms {
		window := be.Uint64(in[16+i:])
		for value := range 256 {
			for b := range 8 {
				if value&(0x80>>b) != 0 {
					h.terms[i][value] ^= uint32(window << b >> 32)
				}
			}
		}
	}
	if c := r.card; h.hearsItself != 0 {
		c.loopUsers++
		h.onDestroy(func() { c.loopUsers-- })
	}
	r.out.put32(0, r.add(h, "QP", pd, h.table))
	return nil
}

// hash returns 0 for a frame without the IP header that the queue pair asks for.
func (h *rssQP) hash(p *parsed) (hash uint32, hashType uint8) {
	depth := outer
	if h.fields&hashInner != 0 {
		depth = inner
	}
	l, key := &p.layers[depth], p.key[depth*layerSize:][:layerSize]
	size, addresses, ports := 4, h.fields&hashIPv4, h.fields&hashUDP>>6
	hashType = 1 << 2
	if l.version == 6 {
		size, addresses, hashType = 16, h.fields&hashIPv6>>2, 2<<2
	}
	if l.version == 0 || addresses == 0 {
		return 0, 0
	}
	terms := h.terms[:]
	add := func(wanted uint64, field []byte) {
		if wanted != 0 {
			for i, b := range field {
				hash ^= terms[i][b]
			}
			terms = terms[len(field):]
		}
	}
	add(addresses&1, key[keySrcIP:][:size])
	add(addresses&2, key[keyDstIP:][:size])
	if l.hasUDP && ports != 0 {
		add(ports&1, key[keySrcPort:][:2])
		add(ports&2, key[keyDstPort:][:2])
		hashType |= 2 << 6
	}
	return hash, hashType
}
