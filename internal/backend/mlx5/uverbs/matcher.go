package uverbs

import (
	"cmp"
	"errors"
	"slices"
)

// matchParams is a rule's values or its masks in the card's own layout: the outer
// headers, the tunnel's header, and the inner headers.
type matchParams [matchInnerAt + matchSectionSize]byte

// or sets bits of the field of this width that starts at a bit of a section.
// No field crosses a 32-bit word.
func (p *matchParams) or(section, bit, width int, bits uint32) {
	word := p[section+bit/32*4:]
	bits &= 1<<width - 1
	be.PutUint32(word, be.Uint32(word)|bits<<(32-bit%32-width))
}

type pattern struct{ value, mask matchParams }

func (p *pattern) require(section, bit, width int, value uint32) {
	p.value.or(section, bit, width, value)
	p.mask.or(section, bit, width, 1<<32-1)
}

func newPattern(m *Match) *pattern {
	p := new(pattern)
	m.putMACs(p.value[matchDstMACAt:], p.mask[matchDstMACAt:], p.value[matchSrcMACAt:], p.mask[matchSrcMACAt:])
	if m.vlan != 0 {
		p.require(0, matchVLANBit, 12, uint32(m.vlan))
		if m.serviceTag {
			p.require(0, matchServiceTagBit, 1, 1)
		} else {
			p.require(0, matchCustomerTagBit, 1, 1)
		}
	}
	p.addLayer(0, &m.outer)
	if m.tunnel == gre {
		p.require(0, matchProtocolBit, 8, protocolGRE)
	}
	p.require(0, matchFragmentBit, 1, 0)
	if m.greProtocol != 0 {
		p.require(matchTunnelAt, matchGREProtocolBit, 16, uint32(m.greProtocol))
	}
	switch {
	case !m.hasKey:
	case m.tunnel == gre:
		p.require(matchTunnelAt, matchGREKeyBit, 32, m.key)
	case m.tunnel == vxlan:
		p.require(matchTunnelAt, matchVXLANBit, 24, m.key)
	case m.tunnel == geneve:
		p.require(matchTunnelAt, matchGeneveBit, 24, m.key)
	}
	p.addLayer(matchInnerAt, &m.inner)
	return p
}

func (p *pattern) addLayer(section int, l *layer) {
	// Every card can match the EtherType, and only later ones the IP version.
	if l.etherType != 0 {
		p.require(section, matchEtherTypeBit, 16, uint32(l.etherType))
	} else if l.version != 0 {
		p.require(section, matchVersionBit, 4, uint32(l.version))
	}
	size := 16
	if l.version == 4 {
		size = 4
	}
	address := func(params *matchParams, at int) []byte { return params[section+at+16-size:][:size] }
	l.putAddresses(address(&p.value, matchSrcIPAt), address(&p.mask, matchSrcIPAt), address(&p.value, matchDstIPAt), address(&p.mask, matchDstIPAt))
	if l.protocol != 0 || l.hasUDP {
		p.require(section, matchProtocolBit, 8, uint32(cmp.Or(l.protocol, protocolUDP)))
	}
	if l.hasUDP {
		p.require(section, matchFragmentBit, 1, 0)
		p.value.or(section, matchDstPortBit, 16, uint32(l.port))
		p.mask.or(section, matchDstPortBit, 16, uint32(l.portMask))
	}
}

// sections returns a bit for each section that has a mask.
func (p *pattern) sections() (enabled uint8) {
	for i := range len(p.mask) / matchSectionSize {
		if slices.Max(p.mask[i*matchSectionSize:][:matchSectionSize]) != 0 {
			enabled |= 1 << i
		}
	}
	return enabled
}

// Matchers makes flow rules from matches in the card's own layout, which can say
// more than specifications can. Its rules take no fragment, unless that is inside
// a tunnel and the match names no UDP header there. It is for one goroutine.
type Matchers struct {
	context *Context
	// The kernel keeps a mask and a priority as an object. They are few.
	objects map[matcherKey]Handle
}

type matcherKey struct {
	mask     matchParams
	priority uint16
}

// NewMatchers asks nothing of the kernel yet.
func (c *Context) NewMatchers() *Matchers {
	return &Matchers{context: c, objects: map[matcherKey]Handle{}}
}

func (ms *Matchers) matcherFor(p *pattern, priority uint16) (Handle, error) {
	key := matcherKey{p.mask, priority}
	if matcher, ok := ms.objects[key]; ok {
		return matcher, nil
	}
	r := newRequest(objectMatcher, methodCreateMatcher)
	r.subject = FlowRule
	handle := r.handle(attrMatcherHandle, 0)
	r.input(attrMatcherMask, p.mask[:])
	r.input(attrMatcherType, raw(&priority)) // the first kind, which is an ordinary rule
	r.input(attrMatcherSections, []byte{p.sections()})
	if err := ms.context.send("creating a flow matcher", r); err != nil {
		return 0, err
	}
	ms.objects[key] = Handle(handle.data)
	return Handle(handle.data), nil
}

// CreateFlow is like [Context.CreateFlow]. The counter may be nil.
func (ms *Matchers) CreateFlow(qp Queue, m Match, priority uint16, tag uint32, counter *FlowCounter) (Handle, error) {
	return ms.create(m, priority, func(r *request) {
		r.handle(attrFlowQP, qp.Handle)
		r.input(attrFlowTag, raw(&tag))
		if counter != nil {
			r.input(attrFlowCounters, raw(&counter.handle))
		}
	})
}

// CreateExemption makes a rule that gives what matches to the kernel's own driver.
func (ms *Matchers) CreateExemption(m Match, priority uint16) (Handle, error) {
	return ms.create(m, priority, func(r *request) { r.constant(attrFlowFlags, flowToKernel) })
}

func (ms *Matchers) create(m Match, priority uint16, addActions func(*request)) (Handle, error) {
	p := newPattern(&m)
	matcher, err := ms.matcherFor(p, priority)
	if err != nil {
		return 0, err
	}
	r := newRequest(objectFlow, methodCreateFlow)
	r.subject = FlowRule
	handle := r.handle(attrFlowHandle, 0)
	r.input(attrFlowValue, p.value[:])
	r.handle(attrFlowMatcher, matcher)
	addActions(r)
	err = ms.context.send("creating a flow rule", r)
	return Handle(handle.data), err
}

// Close frees the matchers. Their rules must have been destroyed.
func (ms *Matchers) Close() (err error) {
	for _, matcher := range ms.objects {
		r := newRequest(objectMatcher, methodDestroyMatcher)
		r.handle(attrMatcherHandle, matcher)
		err = errors.Join(err, goneIsDone(ms.context.send("freeing a flow matcher", r)))
	}
	clear(ms.objects)
	return err
}
