package soak_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/app/daemon"
	"github.com/millrace-io/millrace/internal/testutil"
)

const (
	steadyPort     = 9000
	payloadSize    = 100
	flood          = 5000 // more than a default ring holds
	metricsAddress = "127.0.0.1:9464"
	collector      = "127.0.0.1:6000" // below the ports of sidePort

	framesPerTile = 13 * mib // 6,144 frames of 2 KiB, and their rings
	memoryBudget  = 30 * mib
)

// A site is a daemon, its file and its peer.
type site struct {
	*testutil.Daemon
	t            *testing.T
	dir, backend string
	outputs      bool
	sender       *net.UDPConn
	offered      atomic.Uint64
	reloads      int
}

func soakDaemon(t *testing.T, backend string, outputs bool) {
	s, used := newSite(t, backend, outputs), history{}
	floods := 0
	for round := range rounds {
		var traffic sync.WaitGroup
		traffic.Go(func() { s.send(steadyPort, 300) })
		traffic.Go(func() { s.scrape() })
		s.reloadBad(round)
		testutil.Eventually(t, "a reload to apply", func() bool { return s.reload(s.file(round)) }) // an old output may still hold its file
		traffic.Wait()
		s.send(sidePort(round), 50)
		s.settle()
		if round%4 == 0 {
			floods++
			s.overload()
		}
		used.sample(s.Process.Pid)
		used.add(goroutines, int(s.settle()["go_goroutines"]))
	}
	used.requireFlat(t, map[string]int{ownMemory: 6 * kib, ringSpace: 0, descriptors: 0, threads: 6, goroutines: 0})
	if most := slices.Max(used[ringMemory]) * kib; most > tiles*framesPerTile {
		t.Errorf("rings and frames took %d KiB", most/kib)
	}
	if most := slices.Max(used[ownMemory]) * kib; !outputs && most > memoryBudget {
		t.Errorf("the process took %d KiB beside its rings and frames", most/kib)
	}
	s.checkSummary(floods)
}

func newSite(t *testing.T, backend string, outputs bool) *site {
	s, peer := &site{t: t, dir: t.TempDir(), backend: backend, outputs: outputs}, testutil.NewPeer(t, tiles)
	peer.Sh(fmt.Sprintf("ip neighbour replace %s lladdr %s dev %s", testutil.HostIP4, testutil.HostMAC, testutil.PeerLink))
	peer.Do(func() (err error) {
		s.sender, err = net.ListenUDP("udp4", nil)
		return err
	})
	unread := testutil.Must(net.ListenPacket("udp", collector))
	t.Cleanup(func() { s.check(errors.Join(s.sender.Close(), unread.Close())) })
	// With IP_RECVERR, a packet that the link drops fails its write, and so was not offered.
	s.check(testutil.Must(s.sender.SyscallConn()).Control(func(fd uintptr) { s.check(unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_RECVERR, 1)) }))
	s.check(os.WriteFile(filepath.Join(s.dir, "m.toml"), []byte(s.file(0)), 0o644))
	cmd := exec.Command(testutil.Millrace(t), "run", "--config", "m.toml", "--summary", "-")
	cmd.Dir = s.dir
	s.Daemon = testutil.Start(t, cmd)
	return s
}

