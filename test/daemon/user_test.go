package daemon_test

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/testutil"
)

const nobody = "65534"

func capabilities(numbers ...int) (set uint64) {
	for _, n := range numbers {
		set |= 1 << n
	}
	return set
}

// expectUnprivileged requires every thread to be nobody, with all of want and
// nothing else but what is optional.
func expectUnprivileged(t *testing.T, pid int, want, optional uint64) {
	t.Helper()
	threads := testutil.Must(filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", pid)))
	if len(threads) < 3 {
		t.Fatalf("found only %v", threads)
	}
	for _, path := range threads {
		status := string(testutil.Must(os.ReadFile(path)))
		expect(t, status, `^Uid:(\t`+nobody+`){4}$`, `^Gid:(\t`+nobody+`){4}$`, `^Groups:\s*(`+nobody+` )?$`, `^NoNewPrivs:\t1$`, `^CapInh:\t0+$`, `^CapAmb:\t0+$`)
		for _, set := range []string{"CapPrm", "CapEff"} {
			if got := testutil.Must(strconv.ParseUint(regexp.MustCompile(set + `:\t(\w+)`).FindStringSubmatch(status)[1], 16, 64)); got&^optional != want {
				t.Errorf("%s has %s %#x, want %#x", path, set, got, want)
			}
		}
	}
}

func TestWithoutAFileNoCapabilityIsKept(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	out := filepath.Join(openDir(t), "out.json")
	d := testutil.Start(t, exec.Command(testutil.Millrace(t), "run", "--user", "nobody", "--tiles", "2", "--flow", "udp:514", "--flow", "gre",
		"--output", "json:"+out, "--metrics", metricsAddress))
	send(514, 3)
	awaitFlow(t, "udp:514", 3)
	expectUnprivileged(t, d.Process.Pid, 0, 0)
	expect(t, string(testutil.Must(os.ReadFile(fmt.Sprintf("/proc/%d/status", d.Process.Pid)))), `^CapBnd:\t0+$`)
	if owner := testutil.Must(os.Stat(out)).Sys().(*syscall.Stat_t).Uid; fmt.Sprint(owner) != nobody {
		t.Errorf("the output belongs to %d", owner)
	}
	d.Stop()
	status, log := millrace(t, "", "run", "--user", "nobody", "--flow", "udp:514", "--summary", filepath.Join(t.TempDir(), "s.json"), "--duration", "1s")
	expect(t, fmt.Sprint(status, log), `(?s)\A2.*as user nobody: --summary`)
}

func TestReloadAsAUserOnSockets(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := start(t, "user = 'nobody'\nreceive_buffer = '1000MB'\n", flow("a", "udp:9000"))
	r.mustReload(flow("a", "udp:9000") + flow("syslog", "udp:514", "json:syslog.json"))
	send(514, 3)
	awaitMetric(t, `output_packets_total{output="json:syslog.json"}`, 3)
	expect(t, testutil.Sh(t, "ss -uanm sport = 514"), `rb2000000000`)
	expectUnprivileged(t, r.Process.Pid, capabilities(unix.CAP_NET_BIND_SERVICE, unix.CAP_NET_ADMIN), 0)
	expect(t, r.reload(flow("tunnel", "gre")), "reload failed.*CAP_NET_RAW.*restart it")
	r.Stop()

	r = start(t, "user = 'nobody'\nreceive_buffer = '64KiB'\n", flow("a", "gre"))
	r.mustReload(flow("a", "udp:9000", "udp:127.0.0.1:9001,keep-source"))
	expectUnprivileged(t, r.Process.Pid, capabilities(unix.CAP_NET_BIND_SERVICE, unix.CAP_NET_RAW), capabilities(unix.CAP_NET_ADMIN))
	r.Stop()
}

func TestReloadAndRecoveryAsAUserOnAFXDP(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	peer := testutil.NewPeer(t, 1)
	r := start(t, "user = 'nobody'\nbackend = 'afxdp'\ninterface = '"+testutil.HostLink+"'\n", flow("a", "udp:9000"))
	r.mustReload(flow("a", "udp:9000") + flow("b", "udp:514"))
	// Only the XDP program, not a socket, can take this rule's traffic.
	r.mustReload(flow("all", "udp:*"))
	arrives := func(want int) {
		t.Helper()
		peer.Do(func() error {
			conn := testutil.Must(net.Dial("udp", testutil.HostIP4+":7777"))
			defer conn.Close()
			_, err := conn.Write([]byte("hello"))
			return err
		})
		awaitFlow(t, "all", want)
	}
	arrives(1)
	testutil.Sh(t, "ip link delete "+testutil.HostLink)
	awaitMetric(t, "degraded", 1)
	peer.Connect(1)
	testutil.Eventually(t, "the device to come back", func() bool { return strings.Contains(r.Log.String(), "device_restored") })
	arrives(2)
	expectUnprivileged(t, r.Process.Pid, capabilities(unix.CAP_NET_BIND_SERVICE, unix.CAP_NET_RAW, unix.CAP_NET_ADMIN, unix.CAP_BPF), capabilities(unix.CAP_IPC_LOCK))
	r.Stop()
}
