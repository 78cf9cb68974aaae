package daemon_test

import (
	"crypto/sha256"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/millrace-io/millrace/internal/testutil"
)

// describeFolder lists a folder's files, each with a hash of its contents.
func describeFolder(dir string) string {
	var text strings.Builder
	for _, entry := range testutil.Must(os.ReadDir(dir)) {
		contents := testutil.Must(os.ReadFile(filepath.Join(dir, entry.Name())))
		fmt.Fprintf(&text, "%s %d %x\n", entry.Name(), len(contents), sha256.Sum256(contents))
	}
	return text.String()
}

func TestFailedStartsAndReloadsKeepEveryRecording(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	dir := openDir(t)
	outputs := []string{"pcap:" + dir + "/feed.pcapng,rotate-size=100kB,keep=5", "pcap:" + dir + "/last.pcapng,overwrite", "json:" + dir + "/feed.json"}
	r := start(t, "", flow("feed", "udp:9000", outputs...), "--user", "nobody")
	send(9000, 3000)
	awaitFlow(t, "feed", 3000)
	r.Stop()
	before := describeFolder(dir)
	if n := strings.Count(before, "feed_0"); n != 5 {
		t.Fatalf("want 5 recordings, got\n%s", before)
	}
	expectNoMark := func(what string) {
		t.Helper()
		if after := describeFolder(dir); after != before {
			t.Fatalf("%s changed\n%sinto\n%s", what, before, after)
		}
	}

	recorders := flow("feed", "udp:9000", append(outputs, "pcap:"+dir+"/new.pcapng", "json:"+dir+"/new.json")...)
	portTaken := recorders + flow("taken", "udp:9005")
	badOutput := recorders + flow("bad", "udp:9001", "json:missing/bad.json")
	defer testutil.Must(net.ListenPacket("udp", ":9005")).Close()
	defer testutil.Must(net.Listen("tcp", "127.0.0.1:9005")).Close()
	for _, failure := range []struct{ file, flags, want string }{
		{portTaken, "", "in use"},
		{badOutput, "", "no such file"},
		{recorders, "--metrics :9005", "serving metrics"},
		{recorders, "--interface absent0", "no such interface"},
		{recorders, "--user nobody --summary " + filepath.Join(t.TempDir(), "s.json"), "as user nobody: --summary"},
	} {
		write(t, r.path("m.toml"), failure.file)
		for range 5 {
			status, log := millrace(t, r.dir, strings.Fields("run --config m.toml --duration 1ms "+failure.flags)...)
			expect(t, fmt.Sprint(status, log), `(?s)\A[12].*`+failure.want)
		}
		expectNoMark("starts that failed with " + failure.want)
	}

	r = start(t, "", flow("feed", "udp:9000"))
	for range 5 {
		send(9000, 10)
		expect(t, r.reload(portTaken), "reload failed.*in use")
		expect(t, r.reload(badOutput), "reload failed.*no such file")
	}
	expectNoMark("failed reloads")
	if s := r.summary(); len(s.Outputs) != 0 || fmt.Sprint(s.Flows) != "[{feed 50 10000}]" {
		t.Errorf("the failed reloads show in the summary: %+v", s)
	}
	expectNoMark("stopping")
}

// splitBySource returns n flows that together cover what udp:2055 does.
func splitBySource(n int) string {
	prefixes := []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0")}
	for len(prefixes) < n-1 {
		whole := prefixes[0]
		upper := whole.Addr().As4()
		upper[whole.Bits()/8] |= 0x80 >> (whole.Bits() % 8)
		prefixes = append(prefixes[1:], netip.PrefixFrom(whole.Addr(), whole.Bits()+1), netip.PrefixFrom(netip.AddrFrom4(upper), whole.Bits()+1))
	}
	var text strings.Builder
	for _, p := range append(prefixes, netip.MustParsePrefix("::/0")) {
		text.WriteString(flow(p.String(), "udp:2055,src="+p.String(), "json:all.json"))
	}
	return text.String()
}

// dialFrom returns a socket in the peer.
func dialFrom(t *testing.T, peer *testutil.Peer, address string) (conn net.Conn) {
	peer.Do(func() (err error) {
		conn, err = net.Dial("udp", address)
		return err
	})
	t.Cleanup(func() { conn.Close() })
	return conn
}

// sendSteadily sends a few thousand datagrams a second, until stop returns their number.
func sendSteadily(t *testing.T, conns ...net.Conn) (stop func() int) {
	const limit = 200_000
	stopping, result := make(chan struct{}), make(chan int, 1)
	go func() {
		sent := 0
		defer func() { result <- sent }()
		for sent < limit {
			for _, conn := range conns {
				if _, err := conn.Write([]byte("steady")); err != nil {
					t.Errorf("after %d datagrams: %v", sent, err) // as when the kernel finds the port closed
					return
				}
				sent++
			}
			select {
			case <-stopping:
				return
			case <-time.After(250 * time.Microsecond):
			}
		}
	}()
	return func() int {
		close(stopping)
		return <-result
	}
}

