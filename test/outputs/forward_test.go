package outputs

import (
	"fmt"
	"net"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/testutil"
)

func TestTwoDeadDestinationsCostTwoLiveOnesNothing(t *testing.T) {
	r := newRig(t)
	if r == nil {
		return
	}
	local := r.listen("127.0.0.1:2055")
	var remote *net.UDPConn
	r.peer.Do(func() error {
		remote = r.listen("198.18.0.1:2055")
		return nil
	})
	d := r.run("--flow udp:9000 --output udp:198.18.0.8:2055,queue=1MiB --output udp:198.18.0.1:2055" +
		" --output udp:198.18.0.9:2055 --output udp:127.0.0.1:2055")
	const count = 50000
	r.relay(r.dial(host4), testutil.Numbered(0, count, 500), local, remote)
	for name, s := range d.stop(count) {
		dead := strings.Contains(name, ".8:") || strings.Contains(name, ".9:")
		if dead && (s.Sent != 0 || s.Drops["unreachable"] == 0) || !dead && s.Sent != count {
			t.Errorf("%s: %+v", name, s)
		}
	}
	if n := strings.Count(d.Log.String(), "does not answer ARP"); n != 2 {
		t.Errorf("%d reports of a dead destination; want one for each", n)
	}
}

func TestAFXDPInAndLoopbackOut(t *testing.T) {
	r := newRig(t)
	if r == nil {
		return
	}
	plain, kept := r.listen("127.0.0.1:2055"), r.listen("127.0.0.1:2056")
	d := r.run("--interface eth0 --backend afxdp --flow udp:9000 --output udp:127.0.0.1:2055 --output udp:127.0.0.1:2056,keep-source")
	r.relay(r.dial(host4), testutil.Numbered(0, 10000, 100), plain, kept)
	d.stop(10000)
}

func TestEcho(t *testing.T) {
	r := newRig(t)
	if r == nil {
		return
	}
	for _, backend := range []string{"socket", "afxdp"} {
		d := r.run("--interface eth0 --flow udp:9000 --output echo --backend " + backend)
		for _, conn := range []*net.UDPConn{r.dial(host4), r.dial(host6)} {
			r.relay(conn, testutil.Numbered(0, 100, 100), conn)
		}
		if s := d.stop(200)["echo"]; s.Sent != 200 {
			t.Errorf("%s: %+v", backend, s)
		}
	}
}

func TestAHundredOutputs(t *testing.T) {
	r := newRig(t)
	if r == nil {
		return
	}
	args, payloads := "--flow udp:9000", testutil.Numbered(0, 500, 100)
	var receivers []*net.UDPConn
	for i := range 50 {
		receivers = append(receivers, r.listen(fmt.Sprint("127.0.0.1:", 2000+i)))
		args += fmt.Sprintf(" --output udp:%v --output pcap:%d.pcapng", receivers[i].LocalAddr(), i)
	}
	d := r.run(args)
	r.relay(r.dial(host4), payloads, receivers...)
	outputs := d.stop(len(payloads))
	for name, s := range outputs {
		if s.Sent != uint64(len(payloads)) {
			t.Errorf("%s: %+v", name, s)
		}
	}
	if len(outputs) != 100 {
		t.Errorf("%d outputs", len(outputs))
	}
	r.same(payloadsOf(r.replay("0.pcapng")), payloads)
	testutil.Sh(t, "for f in *.pcapng; do cmp 0.pcapng $f || exit; done")
}

func TestKeepSourceNamesItsCapability(t *testing.T) {
	r := newRig(t, "setpriv")
	if r == nil {
		return
	}
	out, err := exec.Command("setpriv", "--bounding-set", "-net_raw", testutil.Millrace(t),
		"run", "--duration", "1s", "--flow", "udp:9000", "--output", "udp:127.0.0.1:2055,keep-source").CombinedOutput()
	if err == nil || !strings.Contains(string(out), "keep-source needs CAP_NET_RAW") {
		t.Errorf("%v: %s", err, out)
	}
}

func TestDSCPIsKeptFromSockets(t *testing.T) {
	r := newRig(t)
	if r == nil {
		return
	}
	collector, exporter := r.listenInPeer("198.18.0.1:2055"), r.dial(host4)
	d := r.run("--flow udp:9000 --output udp:198.18.0.1:2055,dscp=keep,bypass")
	r.setOption(exporter, unix.SOL_IP, unix.IP_TOS, 46<<2)
	send(exporter, []byte("marked"))
	if got := r.nextArrival(collector); got.dscp != 46 {
		t.Errorf("%+v", got)
	}
	d.awaitLog("bypass has no effect", 1)
	d.stop(1)
}
