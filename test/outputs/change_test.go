package outputs

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/millrace-io/millrace/internal/app/output/resolve/dnstest"
	"github.com/millrace-io/millrace/internal/testutil"
)

// configure writes the file "config". Each flow is a rule, and then its outputs.
func (r *rig) configure(flows ...string) {
	var text strings.Builder
	for _, f := range flows {
		words := strings.Fields(f)
		fmt.Fprintf(&text, "[[flow]]\nrule = %q\noutputs = [\"%s\"]\n", words[0], strings.Join(words[1:], `", "`))
	}
	testutil.Check(r, os.WriteFile("config", []byte(text.String()), 0o600))
}

func (d running) awaitLog(text string, count int) {
	d.t.Helper()
	testutil.Eventually(d.t, text, func() bool { return strings.Count(d.Log.String(), text) == count })
}

func TestFailedStartsAndReloadsLeaveRecordingsAlone(t *testing.T) {
	r := newRig(t)
	if r == nil {
		return
	}
	const recorders = "udp:9000 pcap:feed.pcapng,rotate-size=100kB,keep=5 pcap:feed-last.pcapng,overwrite"
	r.configure(recorders + " udp:127.0.0.1:2055")
	d := r.run("--config config")
	r.relay(r.dial(host4), testutil.Numbered(0, 600, 1000), r.listen("127.0.0.1:2055"))
	d.stop(600)
	before := testutil.Sh(t, "cksum feed*")
	if rotated := testutil.Must(filepath.Glob("feed_*")); len(rotated) != 5 {
		t.Fatalf("the files are %v", rotated)
	}

	r.listen("0.0.0.0:9000")
	r.configure("udp:9001 count")
	d = r.run("--config config")
	r.configure(recorders + " pcap:feed-new.pcapng json:feed.json")
	for i := range 5 {
		testutil.Check(t, d.Process.Signal(syscall.SIGHUP))
		d.awaitLog("reload failed", i+1)
		start, _ := runCommand(t, "--config config")
		if out, err := start.CombinedOutput(); err == nil || !strings.Contains(string(out), "9000") {
			t.Fatalf("starting on a taken port: %v\n%s", err, out)
		}
	}
	d.Stop()
	if after := testutil.Sh(t, "cksum feed*"); after != before {
		t.Errorf("the files were\n%sand are\n%s", before, after)
	}
}

func TestAReloadAndAnExitDoNotWaitForDNS(t *testing.T) {
	r := newRig(t)
	if r == nil {
		return
	}
	dns := dnstest.Start(t)
	dns.Set("collector.test", "127.0.0.2")
	r.configure("udp:9000 udp:collector.test:2055 udp:missing.test:2055")
	d, conn, collector := r.run("--config config"), r.dial(host4), r.listen("127.0.0.2:2055")
	r.relay(conn, testutil.Numbered(0, 10, 10), collector)
	d.awaitLog("name has no address", 1)

	dns.Silent.Store(true)
	r.configure("udp:9000 udp:collector.test:2055,ttl=9 udp:silent.test:2055")
	testutil.Check(t, d.Process.Signal(syscall.SIGHUP))
	d.awaitLog("reloaded", 1)
	r.relay(conn, testutil.Numbered(10, 10, 10), collector)
	d.Stop()
	if log := d.Log.String(); strings.Contains(log, "timeout") {
		t.Errorf("it outlasted a lookup:\n%s", log)
	}
}

func TestACollectorsAddressMovesToThisHost(t *testing.T) {
	r := newRig(t)
	if r == nil {
		return
	}
	d := r.run("--flow udp:9000 --output udp:198.18.0.7:9000 --output udp:127.0.0.1:2055")
	testutil.Sh(t, "ip address add 198.18.0.7/32 dev eth0")
	d.awaitLog("sending is stopped", 1)
	r.relay(r.dial(host4), testutil.Numbered(0, 10, 10), r.listen("127.0.0.1:2055"))
	if s := d.stop(10)["udp:198.18.0.7:9000"]; s.Drops["loop"] != 10 {
		t.Errorf("%+v", s)
	}
}
