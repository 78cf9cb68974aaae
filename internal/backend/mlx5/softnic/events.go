package softnic

import (
	"slices"

	"golang.org/x/sys/unix"
)

// From enum ib_event_type.
const (
	eventCQError     = 0
	eventQPFatal     = 1
	eventDeviceFatal = 8
	eventPortUp      = 9
	eventPortDown    = 10
	eventWQFatal     = 19
)

// An eventPipe stands for an event file. The driver owns its read end. Where
// the kernel's file would give EIO, a pipe gives end of file.
type eventPipe struct {
	reader, writer int
	inode          uint64
}

func (c *Card) newPipe() (*eventPipe, error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return nil, err
	}
	p := &eventPipe{reader: ends[0], writer: ends[1], inode: inodeOf(ends[0])}
	_ = unix.SetNonblock(p.writer, true) // cannot fail on an open descriptor
	c.pipes = append(slices.DeleteFunc(c.pipes, (*eventPipe).readerClosed), p)
	return p, nil
}

func inodeOf(fd int) uint64 {
	var st unix.Stat_t
	if unix.Fstat(fd, &st) != nil || st.Mode&unix.S_IFMT != unix.S_IFIFO {
		return 0
	}
	return st.Ino
}

// readerClosed goes by the inode, as the number may have been reused.
func (p *eventPipe) readerClosed() bool { return inodeOf(p.reader) != p.inode }

func (c *Card) openPipes() int {
	c.pipes = slices.DeleteFunc(c.pipes, (*eventPipe).readerClosed)
	return len(c.pipes)
}

// send loses the event if nobody reads: the pipe is then closed or full.
func (p *eventPipe) send(event []byte) {
	if p != nil && p.writer >= 0 {
		_, _ = unix.Write(p.writer, event)
	}
}

// retract takes back the unread events of a completion queue that is being
// destroyed, as ib_uverbs_release_ucq does.
func (p *eventPipe) retract(event []byte) {
	if p == nil || p.readerClosed() {
		return
	}
	size, _ := unix.IoctlGetInt(p.reader, unix.TIOCINQ)
	if size == 0 {
		return
	}
	unread := make([]byte, size)
	size, _ = unix.Read(p.reader, unread)
	for e := range slices.Chunk(unread[:max(size, 0)], len(event)) {
		if !slices.Equal(e, event) {
			p.send(e)
		}
	}
}

func (p *eventPipe) hangUp() {
	if p != nil {
		unix.Close(p.writer)
		p.writer = -1
	}
}

// report sends a struct ib_uverbs_async_event_desc.
func (ctx *context) report(element uint64, kind uint32) {
	var event [16]byte
	native.PutUint64(event[:], element)
	native.PutUint32(event[8:], kind)
	ctx.async.send(event[:])
}
