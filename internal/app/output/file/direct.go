package file

import (
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/hw/mem"
)

const (
	// directAlignment suits disks with blocks of 512 bytes and of 4 KiB.
	directAlignment = 4096
	// Below leastDirect, waiting for the disk costs more than the cache saves.
	leastDirect = 64 << 10
)

// CheckDirect reports why the file at path could not be written with direct I/O.
func CheckDirect(path string) error {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file; leave out direct", path)
	}
	fd, err := unix.Open(folderOf(path), unix.O_TMPFILE|unix.O_WRONLY|unix.O_CLOEXEC|unix.O_DIRECT, mode)
	switch err {
	case nil:
		return unix.Close(fd)
	case unix.EINVAL:
		return fmt.Errorf("the file system of %s has no direct I/O; leave out direct", path)
	}
	return nil // other failures are CheckFolder's, or the first write's
}

// A DirectWriter writes past the page cache. The zero value is ready to use.
type DirectWriter struct{ buffer []byte }

// Write is f.WritePieces, for a file that is open. Only whole blocks can bypass the
// cache, so the bytes before and after them go through it. Nothing is held back, and
// the file never has padding.
func (w *DirectWriter) Write(f *File, pieces [][]byte) (int, error) {
	size := 0
	for _, piece := range pieces {
		size += len(piece)
	}
	if size < leastDirect {
		return f.WritePieces(pieces)
	}
	end, err := f.handle.Load().Seek(0, io.SeekEnd) // not f.size, as somebody may have cut the file
	if err != nil {
		return 0, err
	}
	b := w.join(pieces, size, end)
	written, err := f.Write(b[:-end&(directAlignment-1)])
	if err != nil {
		return written, err
	}
	n, err := f.writeBlocks(b[written:][:(size-written)&^(directAlignment-1)])
	written += n
	if err != nil {
		return written, err
	}
	n, err = f.Write(b[written:])
	return written + n, err
}

// join copies pieces to an address that is aligned as their offset in the file is.
func (w *DirectWriter) join(pieces [][]byte, size int, offset int64) []byte {
	if len(w.buffer) < size+directAlignment {
		w.buffer = make([]byte, 2*size)
	}
	b := w.buffer[(uintptr(offset)-mem.Addr(w.buffer))%directAlignment:][:0]
	for _, piece := range pieces {
		b = append(b, piece...)
	}
	return b
}

func (f *File) writeBlocks(b []byte) (int, error) {
	fd := f.handle.Load().Fd()
	if _, err := unix.FcntlInt(fd, unix.F_SETFL, unix.O_APPEND|unix.O_DIRECT); err != nil {
		return 0, fmt.Errorf("%s takes no direct I/O: %w; leave out direct", f.options.Path, err)
	}
	n, err := f.Write(b)
	_, restoring := unix.FcntlInt(fd, unix.F_SETFL, unix.O_APPEND)
	return n, errors.Join(err, restoring)
}
