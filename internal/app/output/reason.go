package output

import (
	"errors"

	"golang.org/x/sys/unix"
)

// A reason is what became of a packet.
type reason uint8

const (
	sent reason = iota
	queueFull
	writeError
	diskFull
	notUDP
	badSource
	tooLarge
	refused
	unreachable
	reasonCount
)

var reasonNames = [reasonCount]string{
	queueFull: "queue_full", writeError: "write_error", diskFull: "disk_full", notUDP: "not_udp",
	badSource: "bad_source", tooLarge: "too_large", refused: "refused", unreachable: "unreachable",
}

// A tally counts packets by what became of them.
type tally [reasonCount]uint64

func (t *tally) add(why reason, packets int) { t[why] += uint64(packets) }

// failure returns the reason for an error in writing a file.
func failure(err error) reason {
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		return diskFull
	}
	return writeError
}
