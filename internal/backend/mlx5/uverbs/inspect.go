package uverbs

// This file serves the self-test.

// ResetQPUnqueried is ResetQP without its query, so that the kernel tells
// firmware the state that it last saw.
func (c *Context) ResetQPUnqueried(q Queue) error {
	req := modifyQP{qpHandle: uint32(q.Handle), qpState: qpReset, attrMask: qpAttrState}
	return c.invoke("resetting a send queue", command{number: cmdModifyQP, in: raw(&req)})
}
