package nic

import (
	"fmt"
	"strings"

	"github.com/millrace-io/millrace/test/vm/ifc"
)

const (
	logCmdSlots  = 5
	logCmdStride = 6
	mailboxData  = 512 // payload of one block of a mailbox chain
	mailboxNext  = 560 // where a block points to the next
)

// Command statuses.
const (
	internalError = 0x01
	badOpcode     = 0x02
	badParameter  = 0x03
	badResource   = 0x05
	overLimit     = 0x08
	badState      = 0x09
	badInputSize  = 0x50
)

// A handler carries out a command; it gives up by calling refuse.
type handler func(d *Device, in, out ifc.View)

type refusal struct {
	status byte
	reason string
}

func refuse(status byte, format string, args ...any) {
	panic(refusal{status, fmt.Sprintf(format, args...)})
}

// runCommands executes the command queue's entries whose bits are set in slots.
func (d *Device) runCommands(slots uint32) {
	// Chosen first: the command that creates this EQ is polled for.
	events := d.listeners(eventCommand)
	for slot := uint64(0); slot < 1<<logCmdSlots; slot++ {
		if slots>>slot&1 == 0 {
			continue
		}
		e := d.cfg.DMA(d.bar.cmdq+slot<<logCmdStride, 64)
		if e == nil {
			d.logf("fault: the command queue is outside RAM")
			return
		}
		in := make([]byte, be.Uint32(e[4:]))
		d.mailbox(e[16:32], be.Uint64(e[8:]), in, false)
		d.mailbox(e[32:48], be.Uint64(e[48:]), d.execute(in, int(be.Uint32(e[56:]))), true)
		publish(e[60:], []byte{e[60], e[61], 0, 0}) // delivered, and owned by software
	}
	for _, q := range events {
		var data [28]byte
		be.PutUint32(data[:], slots)
		d.postEvent(q, eventCommand, 0, data)
	}
}

// mailbox moves a message whose first 16 bytes lie in the queue entry and whose
// rest lies in a chain of blocks.
func (d *Device) mailbox(part []byte, next uint64, msg []byte, toGuest bool) {
	for {
		if toGuest {
			msg = msg[copy(part, msg):]
		} else {
			msg = msg[copy(msg, part):]
		}
		if len(msg) == 0 {
			return
		}
		block := d.cfg.DMA(next, mailboxNext+8)
		if block == nil {
			d.logf("fault: a command mailbox is outside RAM")
			return
		}
		part, next = block[:mailboxData], be.Uint64(block[mailboxNext:])
	}
}

func (d *Device) execute(in []byte, outSize int) (out []byte) {
	opcode := be.Uint16(in)
	name := d.cfg.Header.Command(opcode)
	defer func() {
		cause := recover()
		if cause == nil {
			return
		}
		r, ok := cause.(refusal)
		if !ok { // a truncated command, or a bug here
			r = refusal{internalError, fmt.Sprint("internal error: ", cause)}
		}
		d.logf("refused: %s (%#x): %s", name, opcode, r.reason)
		out = append([]byte{r.status}, make([]byte, outSize)...)[:outSize]
	}()
	if d.cfg.Trace {
		d.cfg.Log.Printf("command: %s op_mod %#x", name, be.Uint16(in[6:]))
	}
	run := commands[name]
	if run == nil {
		refuse(badOpcode, "not modelled")
	}
	layout := layoutNames[name]
	if layout == "" {
		layout = strings.ToLower(name)
	}
	reply := d.cfg.Header.View(layout+"_out", make([]byte, outSize))
	run(d, d.cfg.Header.View(layout+"_in", in), reply)
	return reply.Raw[:outSize]
}
