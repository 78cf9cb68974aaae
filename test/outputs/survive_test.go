package outputs

import (
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/app/daemon"
	"github.com/millrace-io/millrace/internal/testutil"
)

// A drill has two sides, which share only a link and a folder. One is a shell that
// runs the daemon. The other, the far end, is this test binary again: it plays the
// exporters and the collectors, and causes the trouble.
const (
	farEndVariable = "MILLRACE_TEST_FAR_END" // names the folder
	drillExporters = 20
	drillConfig    = `
[[flow]]
rule = "udp:9000"
outputs = ["udp:198.18.0.11:2055+198.18.0.12:2055+198.18.0.13:2055,bypass,keep-source,probe=tcp:2055,failover,name=pool%s"]

[[flow]]
rule = "udp:9001"
outputs = ["udp:198.18.0.11:2056,bypass", "udp:198.18.0.12:2056,bypass", "udp:198.18.0.13:2056,bypass"]
`
)

var drillMembers = []string{"198.18.0.11", "198.18.0.12", "198.18.0.13"}

// drillCommands returns the two sides' shell commands.
func drillCommands(t *testing.T, dir, backend string) (near, far string) {
	near = fmt.Sprintf(`cd %s; await() { until [ -e $1 ] || [ -e done ]; do sleep 0.05; done; }; await first
		cp first config; %s run --interface eth0 --backend %s --config config --summary summary 2>log &
		await second; cp second config; kill -HUP $!; await done; kill $!; wait $!`, dir, testutil.Millrace(t), backend)
	far = fmt.Sprintf("%s=%s %s -test.run '^TestNfcapdGetsEveryRecordThroughBypass$' -test.timeout 200s",
		farEndVariable, dir, testutil.Must(os.Executable()))
	return near, far
}

func TestNfcapdGetsEveryRecordThroughBypass(t *testing.T) {
	if dir := os.Getenv(farEndVariable); dir != "" {
		t.Chdir(dir)
		runFarEnd(&rig{T: t})
		return
	}
	r := newRig(t, "nfcapd", "nfdump", "ss")
	if r == nil {
		return
	}
	dir := t.TempDir()
	near, far := drillCommands(t, dir, "afxdp")
	farEnd, log := r.peer.Command("sh", "-c", far), new(testutil.Buffer)
	farEnd.Stdout = log
	farEnd.Stderr = log
	testutil.Check(t, farEnd.Start())
	testutil.Sh(t, near)
	if err := farEnd.Wait(); err != nil {
		t.Fatalf("the far end: %v\n%s", err, log)
	}
	checkDrillSummary(t, dir, "afxdp")
}

func checkDrillSummary(t *testing.T, dir, backend string) {
	var summary daemon.Summary
	text := testutil.Must(os.ReadFile(filepath.Join(dir, "summary")))
	testutil.Check(t, json.Unmarshal(text, &summary))
	pool := summary.Outputs["pool"]
	if !strings.Contains(string(text), strconv.Quote(backend)) || pool.ByKernel == nil || *pool.ByKernel > pool.Sent/4 {
		t.Fatalf("the packets did not bypass the kernel: %s", text)
	}
	for reason, n := range pool.Drops {
		if n > 0 {
			t.Errorf("%d packets were lost as %s", n, reason)
		}
	}
	t.Logf("%d datagrams, of which %d went by the kernel", pool.Sent, *pool.ByKernel)
}

// A farEnd is the state of the drill's far side.
type farEnd struct {
	*rig
	exporters []*net.UDPConn
	sentBy    []string // the exporter of each datagram
}

// A collector is an nfcapd, and a port that stands for its health check.
type collector struct {
	health net.Listener
	stop   func() []string
}

