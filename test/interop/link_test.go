package interop

import (
	"debug/buildinfo"
	"debug/elf"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/millrace-io/millrace/internal/testutil"
)

// A service should not pay for Prometheus, the command or the software NIC.
var unwanted = regexp.MustCompile(`prometheus|cobra|pflag|go\.uber\.org|toml|gopacket|softnic|millrace/internal/testutil|^runtime/cgo$`)

func goWithoutCgo(t *testing.T, args ...string) string {
	t.Helper()
	cmd := exec.Command("go", args...)
	cmd.Env, cmd.Stderr = append(os.Environ(), "CGO_ENABLED=0"), t.Output()
	out, err := cmd.Output()
	testutil.Check(t, err)
	return string(out)
}

func TestAServiceLinksLittle(t *testing.T) {
	const service = "./testdata/service"
	path := filepath.Join(t.TempDir(), "service")
	goWithoutCgo(t, "build", "-buildvcs=false", "-o", path, service)
	if out, err := exec.Command(path).CombinedOutput(); err != nil || string(out) != "socket\n" {
		t.Fatalf("running it: %v\n%s", err, out)
	}

	program, err := elf.Open(path)
	testutil.Check(t, err)
	defer program.Close()
	if program.Section(".interp") != nil {
		t.Error("it is linked dynamically")
	}
	info, err := buildinfo.ReadFile(path)
	testutil.Check(t, err)
	linked := strings.Fields(goWithoutCgo(t, "list", "-deps", service))
	for _, module := range info.Deps {
		t.Log("links", module.Path)
		linked = append(linked, module.Path)
	}
	for _, name := range linked {
		if unwanted.MatchString(name) {
			t.Error("it links", name)
		}
	}
}
