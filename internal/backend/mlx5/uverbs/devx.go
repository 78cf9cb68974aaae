package uverbs

// A CounterSet is a set of the card's queue counters that is ours alone. Making
// one needs Caps.DEVX. A card has at most 255.
type CounterSet struct {
	handle Handle
	id     uint8
}

func (c *Context) firmware(op string, method uint16, h Handle, opcode uint16, in, out []byte) (Handle, error) {
	be.PutUint16(in, opcode)
	r := newRequest(objectDEVX, method)
	handle := r.handle(attrDEVXHandle, h)
	r.input(attrDEVXIn, in)
	r.output(attrDEVXOut, out)
	err := c.send(op, r)
	return Handle(handle.data), err
}

// AllocCounters makes a counter set.
func (c *Context) AllocCounters() (CounterSet, error) {
	out := make([]byte, allocOutSize)
	handle, err := c.firmware("allocating a drop counter", methodDEVXCreate, 0, opAllocCounters, make([]byte, allocInSize), out)
	return CounterSet{handle, out[allocSetAt]}, err
}

// FreeCounters undoes AllocCounters.
func (c *Context) FreeCounters(set CounterSet) error {
	return c.destroyDEVX("freeing a drop counter", set.handle)
}

func (c *Context) destroyDEVX(op string, object Handle) error {
	r := newRequest(objectDEVX, methodDEVXDestroy)
	r.handle(attrDEVXHandle, object)
	return goneIsDone(c.send(op, r))
}

// AttachCounters moves a ready receive queue from the port's default set to ours.
// The kernel moves it back each time that it goes from reset to ready.
func (c *Context) AttachCounters(wq Queue, set CounterSet) error {
	in := make([]byte, modifyInSize)
	be.PutUint32(in[modifyQueueAt:], firmwareRQReady<<28|wq.Number)
	be.PutUint64(in[modifyMaskAt:], modifyCounters)
	in[modifyStateAt], in[modifySetAt] = firmwareRQReady<<4, set.id
	_, err := c.firmware("attaching a drop counter", methodDEVXModify, wq.Handle, opModifyRQ, in, make([]byte, modifyOutSize))
	return err
}

// OutOfBuffer reads a set's count of packets that found no buffer.
func (c *Context) OutOfBuffer(set CounterSet) (uint32, error) {
	in, out := make([]byte, queryInSize), make([]byte, queryOutSize)
	in[querySetAt] = set.id
	_, err := c.firmware("reading a drop counter", methodDEVXQuery, set.handle, opQueryCounters, in, out)
	return be.Uint32(out[queryOutOfBufferAt:]), err
}

// A FlowCounter counts the packets that meet the rules which name it. Making one
// needs Caps.DEVX.
type FlowCounter struct {
	handle Handle
	id     uint32
}

// AllocFlowCounter makes a flow counter.
func (c *Context) AllocFlowCounter() (FlowCounter, error) {
	out := make([]byte, allocFlowOutSize)
	handle, err := c.firmware("allocating a flow counter", methodDEVXCreate, 0, opAllocFlowCounter, make([]byte, allocFlowInSize), out)
	return FlowCounter{handle, be.Uint32(out[allocFlowIDAt:])}, err
}

// FreeFlowCounter undoes AllocFlowCounter. Its rules must have been destroyed.
func (c *Context) FreeFlowCounter(counter FlowCounter) error {
	return c.destroyDEVX("freeing a flow counter", counter.handle)
}

// FlowPackets reads a flow counter.
func (c *Context) FlowPackets(counter FlowCounter) (uint64, error) {
	in, out := make([]byte, queryFlowInSize), make([]byte, queryFlowOutSize)
	be.PutUint32(in[queryFlowIDAt:], counter.id)
	_, err := c.firmware("reading a flow counter", methodDEVXQuery, counter.handle, opQueryFlowCounter, in, out)
	return be.Uint64(out[queryFlowPacketsAt:]), err
}
