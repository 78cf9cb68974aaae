package testutil

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

const isolatedVariable = "MILLRACE_TEST_ISOLATED"

// Isolate runs the calling test again in a process with network and mount
// namespaces of its own, where only loopback exists. It returns true there. In
// the first process it returns false, and the test must then return at once.
func Isolate(t *testing.T) bool {
	t.Helper()
	if name := os.Getenv(isolatedVariable); name != "" {
		if name == t.Name() {
			Sh(t, "mount -t sysfs sysfs /sys && ip link set lo up")
		}
		return true
	}
	NeedRoot(t)
	NeedTool(t, "ip")
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	child := exec.Command(os.Args[0], "-test.run", pattern, "-test.v", "-test.timeout", "5m")
	child.Env = append(os.Environ(), isolatedVariable+"="+t.Name())
	// Go makes the mounts private only when it unshares, not when it clones.
	child.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS, Pdeathsig: unix.SIGKILL}
	out, err := child.CombinedOutput()
	switch {
	case err == nil && strings.Contains(string(out), "--- SKIP: "+t.Name()+" "):
		t.Skipf("%s", out)
	case err != nil || !strings.Contains(string(out), "--- PASS: "+t.Name()+" "):
		t.Fatalf("in its own namespace: %v\n%s", err, out)
	}
	t.Logf("%s", out)
	return false
}

// Sh runs a shell command, which must succeed, and returns its output.
func Sh(t testing.TB, command string) string {
	t.Helper()
	out, err := exec.Command("sh", "-c", command).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", command, err, out)
	}
	return string(out)
}

// The two ends of the link that NewPeer makes. They match those in the guest tests.
const (
	HostLink, PeerLink = "eth0", "wire"
	HostMAC, PeerMAC   = "02:00:00:00:00:02", "02:00:00:00:00:01"
	HostIP4, PeerIP4   = "198.18.0.2", "198.18.0.1"
	HostIP6, PeerIP6   = "fd00::2", "fd00::1"
)

// A Peer is a second network namespace, at the far end of a veth pair.
type Peer struct {
	t    testing.TB
	path string
}

// NewPeer joins an isolated test to a new peer, with that many queues each way.
func NewPeer(t testing.TB, queues int) *Peer {
	t.Helper()
	if os.Getenv(isolatedVariable) == "" {
		t.Fatal("NewPeer needs Isolate")
	}
	p := NewNamespace(t)
	t.Cleanup(func() { _ = exec.Command("ip", "link", "delete", HostLink).Run() }) // the test may have done so
	p.Connect(queues)
	return p
}

// NewNamespace returns a peer that is joined to nothing.
func NewNamespace(t testing.TB) *Peer {
	t.Helper()
	holder := exec.Command("cat")
	holder.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET}
	stdin, err := holder.StdinPipe()
	if err == nil {
		err = holder.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		stdin.Close()
		_ = holder.Wait()
	})
	return &Peer{t, fmt.Sprintf("/proc/%d/ns/net", holder.Process.Pid)}
}

// Connect makes the veth pair; again, if the test has deleted it.
func (p *Peer) Connect(queues int) {
	p.t.Helper()
	counts := fmt.Sprintf("numrxqueues %d numtxqueues %[1]d", queues)
	pid := strings.Split(p.path, "/")[2]
	const configure = "ip address add %[2]s/24 dev %[1]s && ip address add %[3]s/64 dev %[1]s nodad && ip link set %[1]s up"
	Sh(p.t, fmt.Sprintf("ip link add %s address %s %s type veth peer name %s address %s %[3]s netns %[6]s", HostLink, HostMAC, counts, PeerLink, PeerMAC, pid))
	Sh(p.t, fmt.Sprintf(configure, HostLink, HostIP4, HostIP6))
	p.Sh("ip link set lo up && " + fmt.Sprintf(configure, PeerLink, PeerIP4, PeerIP6))
	p.awaitUp(HostLink, PeerLink)
}

// Link joins the test to the peer by one more veth pair, with one queue.
func (p *Peer) Link(hostLink, peerLink string, hostAddr, peerAddr netip.Prefix) {
	p.t.Helper()
	Sh(p.t, fmt.Sprintf("ip link add %s type veth peer name %s netns %s", hostLink, peerLink, p.path))
	const configure = "ip address add %s dev %s && ip link set %[2]s up"
	Sh(p.t, fmt.Sprintf(configure, hostAddr, hostLink))
	p.Sh(fmt.Sprintf(configure, peerAddr, peerLink))
	p.awaitUp(hostLink, peerLink)
}

func (p *Peer) awaitUp(hostLink, peerLink string) {
	p.t.Helper()
	Eventually(p.t, "the link to come up", func() bool {
		return strings.Contains(Sh(p.t, "ip link show "+hostLink), "state UP") && strings.Contains(p.Sh("ip link show "+peerLink), "state UP")
	})
}

// Command returns a command that runs in the peer.
func (p *Peer) Command(name string, args ...string) *exec.Cmd {
	return exec.Command("nsenter", append([]string{"--net=" + p.path, name}, args...)...)
}

// Sh runs a shell command in the peer.
func (p *Peer) Sh(command string) string {
	p.t.Helper()
	out, err := p.Command("sh", "-c", command).CombinedOutput()
	if err != nil {
		p.t.Fatalf("in the peer, %s: %v\n%s", command, err, out)
	}
	return string(out)
}

// Do runs f on a thread in the peer. Sockets that f makes stay there, and can
// be used from anywhere.
func (p *Peer) Do(f func() error) {
	p.t.Helper()
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		result <- inNamespace(p.path, f)
	}()
	if err := <-result; err != nil {
		p.t.Fatalf("in the peer: %v", err)
	}
}

func inNamespace(path string, f func() error) error {
	home, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		return err
	}
	defer home.Close()
	there, err := os.Open(path)
	if err != nil {
		return err
	}
	defer there.Close()
	if err := unix.Setns(int(there.Fd()), unix.CLONE_NEWNET); err != nil {
		return err
	}
	// This may be the main thread, whose namespace is the one in /proc/self.
	defer func() {
		if unix.Setns(int(home.Fd()), unix.CLONE_NEWNET) == nil {
			runtime.UnlockOSThread()
		}
	}()
	return f()
}

// Eventually waits until done is true, and fails the test after 30 seconds.
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// Path returns the file of the peer's namespace, as "ip link add ... netns" takes it.
func (p *Peer) Path() string { return p.path }
