package doctor

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/testutil"
)

func examineThisHost(t *testing.T, name string) *Report {
	t.Helper()
	h, err := ThisHost()
	if err != nil {
		t.Fatal(err)
	}
	return examine(t, h, name)
}

// predict holds the doctor's prediction to the engine, which it leaves open.
func predict(t *testing.T, name string, want engine.Backend) *engine.Engine {
	t.Helper()
	r := examineThisHost(t, name)
	e, err := engine.Open(engine.Config{Interface: name})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { e.Close() })
	i, info := r.Interfaces[0], e.Info()
	if i.Backend != string(want) || info.Backend != want || want == engine.AFXDP && i.XDPMode != "" && i.XDPMode != info.Features["mode"] {
		t.Errorf("want %s; the engine has %+v, and the doctor says\n%s", want, info, r)
	}
	return e
}

func TestPredictionsOnVeth(t *testing.T) {
	testutil.NeedTool(t, "ethtool")
	if !testutil.Isolate(t) {
		return
	}
	testutil.NewPeer(t, 4)
	testutil.Sh(t, "ip link add br0 type bridge && ip link add br1 numrxqueues 1 type bridge && "+
		"ip link add v0 numrxqueues 4 numtxqueues 4 type veth peer name v1 && ip link set v0 master br1")
	const settings = "ip -details link show eth0"
	before := testutil.Sh(t, settings)
	all := examineThisHost(t, "").Interfaces
	i := all[slices.IndexFunc(all, func(i Interface) bool { return i.Name == "eth0" })]
	if _, counted := i.Counters["rx_dropped"]; !counted || i.Driver != "veth" || i.Queues != 4 {
		t.Errorf("got %+v", i)
	}
	if after := testutil.Sh(t, settings); after != before {
		t.Errorf("the host changed from\n%sto\n%s", before, after)
	}

	testutil.Sh(t, "ethtool -L eth0 rx 2")
	if i := examineThisHost(t, "eth0").Interfaces[0]; i.Queues != 2 {
		t.Errorf("%d queues, with 2 of 4 in use", i.Queues)
	}
	testutil.Sh(t, "ethtool -L eth0 rx 4")

	predict(t, "lo", engine.Socket)
	predict(t, "br0", engine.AFXDP)
	predict(t, "br1", engine.Socket)
	predict(t, "eth0", engine.AFXDP)
	predict(t, "eth0", engine.Socket) // the first engine's program is in the way
	if r := examineThisHost(t, "eth0"); !slices.Contains(warnings(r), "xdp_program") {
		t.Error(r)
	}
}

func TestTheCommand(t *testing.T) {
	testutil.NeedTool(t, "setpriv", "prlimit")
	millrace := testutil.Millrace(t)
	if !testutil.Isolate(t) {
		return
	}
	testutil.NewPeer(t, 1)
	const nobody, granted = "setpriv --reuid 65534 --regid 65534 --clear-groups ", "+net_raw,+net_admin,+bpf "
	const capable = nobody + "--inh-caps " + granted + "--ambient-caps " + granted
	for user, want := range map[string]string{"": "afxdp", nobody: "socket", "prlimit --memlock=1048576 " + capable: "socket"} {
		var r Report
		var summary struct{ Backend string }
		doctor := testutil.Sh(t, user+millrace+" doctor --json --interface eth0")
		run := testutil.Sh(t, user+millrace+" run --interface eth0 --flow udp:9000 --duration 10ms --summary - 2>/dev/null")
		if json.Unmarshal([]byte(doctor), &r) != nil || json.Unmarshal([]byte(run), &summary) != nil || r.Interfaces[0].Backend != want || summary.Backend != want {
			t.Errorf("as %q, want %s:\n%s%s", user, want, doctor, run)
		}
	}
	if page := testutil.Sh(t, nobody+millrace+" doctor"); !strings.Contains(page, "\nlo: ") || !strings.Contains(page, "fix: setcap") {
		t.Error(page)
	}
	var both Report
	testutil.Check(t, json.Unmarshal([]byte(testutil.Sh(t, millrace+" doctor --json --interface eth0 --interface lo")), &both))
	if len(both.Interfaces) != 2 || both.Interfaces[0].Backend != "afxdp" || both.Interfaces[1].Backend != "socket" {
		t.Errorf("for two interfaces: %+v", both)
	}
	out, err := exec.Command(millrace, "doctor", "--interface", "eth7").CombinedOutput()
	if fmt.Sprint(err) != "exit status 1" || !strings.Contains(string(out), `"eth7"; this host has lo`) {
		t.Errorf("for an unknown interface: %v\n%s", err, out)
	}
}