func runFarEnd(r *rig) {
	f := &farEnd{rig: r}
	defer func() {
		f.write("done", "")
		if f.Failed() {
			f.Log(f.daemonLog())
		}
	}()
	testutil.Sh(f, "cd /proc/sys/net/ipv4/conf; echo 1 >wire/arp_notify; echo 0 >all/rp_filter; echo 0 >wire/rp_filter")
	var members []collector
	for _, host := range drillMembers {
		testutil.Sh(f, "ip address add "+host+"/24 dev wire")
		members = append(members, f.startCollector(host, host))
	}
	for i := range drillExporters {
		f.exporters = append(f.exporters, f.listenAs(fmt.Sprintf("198.19.0.%d:4739", 1+i)))
	}
	f.write("first", fmt.Sprintf(drillConfig, ""))
	for !strings.Contains(f.daemonLog(), "\tready") { // a guest may take longer than Eventually allows
		time.Sleep(20 * time.Millisecond)
	}
	f.flush()
	f.exportUntil("")

	// No sender can know of a new MAC before it is announced, so the exporters pause.
	f.flush()
	testutil.Sh(f, "ip link set wire address 02:00:00:00:00:77")
	f.flush()
	f.exportUntil("")

	// Nor can one save what it sends to a dead member before a probe fails.
	members[1].health.Close()
	f.exportUntil("is down")
	f.flush()
	records := members[1].stop()
	f.exportUntil("")

	f.write("second", fmt.Sprintf(drillConfig, ",dscp=10"))
	f.exportUntil("reloaded")

	members[1] = f.startCollector("again", drillMembers[1])
	f.exportUntil("is up again")
	f.flush()
	for _, m := range members {
		more := m.stop()
		if len(more) == 0 {
			f.Error("a member has no records")
		}
		records = append(records, more...)
	}
	f.check(records)
}

// write makes a file appear whole.
func (f *farEnd) write(name, text string) {
	testutil.Check(f, os.WriteFile("new", []byte(text), 0o600))
	testutil.Check(f, os.Rename("new", name))
}

func (f *farEnd) daemonLog() string {
	text, _ := os.ReadFile("log") // it may not exist yet
	return string(text)
}

func (f *farEnd) startCollector(dir, host string) collector {
	stop := f.startNfcapd(dir, host+":2055")
	return collector{testutil.Must(net.Listen("tcp", host+":2055")), stop}
}

// listenAs returns a socket with an address that the far end does not have.
func (f *farEnd) listenAs(address string) *net.UDPConn {
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) { testutil.Check(f, unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_TRANSPARENT, 1)) })
	}}
	return testutil.Must(config.ListenPacket(f.Context(), "udp4", address)).(*net.UDPConn)
}

// exportUntil has every exporter send until the daemon logs a text, and a while longer.
func (f *farEnd) exportUntil(logged string) {
	f.Helper()
	roundsLeft := 5
	testutil.Eventually(f, "the daemon to log "+logged, func() bool {
		for _, conn := range f.exporters {
			testutil.Must(conn.WriteToUDPAddrPort(netflow5(uint32(recordsEach*len(f.sentBy))), netip.MustParseAddrPort(host4)))
			f.sentBy = append(f.sentBy, conn.LocalAddr().(*net.UDPAddr).IP.String())
		}
		time.Sleep(50 * time.Millisecond)
		if strings.Contains(f.daemonLog(), logged) {
			roundsLeft--
		}
		return roundsLeft == 0
	})
}

// flush returns once a new datagram has come through the daemon to each member's host.
func (f *farEnd) flush() {
	f.Helper()
	marker := strconv.FormatInt(time.Now().UnixNano(), 10)
	sender := testutil.Must(net.Dial("udp", testutil.HostIP4+":9001"))
	defer sender.Close()
	for _, host := range drillMembers {
		conn, b := f.listen(host+":2056"), make([]byte, 100)
		testutil.Eventually(f, "a marker to reach "+host, func() bool {
			testutil.Must(sender.Write([]byte(marker)))
			_ = conn.SetReadDeadline(time.Now().Add(100 * time.Millisecond))
			n, _ := conn.Read(b) // after a timeout, another is sent
			return string(b[:max(n, 0)]) == marker
		})
		conn.Close()
	}
}

// check requires each record once, from its exporter. A record's packet count is its number.
func (f *farEnd) check(records []string) {
	seen := map[int]bool{}
	for _, record := range records {
		fields := strings.Fields(record)
		n := testutil.Must(strconv.Atoi(fields[6])) - 1
		if want := f.sentBy[n/recordsEach]; seen[n] || fields[0] != want {
			f.Fatalf("record %d of %s came twice, or from another address: %s", n, want, record)
		}
		seen[n] = true
	}
	if want := recordsEach * len(f.sentBy); len(seen) != want {
		f.Errorf("nfcapd has %d records of %d", len(seen), want)
	}
}
