package loop

import "github.com/millrace-io/millrace/internal/wire/packet"

// Rule returns the index of the sink's rule that a packet met, or -1.
func (b *Batch) Rule(d *packet.Desc) int {
	tables := b.sink.Rules
	if len(tables) == 0 {
		return 0
	}
	port, known := d.Flags.Port()
	if d.Flags&packet.ViaKernel != 0 && d.Flags&packet.PortKnown == 0 {
		port = len(tables) - 1
	} else if !known {
		port = b.port
	}
	if index, ok := tables[min(port, len(tables)-1)].FlowOf(d); ok {
		return int(index)
	}
	return -1
}
