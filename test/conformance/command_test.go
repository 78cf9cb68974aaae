package conformance

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/app/daemon"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
)

// command returns millrace with the site's interface and back end.
func (s *site) command(t *testing.T, subcommand string, args ...string) *exec.Cmd {
	binary := os.Getenv("MILLRACE_BINARY") // a guest is too slow to build it
	if binary == "" {
		binary = testutil.Millrace(t)
	}
	return exec.Command(binary, append([]string{subcommand, "--backend", string(s.cfg.Backend), "--interface", s.cfg.Interface}, args...)...)
}

func (s *site) daemon(t *testing.T, args ...string) *testutil.Daemon {
	args = append(args, "--tiles", "3", "--flow", "udp:9000", "--flow", "gre/udp:9001", "--summary", "-", "--xdp-mode", s.cfg.XDP.Mode)
	return testutil.Start(t, s.command(t, "run", args...))
}

func summaryOf(t *testing.T, d *testutil.Daemon) (s daemon.Summary) {
	t.Helper()
	d.Stop()
	testutil.Check(t, json.Unmarshal([]byte(d.Out.String()), &s))
	return s
}

func testCommand(t *testing.T, s *site) {
	t.Run("delivers", func(t *testing.T) { testCommandDelivers(t, s) })
	t.Run("counts while stopped", func(t *testing.T) { testCommandCounts(t, s) })
	t.Run("restarts after a kill", func(t *testing.T) {
		s.daemon(t).Signal(syscall.SIGKILL)
		c := listen(t, at(host4, 9000))
		testutil.Eventually(t, "the kernel to have the port again", func() bool {
			s.wire.inject(t, spec{Payload: []byte("the kernel's")}.Build())
			return readable(c)
		})
		c.Close()
		s.daemon(t).Signal(syscall.SIGKILL)
		d := s.daemon(t)
		s.wire.inject(t, spec{}.Build())
		if got := summaryOf(t, d); got.Delivered != 1 {
			t.Errorf("%+v", got)
		}
	})
}

func testCommandDelivers(t *testing.T, s *site) {
	file := filepath.Join(t.TempDir(), "packets.json")
	d := s.daemon(t, "--output", "json:"+file)
	random := rand.NewChaCha8([32]byte{})
	var frames [][]byte
	var want, got []string
	for i := range uint16(600) {
		k := spec{Src: at(peer4, 10000+i), Dst: at(host4, 9000+i%2), Tunnel: testframe.Tunnel(i % 2), Payload: make([]byte, i*7%1440)}
		_, _ = random.Read(k.Payload)
		frames, want = append(frames, k.Build()), append(want, fmt.Sprintf("%v %v %v %x", encapOf[k.Tunnel], k.Src, k.Dst, k.Payload))
	}
	s.wire.inject(t, frames...)
	s.peer.sh(t, "ping -c 1 -W 20 "+testutil.HostIP4)
	if out, err := s.command(t, "run", "--flow", "udp:9000", "--duration", "1s").CombinedOutput(); err == nil || !regexp.MustCompile("already taken|another XDP program").Match(out) {
		t.Errorf("a second process on the port: %v\n%s", err, out)
	}
	summary := summaryOf(t, d)
	text, err := os.ReadFile(file)
	testutil.Check(t, err)
	tilesUsed := map[string]map[int]bool{"none": {}, "gre": {}}
	for line := range bytes.Lines(text) {
		var row struct {
			Encap    string
			Src, Dst netip.AddrPort
			Tile     int
			Payload  []byte
		}
		testutil.Check(t, json.Unmarshal(line, &row))
		got, tilesUsed[row.Encap][row.Tile] = append(got, fmt.Sprintf("%v %v %v %x", row.Encap, row.Src, row.Dst, row.Payload)), true
	}
	slices.Sort(got)
	if slices.Sort(want); !slices.Equal(got, want) || summary.Delivered != uint64(len(want)) || summary.Backend != s.cfg.Backend {
		t.Errorf("%d rows differ from the %d sent; %+v", len(got), len(want), summary)
	}
	seesInsideGRE := strings.Contains(d.Log.String(), `"gre_offload":"true"`)
	if s.cfg.Backend != engine.AFXDP && (len(tilesUsed["none"]) != 3 || seesInsideGRE && len(tilesUsed["gre"]) != 3) {
		t.Errorf("tiles used: %v", tilesUsed)
	}
}

func testCommandCounts(t *testing.T, s *site) {
	const offered = 3000
	d := s.daemon(t, "--ring-size", "256", "--receive-buffer", "64KiB")
	testutil.Check(t, d.Process.Signal(syscall.SIGSTOP))
	testutil.Eventually(t, "the process to stop", func() bool {
		return strings.Trim(testutil.Sh(t, fmt.Sprintf("cut -d' ' -f3 /proc/%d/task/*/stat", d.Process.Pid)), "T\n") == ""
	})
	frames, _ := stream("", spec{}, offered)
	s.wire.inject(t, frames...)
	testutil.Check(t, d.Process.Signal(syscall.SIGCONT))
	got := summaryOf(t, d)
	reason := map[engine.Backend]string{engine.MLX5: "out_of_buffer", engine.AFXDP: "xdp_ring", engine.Socket: "socket_buffer"}[s.cfg.Backend]
	if got.Delivered == 0 || got.Drops[reason] == 0 || got.Delivered+got.Drops[reason] != offered {
		t.Errorf("offered %d; delivered %d, drops %v", offered, got.Delivered, got.Drops)
	}
}

func readable(c *net.UDPConn) bool {
	_ = c.SetReadDeadline(time.Now().Add(50 * time.Millisecond))
	_, err := c.Read(make([]byte, 1))
	return err == nil
}
