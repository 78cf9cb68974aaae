package queue

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"
)

// A Reason is what became of a packet.
type Reason uint8

// Sent is the one Reason that is no loss.
const Sent Reason = 0

const maxReasons = 32

var reasonNames = []string{Sent: "sent"}

// The reasons that are not one kind's own.
var (
	Full       = NewReason("queue_full")
	WriteError = NewReason("write_error")
	DiskFull   = NewReason("disk_full")
)

// NewReason returns the reason of a name. Only a package's initializers may call it.
func NewReason(name string) Reason {
	if !slices.Contains(reasonNames, name) {
		reasonNames = append(reasonNames, name)
	}
	if len(reasonNames) > maxReasons {
		panic("queue: raise maxReasons")
	}
	return Reason(slices.Index(reasonNames, name))
}

func (r Reason) String() string { return reasonNames[r] }

// Counts are packets by what became of them.
type Counts [maxReasons]uint64

// Add counts packets under a reason.
func (c *Counts) Add(why Reason, packets int) { c[why] += uint64(packets) }

// Merge adds other counts.
func (c *Counts) Merge(other *Counts) {
	for why := range reasonNames {
		c[why] += other[why]
	}
}

// FileFailure returns the reason for an error in writing a file.
func FileFailure(err error) Reason {
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		return DiskFull
	}
	return WriteError
}
