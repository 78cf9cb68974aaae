package softnic

import (
	"golang.org/x/sys/unix"
)

// The attributes of UVERBS_METHOD_INVOKE_WRITE.
const (
	attrCoreIn, attrCoreOut, attrCommand = 0, 1, 2
	attrDriverIn, attrDriverOut          = 0x1000, 0x1001
)

// The card's limits.
const (
	maxQueue     = 1 << 15
	maxCQ        = 1 << 22
	maxTableLog  = 11
	maxSendEntry = 1024
	vectors      = 4
)

// A request is one command of the write interface. Its structs have their full
// sizes, whatever the caller gave.
type request struct {
	*context
	name                        Call
	in, out                     fields
	tail                        []byte // what follows in
	driverIn, driverOut         fields
	driverInSize, driverOutSize int // as given
}

// tolerate records a mistake that a kernel would let pass.
func (r *request) tolerate(mistake bool, why string) {
	if mistake {
		r.card.fault("%s: %s, which the kernel lets pass", r.name, why)
	}
}

// A command has the sizes of uverbs_def_write_intf and of the provider's structs.
type command struct {
	call                Call
	minIn, in           int
	minOut, out         int
	minDriver, driverIn int
	driverOut           int
	run                 func(*request) error
	destroys            string // a kind of object, in place of run
	handleAt            int
}

const extended = 1 << 31

var commands = map[uint64]command{
	0:             {call: GetContext, minIn: 8, in: 8, minOut: 8, out: 8, minDriver: 16, driverIn: 32, driverOut: 72, run: (*request).getContext},
	extended | 1:  {call: QueryDevice, minIn: 8, in: 8, minOut: 184, out: 304, driverOut: 112, run: (*request).queryDevice},
	2:             {call: QueryPort, minIn: 16, in: 16, minOut: 40, out: 40, run: (*request).queryPort},
	3:             {call: AllocPD, minIn: 8, in: 8, minOut: 4, out: 4, driverOut: 4, run: (*request).allocPD},
	4:             {call: DeallocPD, minIn: 4, in: 4, destroys: "PD"},
	9:             {call: RegMR, minIn: 40, in: 40, minOut: 12, out: 12, run: (*request).regMR},
	13:            {call: DeregMR, minIn: 4, in: 4, destroys: "MR"},
	17:            {call: CreateChannel, minIn: 8, in: 8, minOut: 4, out: 4, run: (*request).createChannel},
	18:            {call: CreateCQ, minIn: 32, in: 32, minOut: 8, out: 8, minDriver: 22, driverIn: 32, driverOut: 4, run: (*request).createCQ},
	20:            {call: DestroyCQ, minIn: 16, in: 16, minOut: 8, out: 8, destroys: "CQ", handleAt: 8},
	24:            {call: CreateQP, minIn: 56, in: 56, minOut: 32, out: 32, minDriver: 48, driverIn: 152, driverOut: 40, run: (*request).createPlainQP},
	extended | 24: {call: CreateQP, minIn: 52, in: 64, minOut: 40, out: 40, minDriver: 48, driverIn: 152, driverOut: 40, run: (*request).createQP},
	25:            {call: QueryQP, minIn: 16, in: 16, minOut: 128, out: 128, run: (*request).queryQP},
	26:            {call: ModifyQP, minIn: 112, in: 112, run: (*request).modifyQP},
	27:            {call: DestroyQP, minIn: 16, in: 16, minOut: 4, out: 4, destroys: "QP", handleAt: 8},
	extended | 50: {call: CreateFlow, minIn: 24, in: 24, minOut: 8, out: 8, run: (*request).createFlow},
	extended | 51: {call: DestroyFlow, minIn: 8, in: 8, destroys: "flow", handleAt: 4},
	extended | 52: {call: CreateWQ, minIn: 32, in: 40, minOut: 24, out: 24, minDriver: 40, driverIn: 48, driverOut: 8, run: (*request).createWQ},
	extended | 53: {call: ModifyWQ, minIn: 16, in: 24, minDriver: 8, driverIn: 8, run: (*request).modifyWQ},
	extended | 54: {call: DestroyWQ, minIn: 8, in: 8, minOut: 16, out: 16, destroys: "WQ", handleAt: 4},
	extended | 55: {call: CreateTable, minIn: 8, in: 8, minOut: 16, out: 16, run: (*request).createTable},
	extended | 56: {call: DestroyTable, minIn: 8, in: 8, destroys: "table", handleAt: 4},
}

// sized returns the first size bytes of b, filled out with zeros, and the rest.
func sized(b []byte, size int) (head fields, rest []byte) {
	head = make(fields, size)
	return head, b[copy(head, b):]
}

