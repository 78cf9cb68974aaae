package afxdp

import (
	"net/netip"
	"strconv"
	"strings"
	"testing"

	"github.com/cilium/ebpf"

	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
)

func attachedProgram(t *testing.T) *ebpf.Program {
	_, rest, _ := strings.Cut(testutil.Sh(t, "ip link show "+testutil.HostLink), "prog/xdp id ")
	id := testutil.Must(strconv.Atoi(strings.Fields(rest)[0]))
	program := testutil.Must(ebpf.NewProgramFromID(ebpf.ProgramID(id)))
	t.Cleanup(func() { program.Close() })
	return program
}

func emptyTrie(t *testing.T) {
	ids, _ := testutil.Must(attachedProgram(t).Info()).MapIDs()
	for _, id := range ids {
		m := testutil.Must(ebpf.NewMapFromID(id))
		for m.Type() == ebpf.LPMTrie {
			key := testutil.Must(m.NextKeyBytes(nil))
			if key == nil {
				break
			}
			testutil.Check(t, m.Delete(key))
		}
		testutil.Check(t, m.Close())
	}
}

// With the trie emptied, only the quick path can take a frame.
func TestQuickPathTakesFamiliesAndSources(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := newRig(t, 1)
	stayOnOneProcessor(t)
	r.open(r.config(1), Options{Mode: Copy}, "udp:9000", "udp:0.0.0.0:9001-9002", "udp:9003,src=198.18.0.1", "udp:9004,src=198.18.0.0/25", "udp:[fd00::2]:9005,src=fd00::/65")
	emptyTrie(t)
	for _, c := range []struct {
		src, dst string
		want     bool
	}{
		{"[fd00::1]:1", "[fd00::2]:9000", true}, {"[fd00::1]:1", "[fd00::3]:9000", false},
		{"198.18.0.1:1", "198.18.0.2:9002", true}, {"[fd00::1]:1", "[fd00::2]:9002", false},
		{"198.18.0.1:1", "198.18.0.2:9003", true}, {"198.18.0.3:1", "198.18.0.2:9003", false}, {"198.18.0.1:1", "198.18.0.3:9003", false},
		{"198.18.0.127:1", "198.18.0.2:9004", true}, {"198.18.0.128:1", "198.18.0.2:9004", false},
		{"[fd00::7fff:0:0:1]:1", "[fd00::2]:9005", true}, {"[fd00::8000:0:0:1]:1", "[fd00::2]:9005", false},
	} {
		frame := testframe.Spec{Src: netip.MustParseAddrPort(c.src), Dst: netip.MustParseAddrPort(c.dst)}.Build()
		if got := r.taken(frame, testframe.Spec{Payload: []byte("marker")}.Build()); got != c.want {
			t.Errorf("%s to %s is taken: %v", c.src, c.dst, got)
		}
	}
}
