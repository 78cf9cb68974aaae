package testutil

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
)

// AllowFaults is a switch of RunGuest for a test that makes a driver's mistakes
// on purpose. Errors injected through the card's controls do not need it.
const AllowFaults = "--allow-faults"

// Kernels are the series that test/vm/run can boot.
var Kernels = []string{"6.1", "6.12"}

// RunGuest boots a guest with test/vm/run and its switches, runs one shell
// command there and another, which may be empty, at the far end of the cable,
// and returns all that they and the card printed. The test fails if a command
// does, if the kernel warns, or if the card reports a driver's mistake.
func RunGuest(t testing.TB, switches []string, guestCommand, peerCommand string) (output string) {
	t.Helper()
	if os.Getenv("MILLRACE_VM") != "1" {
		Skip(t, "boots a guest: set MILLRACE_VM=1, or use test/vm/run")
	}
	NeedRoot(t)
	args := slices.DeleteFunc(slices.Clone(switches), func(s string) bool { return s == AllowFaults })
	run := exec.CommandContext(t.Context(), filepath.Join(Root(), "test", "vm", "run"),
		append(args, "--guest="+guestCommand, "--peer="+peerCommand)...)
	run.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	out, err := run.CombinedOutput()
	output = string(out)
	if err != nil {
		t.Fatalf("test/vm/run %s: %v\n%s", strings.Join(args, " "), err, output)
	}
	if strings.Contains(output, "card: fault:") && !slices.Contains(switches, AllowFaults) {
		t.Fatalf("the card reported a driver's mistake:\n%s", output)
	}
	return output
}