func (ctx *context) invokeWrite(attrs map[uint16]attribute) error {
	number := attrs[attrCommand].data()
	cmd, ok := commands[number]
	if !ok {
		return refuse(unix.EOPNOTSUPP, "command %#x", number)
	}
	return ctx.call(cmd.call, cmd.destroys != "", func() (err error) {
		r := &request{
			context: ctx, name: cmd.call, out: make(fields, cmd.out), driverOut: make(fields, cmd.driverOut),
			driverInSize: attrs[attrDriverIn].size(), driverOutSize: attrs[attrDriverOut].size(),
		}
		var driverTail []byte
		r.in, r.tail = sized(attrs[attrCoreIn].input(), cmd.in)
		r.driverIn, driverTail = sized(attrs[attrDriverIn].input(), cmd.driverIn)
		short, ignoresTail := attrs[attrCoreIn].size() < cmd.minIn || attrs[attrCoreOut].size() < cmd.minOut, cmd.call == GetContext || cmd.call == CreateCQ
		r.tolerate(short && number&extended != 0, "the request or its response is too short")
		r.tolerate(cmd.driverOut > 0 && r.driverOutSize < 4 && cmd.call != QueryDevice, "the provider's response is too short")
		r.tolerate(ignoresTail && !zero(driverTail), "unknown fields are set")
		switch {
		case short && number&extended == 0: // uapi_create_write keeps no sizes for the others
			return refuse(unix.ENOSPC, "the request or its response is too short")
		case r.driverInSize < cmd.minDriver:
			return refuse(unix.EINVAL, "the provider's request is too short")
		case attrs[attrDriverOut] == nil && (cmd.call == AllocPD || cmd.call == CreateCQ):
			return refuse(unix.EFAULT, "the provider's response has nowhere to go")
		case !zero(driverTail) && cmd.call == CreateQP:
			return refuse(unix.EINVAL, "unknown fields are set")
		case !zero(driverTail) && !ignoresTail || !zero(r.tail) && cmd.call != CreateFlow && cmd.call != CreateTable:
			return refuse(unix.EOPNOTSUPP, "unknown fields are set")
		case cmd.destroys == "":
			err = cmd.run(r)
		case cmd.call == DestroyFlow && r.in.u32(0) != 0:
			return refuse(unix.EINVAL, "comp_mask is set")
		case number&extended != 0 && r.in.u32(0) != 0:
			return refuse(unix.EOPNOTSUPP, "comp_mask is set")
		default:
			err = ctx.destroy(r.in.u32(cmd.handleAt), cmd.destroys)
		}
		if err == nil && number&extended != 0 && cmd.call == CreateQP {
			r.out.put32(36, uint32(len(r.out)))
		}
		if err == nil {
			attrs[attrCoreOut].write(r.out)
			copy(attrs[attrDriverOut].output(), r.driverOut)
		}
		return err
	})
}

func (r *request) getContext() (err error) {
	const devx, dynamicUAR, inlineNone, inlineL2, hasTimer = 1, 2, 1, 2, 1
	in, out := r.driverIn, r.driverOut
	switch {
	case in.u32(8)&^devx != 0 || in.u32(12) != 0 || !zero(in[17:24]):
		return refuse(unix.EOPNOTSUPP, "flags or reserved fields are set")
	case in.u32(8) == devx && !r.card.cfg.DEVX:
		return unix.EINVAL // asking is no mistake (mlx5_ib_devx_create)
	case in.u32(4) > (in.u32(0)+1)&^1-1:
		return refuse(unix.EINVAL, "too many low-latency registers")
	case in.u64(24)&dynamicUAR == 0:
		return refuse(unix.EOPNOTSUPP, "this card has only dynamic UARs")
	}
	if err := r.card.refusal(GetDEVXContext); err != nil && in.u32(8) == devx {
		return err
	}
	if r.async, err = r.card.newPipe(); err != nil {
		return err
	}
	r.cqeVersion, r.devx = min(in[16], 1), in.u32(8) == devx
	r.out.put32(0, uint32(r.async.reader), vectors)
	out.put32(0, 1<<18, 512, 0, 64, 512<<16|maxSendEntry, maxQueue, maxQueue, maxQueue, portNumber, hasTimer, uint32(min(r.driverOutSize, len(out))))
	out[44], out[46] = r.cqeVersion, inlineNone
	if r.card.cfg.InlineL2 {
		out[46] = inlineL2
	}
	out[47] = bit(!r.card.cfg.NoClock, 1)
	return nil
}

func bit(on bool, value uint8) uint8 {
	if on {
		return value
	}
	return 0
}

func (r *request) queryDevice() error {
	const rawPacket = 1 << qpTypeRawPacket
	if !zero(r.in) {
		return refuse(unix.EINVAL, "reserved fields are set")
	}
	cfg, out, caps := &r.card.cfg, r.out, r.driverOut
	native.PutUint64(out, 22<<32|39<<16|1002) // firmware
	out.put32(40, vendorID, cfg.Part, 0, 1<<18, maxQueue)
	out.put32(76, maxCQ-1)
	out[171] = portNumber
	out.put32(180, uint32(len(out)))
	const endPadding = 1 << 36
	native.PutUint64(out[224:], endPadding)
	out.put32(232, rawPacket, 1<<16, 1<<maxTableLog)
	out.put32(248, 1<<23, uint32(1|bit(!cfg.NoChecksums, 4)))
	caps.put32(4, uint32(min(r.driverOutSize, len(caps))))
	caps.put32(16, hashInner|0xff) // the inner bit is always reported
	caps[24] = toeplitz
	caps[56] = bit(!cfg.NoMultiPacket, 2|4)
	if !cfg.NoCompression {
		caps.put32(32, usualBlock, miniHash|miniChecksum)
	}
	if !cfg.NoStriding {
		caps.put32(72, minLogStride, maxLogStride, minLogStrides, maxLogStrides, rawPacket)
	}
	const vxlan, gre, geneve = 1, 2, 4
	caps[96] = bit(!cfg.NoGRE, gre) | bit(cfg.parsesUDPTunnels(), vxlan|geneve)
	return nil
}

func (r *request) queryPort() error {
	const down, active, ethernet = 1, 4, 2
	if r.in[8] != portNumber {
		return refuse(unix.EINVAL, "port %d", r.in[8])
	}
	r.out[26], r.out[37] = max(down, bit(r.card.carrier, active)), ethernet
	return nil
}

func (r *request) allocPD() error {
	r.out.put32(0, r.add(new(domain), "PD"))
	r.driverOut.put32(0, r.card.nextNumber())
	return nil
}

func (r *request) createChannel() error {
	p, err := r.card.newPipe()
	if err == nil {
		r.channels = append(r.channels, p)
		r.out.put32(0, uint32(p.reader))
	}
	return err
}