func (s *site) check(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

func sidePort(round int) uint16 { return steadyPort + 1 + uint16(round%1000) }

// file gives the steady rule another name and output in each round, beside a
// rule that lasts only that round.
func (s *site) file(round int) string {
	output := "count"
	if s.outputs {
		output = []string{"json:a.json", "pcap:a.pcapng,overwrite", "udp:" + collector}[round%3]
	}
	return fmt.Sprintf(`interface = %q
backend = %q
tiles = %d
metrics = %q
receive_buffer = "256KiB"
[[flow]]
name = "steady%d"
rule = "udp:%d"
outputs = [%q]
[[flow]]
name = "side"
rule = "udp:%d"
outputs = [%[7]q]
`, testutil.HostLink, s.backend, tiles, metricsAddress, round%2, steadyPort, output, sidePort(round))
}

// reloadBad fails at the syntax, at a port, or at an output.
func (s *site) reloadBad(round int) {
	taken := testutil.Must(net.ListenPacket("udp", ":8000"))
	defer taken.Close()
	flaw := []string{"rle = 1", "[[flow]]\nrule = 'udp:8000'", "[[flow]]\nrule = 'udp:8001'\noutputs = ['json:missing/b.json']"}[round/3%3]
	if s.reload(s.file(round-1) + "[[flow]]\nrule = 'udp:7000'\n" + flaw) {
		s.t.Fatalf("a file with %q was applied", flaw)
	}
	_ = os.Truncate(filepath.Join(s.dir, "a.json"), 0) // spares the disk, if it is there
}

func (s *site) reload(file string) (applied bool) {
	const appliedCount, failedCount = `millrace_config_reloads_total{result="applied"}`, `millrace_config_reloads_total{result="failed"}`
	before := s.scrape()[appliedCount]
	s.check(os.WriteFile(filepath.Join(s.dir, "m.toml"), []byte(file), 0o644))
	s.check(s.Process.Signal(unix.SIGHUP))
	s.reloads++
	testutil.Eventually(s.t, "a reload", func() bool {
		m := s.scrape()
		applied = m[appliedCount] > before
		return int(m[appliedCount]+m[failedCount]) == s.reloads
	})
	return applied
}

func (s *site) send(port uint16, n int) {
	to, payload := netip.AddrPortFrom(netip.MustParseAddr(testutil.HostIP4), port), make([]byte, payloadSize)
	for range n {
		if _, err := s.sender.WriteToUDPAddrPort(payload, to); err == nil {
			s.offered.Add(1)
		} else if !errors.Is(err, unix.ENOBUFS) {
			s.t.Error(err)
			return
		}
	}
}

func (s *site) overload() {
	s.check(s.Process.Signal(unix.SIGSTOP))
	var stopped unix.Siginfo
	s.check(unix.Waitid(unix.P_PID, s.Process.Pid, &stopped, unix.WSTOPPED, nil))
	s.send(steadyPort, flood)
	s.check(s.Process.Signal(unix.SIGCONT))
}

// scrape returns each series, and under each bare name the sum of its series.
func (s *site) scrape() map[string]uint64 {
	values := map[string]uint64{}
	response, err := http.Get("http://" + metricsAddress + "/metrics")
	if err != nil {
		s.t.Error(err)
		return values
	}
	defer response.Body.Close()
	for line := range strings.Lines(string(testutil.Must(io.ReadAll(response.Body)))) {
		if at := strings.LastIndexByte(line, ' '); line[0] != '#' {
			n := uint64(testutil.Must(strconv.ParseFloat(strings.TrimSpace(line[at:]), 64)))
			values[line[:at]] = n
			if name, _, labelled := strings.Cut(line, "{"); labelled {
				values[name] += n
			}
		}
	}
	return values
}

// settle waits until every packet offered is accounted for.
func (s *site) settle() (m map[string]uint64) {
	testutil.Eventually(s.t, fmt.Sprint("the counts to reach ", s.offered.Load()), func() bool {
		m = s.scrape()
		return m["millrace_rx_delivered_total"]+m["millrace_rx_drops_total"] == s.offered.Load()
	})
	return m
}

func (s *site) checkSummary(floods int) {
	s.Stop()
	var sum daemon.Summary
	s.check(json.Unmarshal([]byte(s.Out.String()), &sum))
	var byFlows, byOutputs uint64
	for _, f := range sum.Flows {
		byFlows += f.Delivered
	}
	for _, o := range sum.Outputs {
		byOutputs += o.Sent + total(o.Drops)
	}
	offered, overflowed := s.offered.Load(), sum.Drops["xdp_ring"]+sum.Drops["socket_buffer"]
	s.t.Logf("%d offered = %d delivered + %d dropped, through %d floods and %d reloads", offered, sum.Delivered, total(sum.Drops), floods, s.reloads)
	if sum.Delivered+overflowed != offered || overflowed == 0 || total(sum.Drops) != overflowed ||
		sum.Bytes != sum.Delivered*payloadSize || byFlows != sum.Delivered || s.outputs && byOutputs != sum.Delivered {
		s.t.Errorf("%d were offered, the flows count %d and the outputs %d: %+v", offered, byFlows, byOutputs, sum)
	}
}
