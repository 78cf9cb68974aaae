package softnic

import "github.com/millrace-io/millrace/internal/backend/mlx5/sys"

// kernel exists because [sys.Kernel] and [Card] each have a Close of their own.
type kernel struct{ *Card }

func (k kernel) Close(fd int) error { return k.closeFile(fd) }

// Kernel returns the system calls behind which the card stands.
func (c *Card) Kernel() sys.Kernel { return kernel{c} }
