package send

import (
	"errors"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/hw/sendring"
)

// The errors of sending. Each has a reason under which the packet is counted.
var (
	ErrQueueFull   = errors.New("the send queue is full")
	ErrTooLarge    = errors.New("the payload is too large for a UDP datagram")
	ErrUnreachable = errors.New("the packet has no destination that can be sent to")
)

// A Reason says why a packet was not sent.
type Reason int

// The reasons.
const (
	QueueFull Reason = iota
	TooLarge
	Unreachable
	Failed // the device or the kernel refused it later, or was lost with it

	numReasons
)

var (
	reasonNames  = [numReasons]string{"queue_full", "too_large", "unreachable", "send_error"}
	reasonErrors = [numReasons]error{ErrQueueFull, ErrTooLarge, ErrUnreachable, ErrUnreachable}
)

// Counts account for every packet given to send, once it has left the queues.
type Counts struct {
	Sent uint64
	// ByKernel counts the packets handed to a kernel socket rather than a ring.
	ByKernel uint64
	// ByPort counts the packets that each port's ring has sent.
	ByPort [backend.MaxPorts]uint64
	Drops  [numReasons]uint64
}

// Add adds o to c.
func (c *Counts) Add(o *Counts) {
	c.Sent += o.Sent
	c.ByKernel += o.ByKernel
	for port, n := range o.ByPort {
		c.ByPort[port] += n
	}
	for r, n := range o.Drops {
		c.Drops[r] += n
	}
}

// NamedDrops returns the drops, zeros included, by the names of their reasons.
func (c *Counts) NamedDrops() map[string]uint64 {
	named := make(map[string]uint64, numReasons)
	for r, name := range reasonNames {
		named[name] = c.Drops[r]
	}
	return named
}

func (c *Counts) drop(r Reason) error {
	c.Drops[r]++
	return reasonErrors[r]
}

func (c *Counts) addRing(port int, r *sendring.Ring) {
	c.ByPort[port] += r.Sent
	c.Sent += r.Sent
	c.Drops[Failed] += r.Failed
}