func TestSplittingARuleLosesNothing(t *testing.T) {
	for _, backend := range []string{"socket", "afxdp"} {
		t.Run(backend, func(t *testing.T) {
			if !testutil.Isolate(t) {
				return
			}
			peer := testutil.NewPeer(t, 1)
			whole := flow("whole", "udp:2055", "json:all.json")
			r := start(t, fmt.Sprintf("backend = %q\ninterface = %q\nring_size = 16384\n", backend, testutil.HostLink), whole)
			stop := sendSteadily(t, dialFrom(t, peer, testutil.HostIP4+":2055"), dialFrom(t, peer, "["+testutil.HostIP6+"]:2055"))
			const written = `output_packets_total{output="json:all.json"}`
			awaitMore := func(series string) {
				before := max(metric(series), 0)
				testutil.Eventually(t, series+" to grow", func() bool { return metric(series) > before })
			}
			awaitMore(written)
			for range 2 {
				r.mustReload(splitBySource(1741))
				awaitMore(`flow_packets_total{flow="::/0"}`)
				r.mustReload(whole)
				awaitMore(`flow_packets_total{flow="whole"}`)
			}
			sent := stop()
			testutil.Eventually(t, fmt.Sprint(sent, " datagrams"), func() bool { return metric(written) >= float64(sent) })
			s := r.summary()
			counted := 0
			for _, f := range s.Flows {
				counted += int(f.Delivered)
			}
			if lines := r.lines("all.json"); lines != sent || counted != sent || int(s.Received) != sent || len(s.Flows) != 3 {
				t.Errorf("sent %d; the file has %d, and the flows count %d: %+v", sent, lines, counted, s)
			}
		})
	}
}

// manyFlows names an address, so that each flow needs one socket and not two.
func manyFlows(n int) string {
	var text strings.Builder
	for i := range n {
		text.WriteString(flow(fmt.Sprint("f", i), fmt.Sprint("udp:127.0.0.1:", 10000+i)))
	}
	return text.String()
}

// cpuTime returns what the daemon has used so far, to 10 ms.
func (r *rig) cpuTime() time.Duration {
	fields := strings.Fields(string(testutil.Must(os.ReadFile(fmt.Sprintf("/proc/%d/stat", r.Process.Pid)))))
	user, system := testutil.Must(strconv.Atoi(fields[13])), testutil.Must(strconv.Atoi(fields[14]))
	return time.Duration(user+system) * 10 * time.Millisecond
}

// With -v, this prints the CPU time of each step.
func TestRemovingHalfOfTenThousandFlows(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := start(t, "", manyFlows(10000))
	started := r.cpuTime()
	r.mustReload(manyFlows(5000))
	t.Logf("CPU time: %v to start, %v to remove half", started, r.cpuTime()-started)
	testutil.Must(net.ListenPacket("udp", ":15000")).Close()
	send(14999, 3)
	awaitFlow(t, "f4999", 3)
	if s := r.summary(); len(s.Flows) != 5000 {
		t.Errorf("the summary has %d flows", len(s.Flows))
	}
}

// holdsOpen reports whether a process has a file whose name has the given part.
func holdsOpen(pid int, part string) bool {
	for _, fd := range testutil.Must(filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))) {
		if target, _ := os.Readlink(fd); strings.Contains(target, part) {
			return true
		}
	}
	return false
}

func TestSIGTERMEndsAReloadThatIsStuck(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := start(t, "", flow("a", "udp:9000"))
	testutil.Sh(t, "cd "+r.dir+" && mkfifo unread && touch first.json")
	write(t, r.path("m.toml"), r.head+flow("a", "udp:9000", "json:first.json", "pcap:new.pcapng", "json:unread"))
	r.signal(syscall.SIGHUP)
	testutil.Eventually(t, "the reload to begin", func() bool { return holdsOpen(r.Process.Pid, "first.json") })
	send(9000, 5)
	if s := r.summary(); fmt.Sprint(s.Flows) != "[{a 5 1000}]" || r.lines("first.json") != 0 {
		t.Errorf("the old flow should have had every packet: %+v", s)
	}
	expect(t, r.Log.String(), "reload abandoned")
	if _, err := os.Stat(r.path("new.pcapng")); err == nil {
		t.Error("the reload left a file")
	}
}

// The reload may finish first. Either way, it is applied whole or not at all.
func TestSIGTERMDuringALongReload(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := start(t, "", manyFlows(1))
	write(t, r.path("m.toml"), r.head+manyFlows(10000))
	r.signal(syscall.SIGHUP)
	testutil.Eventually(t, "the reload to open sockets", func() bool {
		return len(testutil.Must(os.ReadDir(fmt.Sprintf("/proc/%d/fd", r.Process.Pid)))) > 100
	})
	flows, want := len(r.summary().Flows), 10000
	if strings.Contains(r.Log.String(), "reload abandoned") {
		want = 1
	}
	if flows != want {
		t.Errorf("the summary has %d flows, want %d", flows, want)
	}
}

func TestSIGTERMEndsAStartThatIsStuck(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	dir := t.TempDir()
	testutil.Sh(t, "cd "+dir+" && mkfifo unread silent && touch first.json")
	defer testutil.Must(os.OpenFile(filepath.Join(dir, "silent"), os.O_RDWR, 0)).Close()
	for opened, flags := range map[string]string{
		"silent":     "--config silent",
		"first.json": "--flow udp:9000 --output json:first.json --output pcap:new.pcapng --output json:unread",
	} {
		var log testutil.Buffer
		cmd := exec.CommandContext(t.Context(), testutil.Millrace(t), strings.Fields("run --summary s.json "+flags)...)
		cmd.Dir = dir
		cmd.Stderr = &log
		testutil.Check(t, cmd.Start())
		testutil.Eventually(t, "the start to open "+opened, func() bool { return holdsOpen(cmd.Process.Pid, opened) })
		testutil.Check(t, cmd.Process.Signal(syscall.SIGTERM))
		testutil.Eventually(t, "the start to end", func() bool { return strings.Contains(log.String(), "stopped before the start had finished") })
		testutil.Check(t, cmd.Wait())
		if files := testutil.Must(os.ReadDir(dir)); len(files) != 3 {
			t.Errorf("%s left %v", flags, files)
		}
	}
}
