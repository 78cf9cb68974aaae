package socket

import "github.com/millrace-io/millrace/internal/backend"

var (
	_ backend.Sockets         = (*Device)(nil)
	_ backend.MetadataSockets = (*Device)(nil)
	_ backend.MarkingSender   = (*Sender)(nil)
)

// KernelSender implements [backend.Sockets].
func (d *Device) KernelSender(tile int) backend.KernelSender { return d.Sender(tile) }

// Counts implements [backend.KernelSender].
func (s *Sender) Counts() (sent, failed uint64) { return s.Sent, s.Failed }

// WaitWhenFull implements [backend.KernelSender].
func (s *Sender) WaitWhenFull() { s.WaitForRoom = true }
