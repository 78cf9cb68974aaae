package softnic

import "github.com/millrace-io/millrace/internal/hw/sys"

// kernel exists because [sys.Kernel] and [Card] each have a Close of their own.
type kernel struct{ *Card }

func (k kernel) Close(fd int) error { return k.closeFile(fd) }

// Kernel returns what [sys.For] gives for the card's interface.
func (c *Card) Kernel() sys.Kernel { return kernel{c} }
