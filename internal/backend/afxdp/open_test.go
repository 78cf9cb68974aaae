package afxdp

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
)

const holderVariable = "MILLRACE_TEST_HOLD_AFXDP"

// TestMain lets a test start a process that opens its veth, says how that went,
// and holds it until its input ends.
func TestMain(m *testing.M) {
	if os.Getenv(holderVariable) == "" {
		os.Exit(m.Run())
	}
	r := &rig{host: host.NewMonitor(host.Linux{}), scope: &backend.Scope{Promiscuous: true}}
	var err error
	r.Device, err = Open(r.config(1), Options{})
	if err == nil {
		err = r.replace([]flow.Rule{{Port: 9000}})
	}
	fmt.Println(err)
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func hold(t *testing.T, wrapper ...string) (kill func(), result string) {
	args := append(wrapper, os.Args[0])
	holder := exec.Command(args[0], args[1:]...)
	holder.Env = append(os.Environ(), holderVariable+"=1")
	_, err := holder.StdinPipe()
	testutil.Check(t, err)
	out, err := holder.StdoutPipe()
	testutil.Check(t, err)
	testutil.Check(t, holder.Start())
	kill = func() { _, _ = holder.Process.Kill(), holder.Wait() }
	t.Cleanup(kill)
	result, err = bufio.NewReader(out).ReadString('\n')
	testutil.Check(t, err)
	return kill, strings.TrimSpace(result)
}

func TestRestartAfterKill(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := newRig(t, 4)
	kill, result := hold(t)
	if result != "<nil>" {
		t.Fatal(result)
	}
	_, err := Open(r.config(1), Options{})
	wantError(t, err, "another XDP program")
	kill()
	kernel := listen(t, 9000)
	r.inject(frameFromPort(0))
	testutil.Eventually(t, "the port to return to the kernel", func() bool { return len(kernel()) == 1 })
	r.open(r.config(1), Options{}, "udp:9000")
	r.wantMode(Copy)
	if features := r.Info().Features; features["quick_path"] != "true" || features["why_not_quick_path"] != "" {
		t.Errorf("features: %v", features)
	}
	r.inject(frameFromPort(1))
	r.await(1)
}

func TestPrivileges(t *testing.T) {
	testutil.NeedTool(t, "setpriv", "prlimit")
	if !testutil.Isolate(t) {
		return
	}
	newRig(t, 1)
	for _, c := range []struct{ capabilities, want string }{
		{"", "CAP_BPF"},
		{",+bpf,+net_admin", "CAP_NET_RAW"},
		{",+bpf,+net_admin,+net_raw", "memlock"},
		{",+bpf,+net_admin,+net_raw,+ipc_lock", "<nil>"},
	} {
		kill, result := hold(t, "prlimit", "--memlock=65536", "setpriv", "--inh-caps=-all", "--bounding-set=-all"+c.capabilities)
		if kill(); !strings.Contains(result, c.want) {
			t.Errorf("with %q: %s", c.capabilities, result)
		}
	}
}

func TestForeignProgramStays(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := newRig(t, 1)
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Name: "foreign", Type: ebpf.XDP, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, 2), asm.Return()}})
	testutil.Check(t, err)
	defer program.Close()
	host, err := net.InterfaceByName(testutil.HostLink)
	testutil.Check(t, err)
	for _, flags := range []link.XDPAttachFlags{link.XDPDriverMode, link.XDPGenericMode} {
		foreign, err := link.AttachXDP(link.XDPOptions{Program: program, Interface: host.Index, Flags: flags})
		testutil.Check(t, err)
		attached := func() string { _, id, _ := strings.Cut(testutil.Sh(t, "ip link show eth0"), "prog/xdp"); return id }
		before := attached()
		_, err = Open(r.config(1), Options{})
		wantError(t, err, "another XDP program")
		if after := attached(); before == "" || after != before {
			t.Errorf("the program was %q and is %q", before, after)
		}
		testutil.Check(t, foreign.Close())
	}
}

func TestChoiceOfMode(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := newRig(t, 1)
	refuse := func(name, mode, why string) {
		t.Helper()
		cfg := r.config(1)
		cfg.Interface = name
		_, err := Open(cfg, Options{Mode: mode})
		wantError(t, err, why)
	}
	refuse("eth0", "fast", "unknown mode")
	refuse("eth0", ZeroCopy, "leave the mode unset")
	refuse("lo", "", "not an Ethernet interface")
	refuse("eth9", "", "no such interface")

	r.peer.Sh("ip link set wire mtu 9000") // too much for native XDP in one buffer
	refuse("eth0", Copy, "leave the mode unset")
	r.open(r.config(1), Options{}, "udp:9000,vlan=5")
	r.wantMode(Generic)
	r.wantWarning("txvlan off")
	if features := r.Info().Features; features["quick_path"] != "false" || features["why_not_quick_path"] == "" {
		t.Errorf("features: %v", features)
	}
	r.inject(testframe.Spec{VLANs: []uint16{5}}.Build())
	r.await(1)
	testutil.Check(t, r.Close())
	if state := testutil.Sh(t, "ip link show eth0"); strings.Contains(state, "xdp") {
		t.Errorf("a program is left: %s", state)
	}
}

func TestBridge(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := newRig(t, 1)
	testutil.Sh(t, "ip link add br0 address "+testutil.HostMAC+" up type bridge && ip link set eth0 master br0")
	testutil.Eventually(t, "forwarding", func() bool { return strings.Contains(testutil.Sh(t, "ip -d link show eth0"), "forwarding") })
	cfg := r.config(1)
	cfg.Interface = "br0"
	r.open(cfg, Options{}, "udp:9000")
	r.wantMode(Generic)
	r.inject(frameFromPort(0))
	r.await(1)
	testutil.Check(t, r.Close())

	testutil.Sh(t, "ip link add wide numrxqueues 4 numtxqueues 4 master br0 type veth")
	_, err := Open(cfg, Options{})
	wantError(t, err, "name the member")
}
