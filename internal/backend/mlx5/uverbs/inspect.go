package uverbs

// This file serves the self-test.

// From narrows a match that starts with Ethernet to one source address.
func (m Match) From(src [6]byte) Match {
	specs := []byte(m.specs)
	var filter ethernetFilter
	valueAt := len(raw(&specHeader{})) + len(filter.dstMAC) // src_mac follows dst_mac
	copy(specs[valueAt:], src[:])
	fill(specs[valueAt+len(raw(&filter)):][:len(src)], true)
	m.specs = string(specs)
	return m
}

// ResetQPUnqueried is ResetQP without its query, so that the kernel tells
// firmware the state that it last saw.
func (c *Context) ResetQPUnqueried(q Queue) error {
	req := modifyQP{qpHandle: uint32(q.Handle), qpState: qpReset, attrMask: qpAttrState}
	return c.invoke("resetting a send queue", command{number: cmdModifyQP, in: raw(&req)})
}
