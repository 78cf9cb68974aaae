package pcap

import (
	"bytes"
	"errors"

	"github.com/millrace-io/millrace/internal/app/output/file"
	"github.com/millrace-io/millrace/internal/app/output/queue"
)

// A recording is one pcapng file or stream, which stays readable after a write
// that fails part of the way: a file is cut back to its last whole block, and a
// stream gets the rest of the block first when it works again.
type recording struct{ *file.File }

func (r recording) hasPackets() bool { return r.Size() > int64(len(pcapngHeader)) }

// begin writes what must come before the next block.
func (r recording) begin() error {
	if err := r.Create(); err != nil || r.Stale() {
		return err
	}
	if r.Size() == 0 {
		r.Unfinished = pcapngHeader
	}
	if len(r.Unfinished) == 0 {
		return nil
	}
	before := r.Size()
	n, err := r.Write(r.Unfinished)
	if err != nil && r.Regular() {
		return errors.Join(err, r.Truncate(before))
	}
	r.Unfinished = r.Unfinished[n:]
	return err
}

// append writes the blocks from first to end, and returns the end of those that
// it wrote. A recording that is to be overwritten lasts until this call.
func (r recording) append(c *queue.Chunk[blockNote], first, end int) (int, error) {
	if err := r.Create(); err != nil {
		return first, err
	}
	if r.Stale() {
		if err := r.Truncate(0); err != nil {
			return first, err
		}
	}
	if err := r.begin(); err != nil {
		return first, err
	}
	before := r.Size()
	n, err := r.Write(c.Bytes(first, end))
	if err == nil {
		return end, nil
	}
	end = c.Fit(first, int64(n))
	whole := len(c.Bytes(first, end))
	if n > whole && (!r.Regular() || r.Truncate(before+int64(whole)) != nil) {
		r.Unfinished = bytes.Clone(c.Bytes(first, end+1)[n:])
	}
	return end, err
}
