package doctor

import (
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// A process is what /proc says of this process and its kernel.
type process struct {
	release string
	// capabilities are those that count outside any user namespace, as all that
	// bypass needs must.
	capabilities    uint64
	inUserNamespace bool
}

func readText(tree fs.FS, name string) string {
	b, _ := fs.ReadFile(tree, name)
	return strings.TrimSpace(string(b))
}

func readNumber(tree fs.FS, name string) (n uint64, ok bool) {
	n, err := strconv.ParseUint(readText(tree, name), 10, 64)
	return n, err == nil
}

func readProcess(proc fs.FS) process {
	users := strings.Fields(readText(proc, "self/uid_map"))
	p := process{
		release:         readText(proc, "sys/kernel/osrelease"),
		inUserNamespace: len(users) > 0 && !slices.Equal(users, []string{"0", "0", "4294967295"}),
	}
	for line := range strings.Lines(readText(proc, "self/status")) {
		if mask, ok := strings.CutPrefix(line, "CapEff:"); ok && !p.inUserNamespace {
			p.capabilities, _ = strconv.ParseUint(strings.TrimSpace(mask), 16, 64)
		}
	}
	return p
}

func (p *process) can(capability int) bool {
	return p.capabilities&(1<<capability) != 0 || capability == unix.CAP_BPF && p.can(unix.CAP_SYS_ADMIN)
}

var capabilityNames = map[int]string{unix.CAP_NET_RAW: "CAP_NET_RAW", unix.CAP_NET_ADMIN: "CAP_NET_ADMIN", unix.CAP_BPF: "CAP_BPF"}

// What each back end needs.
var (
	mlx5Capabilities = []int{unix.CAP_NET_RAW}
	xdpCapabilities  = []int{unix.CAP_NET_RAW, unix.CAP_NET_ADMIN, unix.CAP_BPF}
)

// lacks says which of the capabilities are missing, or returns "".
func (p *process) lacks(capabilities []int) string {
	var names []string
	for _, c := range capabilities {
		if !p.can(c) {
			names = append(names, capabilityNames[c])
		}
	}
	if len(names) == 0 {
		return ""
	}
	text := "this process lacks " + strings.Join(names, ", ")
	if p.inUserNamespace {
		text += " outside its user namespace"
	}
	return text
}

// olderThan is false for a release that cannot be read.
func (p *process) olderThan(major, minor int) bool {
	var own [2]int
	_, err := fmt.Sscanf(p.release, "%d.%d", &own[0], &own[1])
	return err == nil && slices.Compare(own[:], []int{major, minor}) < 0
}
