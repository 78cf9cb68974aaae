package daemon_test

import (
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
)

// A watcher is a running tap or tcpdump.
type watcher struct {
	*exec.Cmd
	t        *testing.T
	out, log testutil.Buffer
}

// watch returns once the command has logged a word. Its output goes to stdout, unless that is nil.
func (r *rig) watch(ready string, stdout io.Writer, name string, args ...string) *watcher {
	r.t.Helper()
	w := &watcher{Cmd: exec.Command(name, args...), t: r.t}
	w.Dir = r.dir
	w.Stderr = &w.log
	w.Stdout = stdout
	if stdout == nil {
		w.Stdout = &w.out
	}
	testutil.Check(r.t, w.Start())
	r.t.Cleanup(func() { _ = w.Process.Kill() })
	testutil.Eventually(r.t, name+" to say "+ready, func() bool { return strings.Contains(w.log.String(), ready) })
	return w
}

func (r *rig) tap(stdout io.Writer, args string) *watcher {
	r.t.Helper()
	return r.watch("attached", stdout, testutil.Millrace(r.t), strings.Fields("tap --control ctl "+args)...)
}

// end returns the output of a command that ends by itself.
func (w *watcher) end() string {
	w.t.Helper()
	if err := w.Wait(); err != nil {
		w.t.Fatal(err, w.log.String())
	}
	return w.out.String()
}

func (w *watcher) read(command string) string {
	path := w.t.TempDir() + "/stream"
	write(w.t, path, w.end())
	return testutil.Sh(w.t, command+" -r "+path+" 2>/dev/null")
}

func inject(peer *testutil.Peer, frames ...[]byte) {
	peer.Do(func() error {
		fd := testutil.Must(unix.Socket(unix.AF_PACKET, unix.SOCK_RAW, 0))
		defer unix.Close(fd)
		to := &unix.SockaddrLinklayer{Ifindex: testutil.Must(net.InterfaceByName("wire")).Index}
		for _, frame := range frames {
			if err := unix.Sendto(fd, frame, 0, to); err != nil {
				return err
			}
		}
		return nil
	})
}

func TestTapsSeePacketsAsTheyCame(t *testing.T) {
	testutil.NeedTool(t, "tcpdump", "tshark")
	if !testutil.Isolate(t) {
		return
	}
	peer := testutil.NewPeer(t, 1)
	r := start(t, "control = 'ctl'\ninterface = 'eth0'\nbackend = 'afxdp'\n", flow("a", "udp:9000", "echo")+flow("b", "udp:4789"))
	all := r.tap(nil, "--count 3")
	lines := r.tap(nil, "--text --count 1 vxlan,key=7,if=eth0")
	dropped := r.tap(nil, "--dropped --count 2 udp:9000")
	droppedLines := r.tap(nil, "--dropped --text")

	s := testframe.Spec{DstMAC: testutil.Must(net.ParseMAC(testutil.HostMAC)), Payload: make([]byte, 20)}
	sound, corrupt, overlong := s.Build(), s.Build(), s.Build()
	corrupt[50]++
	overlong[39] += 9 // the UDP length
	s.Tunnel = testframe.VXLAN
	s.OuterSrcPort = 50000
	s.Key = 6
	otherKey, corruptElsewhere := s.Build(), s.Build()
	corruptElsewhere[40] = 1 // the UDP checksum
	s.Key = 7
	inject(peer, corruptElsewhere, corrupt, overlong, sound, otherKey, s.Build(), sound)

	expect(t, all.read("tcpdump -tn"), `\AIP 198.18.0.1.1000 > 198.18.0.2.9000: UDP, length 20\n.*vni 6\n.*\n.*vni 7\n.*\n\z`)
	expect(t, lines.end(), `\A[\d:.]+ vxlan \S+ > \S+ key 7: 198.18.0.1:1000 > 198.18.0.2:9000 UDP, length 20\n\z`)
	expect(t, dropped.read("tshark -T fields -e udp.dstport -e frame.comment"), `\A9000\tbad_udp_checksum\n9000\tmalformed\n\z`)
	status, out := millrace(t, r.dir, "tap", "--control", "ctl", "udp:9000,if=eth9")
	expect(t, fmt.Sprint(status, out), `^1.*if=eth9, and its interfaces are \["eth0"\]`)
	r.Stop()
	expect(t, droppedLines.end(), `\A.*key 6.*dropped: bad_udp_checksum\n.*:9000 UDP, length 20, dropped: bad_udp_checksum\n.*dropped: malformed\n\z`)
	expect(t, droppedLines.log.String(), "the daemon has stopped", `"shown": 3, "lost": 0`)
}

func TestAStuckTapLosesOnlyItsOwnPackets(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := start(t, "control = 'ctl'\ntiles = 2\n", flow("a", "udp:9000")+flow("b", "udp:9001,src=127.0.0.5"))
	unread, pipe, err := os.Pipe()
	testutil.Check(t, err)
	defer unread.Close()
	defer pipe.Close()
	stuck, killed, sound := r.tap(pipe, ""), r.tap(nil, ""), r.tap(nil, "--text udp:9000")
	refused := r.tap(nil, "--dropped --text --count 1 udp:9001")
	testutil.Check(t, killed.Process.Kill())
	conn := testutil.Must(net.Dial("udp", "127.0.0.1:9000"))
	defer conn.Close()
	const packets = 200 // of more than a tap's queue holds
	for sent := 1; sent <= packets; sent++ {
		testutil.Must(conn.Write(make([]byte, 60000)))
		if sent%20 == 0 {
			testutil.Eventually(t, "the lines", func() bool { return strings.Count(sound.out.String(), "length 60000\n") == sent })
		}
	}
	awaitFlow(t, "a", packets)
	send(9001, 1)
	expect(t, refused.end(), `> 127.0.0.1:9001 UDP, length 200, dropped: no_flow$`)
	for _, w := range []*watcher{stuck, sound} {
		testutil.Check(t, w.Process.Signal(syscall.SIGINT))
	}
	sound.end()
	expect(t, sound.log.String(), `"shown": 200, "lost": 0`)
	_ = stuck.Wait() // it fails, as its output is cut off
	counts := regexp.MustCompile(`"shown": (\d+), "lost": ([1-9]\d*)`).FindStringSubmatch(stuck.log.String())
	if counts == nil || testutil.Must(strconv.Atoi(counts[1]))+testutil.Must(strconv.Atoi(counts[2])) != packets {
		t.Errorf("the stuck tap says %s", stuck.log.String())
	}
	testutil.Eventually(t, "every tap to leave", func() bool { return strings.Count(r.Log.String(), "a tap has left") == 4 })
	r.Stop()
}

func TestSIGHUPReopensARenamedFile(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	flows := flow("a", "udp:9000", "json:f")
	r := start(t, "", flows)
	for i, next := range []string{flows, flow("a", "udp:9000", "json:f,queue=2MB")} {
		send(9000, 2+i)
		testutil.Eventually(t, "the lines", func() bool { return r.lines("f") == 2+i })
		testutil.Check(t, os.Rename(r.path("f"), r.path("old")))
		r.mustReload(next)
	}
	send(9000, 4)
	awaitFlow(t, "a", 9)
	r.Stop()
	if r.lines("old") != 3 || r.lines("f") != 4 {
		t.Errorf("the files have %d and %d lines", r.lines("old"), r.lines("f"))
	}
}
