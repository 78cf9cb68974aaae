package softnic

import (
	"slices"

	"golang.org/x/sys/unix"
)

// From rdma/mlx5_user_ioctl_cmds.h.
const (
	objectFlow, objectMatcher = 9, 0x1003

	attrMatcherHandle, attrMatcherMask, attrMatcherType, attrMatcherSections = 0x1000, 0x1001, 0x1002, 0x1003

	attrFlowHandle, attrFlowValue, attrFlowQP      = 0x1000, 0x1001, 0x1002
	attrFlowMatcher, attrFlowTag, attrFlowCounters = 0x1004, 0x1006, 0x1007

	attrFlowFlags, defaultMiss = 0x1009, 1

	matchParamsSize, sectionSize = 640, 64
)

// A matcher is a mask in the card's layout, with a priority. The kernel checks
// neither until a rule uses them.
type matcher struct {
	object
	mask     fields
	sections uint8
	priority uint16
}

func (ctx *context) createMatcher(attrs map[uint16]attribute) error {
	return ctx.call(CreateMatcher, false, func() error {
		if ctx.card.cfg.NoMatchers {
			return unix.EPROTONOSUPPORT // asking is no mistake
		}
		m := &matcher{sections: attrs[attrMatcherSections].input()[0], priority: fields(attrs[attrMatcherType].input()).u16(0)}
		m.mask, _ = sized(attrs[attrMatcherMask].input(), matchParamsSize)
		native.PutUint64(attrs[attrMatcherHandle][8:], uint64(ctx.add(m, "matcher")))
		return nil
	})
}

func (ctx *context) destroyMatcher(attrs map[uint16]attribute) error {
	return ctx.call(DestroyMatcher, true, func() error { return ctx.destroy(uint32(attrs[attrMatcherHandle].data()), "matcher") })
}

// createMatchedFlow follows the handler of MLX5_IB_METHOD_CREATE_FLOW, and raw_fs_rule_add.
func (ctx *context) createMatchedFlow(attrs map[uint16]attribute) error {
	return ctx.call(CreateFlow, false, func() error {
		m, err := lookup[*matcher](ctx, uint32(attrs[attrFlowMatcher].data()))
		if err != nil {
			return err
		}
		rule := new(flowRule)
		uses := []resource{m}
		switch qp, flags := attrs[attrFlowQP], attrs[attrFlowFlags]; {
		case qp != nil && flags == nil:
			rule.qp, err = lookup[*rssQP](ctx, uint32(qp.data()))
			if err != nil {
				return err
			}
			uses = append(uses, rule.qp)
		case qp != nil || flags == nil || flags.data() != defaultMiss:
			return refuse(unix.EINVAL, "a rule leads either to a queue pair or to the kernel")
		}
		if counters := attrs[attrFlowCounters]; counters != nil {
			rule.counter, err = lookup[*flowCounter](ctx, uint32(counters.data()))
			if err != nil {
				return err
			}
			uses = append(uses, rule.counter)
		}
		s := specs{cfg: &ctx.card.cfg}
		if tag := attrs[attrFlowTag]; tag != nil {
			s.tag = uint32(tag.data())
			s.hasTag = true
		}
		switch {
		case ctx.card.cfg.NoNetRaw:
			return refuse(unix.EPERM, "needs CAP_NET_RAW")
		case s.tag >= 1<<24:
			return refuse(unix.EINVAL, "tag %#x", s.tag)
		case m.priority > lastPriority:
			return refuse(unix.ENOMEM, "priority %d", m.priority)
		}
		value, _ := sized(attrs[attrFlowValue].input(), matchParamsSize)
		if err := s.readParams(value, m); err != nil {
			return err
		}
		if err := ctx.card.install(rule, &s, m.priority); err != nil {
			return err
		}
		native.PutUint64(attrs[attrFlowHandle][8:], uint64(ctx.add(rule, "flow", uses...)))
		return nil
	})
}

// readParams reads a struct mlx5_ifc_fte_match_param_bits.
func (s *specs) readParams(value []byte, m *matcher) error {
	for i := range value {
		if value[i]&^m.mask[i] != 0 {
			return refuse(unix.EINVAL, "byte %d of the match has value bits outside its mask", i)
		}
		if m.mask[i] != 0 && m.sections>>(i/sectionSize)&1 == 0 {
			return refuse(unix.EINVAL, "byte %d of the mask is in a section that is not enabled", i)
		}
	}
	v6 := [2]bool{isIPv6(value), isIPv6(value[2*sectionSize:])}
	s.value, _ = keyFromParams(value, v6)
	var rest []byte
	s.mask, rest = keyFromParams(m.mask, v6)
	if !zero(rest) {
		return refuse(unix.EINVAL, "the mask has a field that this card cannot match")
	}
	s.multicast = s.value[keyDstMAC]&1 != 0 // raw_fs_is_multicast
	return s.checkParser()
}

func isIPv6(headers []byte) bool {
	return be.Uint16(headers[6:]) == typeIPv6 || headers[18]>>1&0xf == 6
}

// keyFromParams also returns the parameters without the bits that it knows.
func keyFromParams(params []byte, v6 [2]bool) (k key, rest []byte) {
	rest = slices.Clone(params)
	move := func(to, from, size int) {
		copy(k[to:][:size], rest[from:])
		clear(rest[from:][:size])
	}
	for depth, from := range [2]int{0, 2 * sectionSize} {
		to := depth * layerSize
		move(to+keySrcMAC, from, 6)
		move(to+keyEtherType, from+6, 2)
		move(to+keyDstMAC, from+8, 6)
		move(to+keyTagTCI, from+14, 2)
		move(to+keyProtocol, from+16, 1)
		flags := rest[from+18]
		rest[from+18] &= 1
		k[to+keyTagged] = bit(flags&0x80 != 0, customerTag) | bit(flags&0x40 != 0, serviceTag)
		k[to+keyFragment] = flags >> 5 & 1
		k[to+keyVersion] = flags >> 1 & 0xf
		move(to+keySrcPort, from+28, 4)
		size := 4 + int(bit(v6[depth], 12))
		move(to+keySrcIP, from+48-size, size)
		move(to+keyDstIP, from+64-size, size)
	}
	move(keyGREProtocol, sectionSize+14, 6)
	move(keyVXLAN, sectionSize+20, 3)
	move(keyGeneve, sectionSize+24, 3)
	return k, rest
}

// A flowCounter is made through DEVX, and counts the frames that meet its rules.
type flowCounter struct {
	object
	id             uint32
	packets, bytes uint64
}

func (ctx *context) allocFlowCounter(handle attribute, in, out []byte) error {
	if !zero(in[8:]) {
		return firmwareRefuses(out, statusBadParameter, "reserved fields are set, or it asks for a bulk")
	}
	counter := &flowCounter{id: ctx.card.nextNumber()}
	be.PutUint32(out[8:], counter.id)
	native.PutUint64(handle[8:], uint64(ctx.add(counter, kindDEVX)))
	return nil
}

func (ctx *context) queryFlowCounter(handle attribute, in, out []byte) error {
	counter, err := lookup[*flowCounter](ctx, uint32(handle.data()))
	switch {
	case err != nil:
		return err
	case be.Uint32(in[28:]) != counter.id:
		return refuse(unix.EINVAL, "counter %#x is not the handle's", be.Uint32(in[28:]))
	case !zero(in[8:28]):
		return firmwareRefuses(out, statusBadParameter, "reserved fields are set, or it asks for a bulk")
	}
	be.PutUint64(out[16:], counter.packets)
	be.PutUint64(out[24:], counter.bytes)
	return nil
}
