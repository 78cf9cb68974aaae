package softnic

import (
	"cmp"
	"slices"

	"golang.org/x/sys/unix"
)

const (
	objectDEVX                              = 0x1001
	attrDEVXHandle, attrDEVXIn, attrDEVXOut = 0x1000, 0x1001, 0x1002

	// From linux/mlx5/mlx5_ifc.h and device.h.
	opAllocCounters, opQueryCounters, opModifyRQ    = 0x771, 0x773, 0x909
	opAllocFlowCounter, opQueryFlowCounter          = 0x939, 0x93b
	statusBadParameter, statusLimit, statusBadState = 0x3, 0x8, 0x9

	kindDEVX = "counter"

	firstCounterSet, counterSetIDs = 2, 256 // the kernel has the first
)

// A counterSet is a set of queue counters that was made through DEVX.
type counterSet struct {
	object
	context     *context
	outOfBuffer uint32
}

// A firmwareCommand is one of the few that this card takes by DEVX.
type firmwareCommand struct {
	call    Call
	opcode  uint16
	in, out int
	run     func(ctx *context, handle attribute, in, out []byte) error
}

// firmwareMethod follows the DEVX_OBJ handlers in the kernel's devx.c.
func firmwareMethod(commands ...firmwareCommand) method {
	const header = 16
	return method{map[uint16]attrSpec{
		attrDEVXHandle: {mandatory: true}, attrDEVXIn: {header, anySize, true, false}, attrDEVXOut: {header, anySize, true, true},
	}, func(ctx *context, attrs map[uint16]attribute) error {
		opcode := be.Uint16(attrs[attrDEVXIn].input())
		cmd := commands[max(0, slices.IndexFunc(commands, func(c firmwareCommand) bool { return c.opcode == opcode }))]
		return ctx.call(cmd.call, false, func() error {
			in, out := attrs[attrDEVXIn].input(), make([]byte, attrs[attrDEVXOut].size())
			switch {
			case !ctx.devx:
				return refuse(unix.EINVAL, "the context was made without DEVX")
			case be.Uint16(in) != cmd.opcode || !zero(in[4:8]):
				return refuse(unix.EINVAL, "opcode %#x, or a tunnel or modifier", be.Uint16(in))
			case len(in) < cmd.in || len(out) < cmd.out:
				return refuse(unix.EREMOTEIO, "the command or its response is too short")
			}
			err := cmd.run(ctx, attrs[attrDEVXHandle], in, out)
			if err == nil || out[0] != 0 {
				attrs[attrDEVXOut].write(out)
			}
			return err
		})
	}}
}

func firmwareRefuses(out []byte, status uint8, why string) error {
	out[0] = status
	return refuse(unix.EREMOTEIO, "%s", why)
}

func (ctx *context) allocCounters(handle attribute, in, out []byte) error {
	c := ctx.card
	if !zero(in[8:]) {
		return firmwareRefuses(out, statusBadParameter, "reserved fields are set")
	}
	ids := c.counterSets[firstCounterSet:]
	free := slices.Index(ids[:min(cmp.Or(c.cfg.CounterSets, len(ids)), len(ids))], nil)
	if free < 0 {
		out[0] = statusLimit
		return unix.EREMOTEIO // running out is no mistake
	}
	set := &counterSet{context: ctx}
	ids[free], out[11] = set, uint8(firstCounterSet+free)
	set.onDestroy(func() { ids[free] = nil })
	native.PutUint64(handle[8:], uint64(ctx.add(set, kindDEVX)))
	return nil
}

func (ctx *context) freeCounters(attrs map[uint16]attribute) error {
	return ctx.call(FreeCounters, true, func() error { return ctx.destroy(uint32(attrs[attrDEVXHandle].data()), kindDEVX) })
}

func (ctx *context) queryCounters(handle attribute, in, out []byte) error {
	const clearBit = 0x80
	set, err := lookup[*counterSet](ctx, uint32(handle.data()))
	switch {
	case err != nil:
		return err
	case ctx.card.counterSets[in[31]] != set:
		return refuse(unix.EINVAL, "set %d is not the handle's", in[31])
	case !zero(in[8:24]) || in[24]&^clearBit != 0 || !zero(in[25:31]):
		return firmwareRefuses(out, statusBadParameter, "reserved fields are set")
	}
	if be.PutUint32(out[48:], set.outOfBuffer); in[24] == clearBit {
		set.outOfBuffer = 0
	}
	return nil
}

// attachCounters takes the MODIFY_RQ of __mlx5_ib_qp_set_raw_qp_counter, and no other.
func (ctx *context) attachCounters(handle attribute, in, out []byte) error {
	const changeCounters, ready = 8, stateReady << 4
	q, err := lookup[*workQueue](ctx, uint32(handle.data()))
	set := ctx.card.counterSets[in[44]]
	switch {
	case err != nil:
		return err
	case be.Uint32(in[8:])&indexMask != q.number:
		return refuse(unix.EINVAL, "queue %#x is not the handle's", be.Uint32(in[8:])&indexMask)
	case be.Uint64(in[16:]) != changeCounters || in[33] != ready || !zero(in[12:16]) || !zero(in[24:33]) || !zero(in[34:44]) || !zero(in[45:]):
		return firmwareRefuses(out, statusBadParameter, "it changes more than the counter set, or less")
	case set == nil || set.context != ctx:
		return firmwareRefuses(out, statusBadParameter, "the counter set is not this context's")
	case in[8] != ready || q.state == stateReset:
		return firmwareRefuses(out, statusBadState, "the queue is not ready, or is not said to be")
	case q.state == stateError:
		out[0] = statusBadState
		return unix.EREMOTEIO // a driver cannot know that
	}
	q.countOn(set)
	return nil
}

// countOn moves a queue to a set, or with nil to the port's.
func (q *workQueue) countOn(set *counterSet) {
	if q.counters != nil {
		q.counters.users--
	}
	q.counters = set
	if set != nil {
		set.users++
	}
}

func (q *workQueue) outOfBuffer() *uint32 {
	if q.counters != nil {
		return &q.counters.outOfBuffer
	}
	return &q.cq.context.card.outOfBuffer
}

// SetTileOutOfBuffer sets the drop counter that a tile's receive queue is on.
func (c *Card) SetTileOutOfBuffer(tile int, n uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	*queueOf[*workQueue](c, tile).outOfBuffer() = n
}
