package mem

import (
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// UnmapProgram lets go of the pages of the program's file that are resident, and
// the kernel maps again those that are used. Starting runs a little of every
// package, and the kernel maps the pages around each, so most are never used again.
func UnmapProgram() error {
	smaps, err := os.ReadFile("/proc/self/smaps")
	if err != nil {
		return err
	}
	var start, end uintptr
	var readOnlyFile bool
	for line := range strings.Lines(string(smaps)) {
		switch fields := strings.Fields(line); {
		case len(fields) < 2:
		case !strings.HasSuffix(fields[0], ":"):
			_, err := fmt.Sscanf(fields[0], "%x-%x", &start, &end)
			readOnlyFile = err == nil && len(fields) > 5 && fields[5][0] == '/' && (fields[1] == "r--p" || fields[1] == "r-xp")
		// Anonymous pages are those that a loader or a debugger has changed.
		case readOnlyFile && fields[0] == "Anonymous:" && fields[1] == "0":
			if _, _, errno := unix.Syscall(unix.SYS_MADVISE, start, end-start, unix.MADV_DONTNEED); errno != 0 {
				return os.NewSyscallError("madvise", errno)
			}
		}
	}
	return nil
}
