package main

import (
	"context"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/app/daemon"
)

const readerCheckInterval = 100 * time.Millisecond

// stopWithReader calls stop once standard output is a pipe that has lost its reader,
// and the daemon has no other output. It does not wait for a write to fail, as
// there may be no more packets.
func (a *app) stopWithReader(ctx context.Context, d *daemon.Daemon, stop func()) {
	stdout, isFile := a.stdout.(*os.File)
	if !isFile {
		return
	}
	if info, err := stdout.Stat(); err != nil || info.Mode().Type() != fs.ModeNamedPipe {
		return
	}
	pipe := []unix.PollFd{{Fd: int32(stdout.Fd())}}
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(readerCheckInterval):
		}
		_, err := unix.Poll(pipe, 0)
		if err == nil && pipe[0].Revents&unix.POLLERR != 0 && d.WritesOnlyToStdout() {
			a.log.Info("stopping, because the only output has lost its reader")
			stop()
			return
		}
	}
}
