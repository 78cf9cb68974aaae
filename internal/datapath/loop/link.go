package loop

import "github.com/millrace-io/millrace/internal/wire/packet"

// Link returns the index of the interface on which a packet arrived, or 0.
func (b *Batch) Link(d *packet.Desc) int32 { return b.tile.cfg.Sender.LinkOf(b.portOf(d), d) }
