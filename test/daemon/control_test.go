package daemon_test

import (
	"encoding/json"
	"net"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/millrace-io/millrace/internal/app/sources"
	"github.com/millrace-io/millrace/internal/testutil"
)

// sendFrom sends n datagrams from an address on loopback to a port there.
func sendFrom(source string, port, n int) {
	from := &net.UDPAddr{IP: net.ParseIP(source)}
	to := &net.UDPAddr{IP: net.IPv6loopback, Port: port}
	if from.IP.To4() != nil {
		to.IP = net.IPv4(127, 0, 0, 1)
	}
	conn := testutil.Must(net.ListenUDP("udp", from))
	defer conn.Close()
	for range n {
		testutil.Must(conn.WriteTo(make([]byte, payloadSize), to))
	}
}

func (r *rig) sources(args ...string) (report sources.Report) {
	r.t.Helper()
	_, out := millrace(r.t, r.dir, append([]string{"sources", "--control", "ctl"}, args...)...)
	if err := json.Unmarshal([]byte(out), &report); err != nil {
		r.t.Fatal(err, out)
	}
	return report
}

func TestSources(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := start(t, "control = 'ctl'\ntiles = 2\n", flow("a", "udp:9000")+flow("b", "udp:9001"))
	for range 8 { // from as many ports, and so to both tiles
		sendFrom("127.0.0.5", 9000, 2)
	}
	sendFrom("::1", 9001, 3)
	awaitFlow(t, "a", 16)
	awaitFlow(t, "b", 3)
	r.mustReload(flow("a", "udp:9002") + flow("b", "udp:9001"))
	sendFrom("127.0.0.5", 9002, 1)
	awaitFlow(t, "a", 17)
	_, table := millrace(t, r.dir, "sources", "--control", "ctl", "--json=false")
	expect(t, table, `^SOURCE +FLOW +PACKETS +BYTES`, `^127\.0\.0\.5 +a +17 +3400 `, `^::1 +b +3 +600 `)
	if got := r.sources("--flow", "b").Sources; len(got) != 1 || got[0].Packets != 3 {
		t.Errorf("flow b has %+v", got)
	}
	if got := r.sources("--quiet-for", "1h").Sources; len(got) != 0 {
		t.Errorf("%+v are quiet", got)
	}

	_, out := millrace(t, r.dir, "run", "--flow", "udp:9003", "--control", "ctl")
	expect(t, out, "control socket ctl: a running program listens there")
	status, out := millrace(t, r.dir, "run", "--flow", "udp:9003", "--control", "other", "--output", "json:missing/x")
	if _, err := os.Stat(r.path("other")); status != 1 || err == nil {
		t.Errorf("a failed start left its socket, or gave status %d: %s", status, out)
	}
	r.sources()

	r.Signal(syscall.SIGKILL)
	again := exec.Command(testutil.Millrace(t), "run", "--config", "m.toml", "--max-sources", "0")
	again.Dir = r.dir
	r.Daemon = testutil.Start(t, again)
	_, out = millrace(t, r.dir, "sources", "--control", "ctl")
	expect(t, out, "does not track sources, as max_sources is 0")
	r.Stop()
	if _, err := os.Stat(r.path("ctl")); err == nil {
		t.Error("the socket outlives the daemon")
	}
}

func TestControlIsForItsOwner(t *testing.T) {
	testutil.NeedRoot(t)
	if !testutil.Isolate(t) {
		return
	}
	r := start(t, "control = 'ctl'\nuser = '1234:1234'\n", flow("a", "udp:9000"))
	as := func(user uint32) string {
		cmd := exec.Command(testutil.Millrace(t), "sources", "--control", "ctl")
		cmd.Dir = r.dir
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: user, Gid: 1234}}
		out, _ := cmd.CombinedOutput()
		return string(out)
	}
	expect(t, as(0), `"sources": \[\]`)
	expect(t, as(1234), `"sources": \[\]`)
	expect(t, as(1235), "permission denied; run this as the daemon's user")
	testutil.Check(t, os.Chmod(r.path("ctl"), 0o666))
	expect(t, as(1235), "user 1235 may not use this socket")
	r.Stop()
	if _, err := os.Stat(r.path("ctl")); err == nil {
		t.Error("the socket outlives the daemon")
	}
}
