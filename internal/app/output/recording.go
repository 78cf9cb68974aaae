package output

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

const fileMode = 0o640

// A recording is one pcapng file or stream, which stays readable after a write
// that fails part of the way: a file is cut back to its last whole block, and a
// stream gets the rest of the block first when it works again.
type recording struct {
	out     io.Writer
	file    *os.File // nil for standard output
	regular bool
	size    int64
	owed    []byte
}

func createRecording(path string, overwrite bool) (*recording, error) {
	flags := os.O_WRONLY | os.O_APPEND | unix.O_NONBLOCK
	info, err := os.Stat(path)
	regular := err != nil || info.Mode().IsRegular()
	if regular && overwrite {
		flags |= os.O_CREATE
	} else if regular {
		flags |= os.O_CREATE | os.O_EXCL
	}
	file, err := os.OpenFile(path, flags, fileMode)
	switch {
	case errors.Is(err, fs.ErrExist):
		return nil, fmt.Errorf("%w; choose another name, or add the option overwrite or rotate-size=SIZE", err)
	case errors.Is(err, unix.ENXIO):
		return nil, fmt.Errorf("%w; start the pipe's reader first", err)
	case err != nil:
		return nil, err
	}
	if err = lock(file, unix.LOCK_EX); err == nil && regular {
		err = file.Truncate(0)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &recording{out: file, file: file, regular: regular}, nil
}

// lock keeps outputs, of this process or another, out of each other's files.
// Devices and file systems without locks go unguarded.
func lock(file *os.File, how int) error {
	info, err := file.Stat()
	if err == nil && info.Mode().IsRegular() && unix.Flock(int(file.Fd()), how|unix.LOCK_NB) == unix.EWOULDBLOCK {
		return fmt.Errorf("another output is writing to %s; choose another name, or stop that output first", file.Name())
	}
	return err
}

// begin writes what must come before the next block.
func (r *recording) begin() error {
	if r.size == 0 {
		r.owed = pcapngHeader
	}
	if len(r.owed) == 0 {
		return nil
	}
	n, err := r.out.Write(r.owed)
	if err != nil && r.regular {
		return errors.Join(err, r.file.Truncate(r.size))
	}
	r.size, r.owed = r.size+int64(n), r.owed[n:]
	return err
}

// append writes the blocks from first to end, and returns the end of those that
// it wrote.
func (r *recording) append(c *chunk[blockNote], first, end int) (int, error) {
	if err := r.begin(); err != nil {
		return first, err
	}
	n, err := r.out.Write(c.bytes(first, end))
	if err == nil {
		r.size += int64(n)
		return end, nil
	}
	end = c.fit(first, int64(n))
	whole := len(c.bytes(first, end))
	if n > whole && (!r.regular || r.file.Truncate(r.size+int64(whole)) != nil) {
		r.owed = append([]byte(nil), c.bytes(first, end+1)[n:]...)
		whole = n
	}
	r.size += int64(whole)
	return end, err
}

func (r *recording) close() error {
	if r.file == nil {
		return nil
	}
	return r.file.Close()
}

// discard removes a file in which nothing was written. If that fails, an empty
// file is all the harm.
func (r *recording) discard() {
	_ = os.Remove(r.file.Name())
	_ = r.close()
}
