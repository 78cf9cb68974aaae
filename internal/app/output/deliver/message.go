package deliver

import (
	"net/netip"
	"strconv"
	"time"

	"github.com/millrace-io/millrace/internal/app/output/queue"
)

// The reasons that a message is lost.
var (
	// TooLarge is for a message over the broker's limit.
	TooLarge = queue.NewReason("too_large")
	// Rejected is for one that the broker refuses for another fault of its own.
	Rejected = queue.NewReason("rejected")
	// undelivered is for one that had no confirmation when the output gave up.
	undelivered = queue.NewReason("undelivered")
)

// The names of the headers. They and their values are as in the json output.
const (
	TimeHeader = "time"
	SrcHeader  = "src"
	DstHeader  = "dst"
)

// A note is what the queue keeps beside a payload.
type note struct {
	unixNano int64
	src, dst netip.AddrPort
}

// A Message is one packet. It is valid until Send returns.
type Message struct {
	Payload []byte
	note
	number uint64

	settled bool
	verdict queue.Reason
	cause   error
}

// Confirm counts the message as sent.
func (m *Message) Confirm() { m.Drop(queue.Sent, nil) }

// Drop counts the message as lost, because sending it again would not help.
func (m *Message) Drop(why queue.Reason, cause error) {
	m.settled = true
	m.verdict = why
	m.cause = cause
}

// AppendKey appends the source address, without its port.
func (m *Message) AppendKey(b []byte) []byte { return m.src.Addr().AppendTo(b) }

// AppendSrc appends the source address and port.
func (m *Message) AppendSrc(b []byte) []byte { return m.src.AppendTo(b) }

// AppendDst appends the destination address and port.
func (m *Message) AppendDst(b []byte) []byte { return m.dst.AppendTo(b) }

// AppendTime appends the time of arrival in RFC 3339, with nine decimals.
func (m *Message) AppendTime(b []byte) []byte {
	t := time.Unix(0, m.unixNano).UTC()
	b = t.AppendFormat(b, time.RFC3339) // several times as fast as a layout of our own
	point := len(b) - len("Z")
	b = strconv.AppendInt(b[:point], int64(1e9+t.Nanosecond()), 10)
	b[point] = '.' // over the 1 that kept the leading zeros
	return append(b, 'Z')
}

// Number is unique within the output, and the same each time the message is sent.
func (m *Message) Number() uint64 { return m.number }
