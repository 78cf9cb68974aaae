package outputs

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
)

func (r *rig) same(got, want [][]byte) {
	r.Helper()
	if !slices.EqualFunc(got, want, bytes.Equal) {
		r.Fatalf("got %d payloads, which are not the %d sent", len(got), len(want))
	}
}

// agree requires tshark and replay to find the datagrams in a recording, with
// their times and sound checksums.
func (r *rig) agree(path string, datagrams []datagram) {
	r.Helper()
	if diff := cmp.Diff(datagrams, r.replay(path)); diff != "" {
		r.Errorf("replaying %s:\n%.2000s", path, diff)
	}
	var want strings.Builder
	for _, d := range datagrams {
		at := testutil.Must(time.Parse(time.RFC3339Nano, d.Time))
		fmt.Fprintf(&want, "%d.%09d\t1\t\t%s\n", at.Unix(), at.Nanosecond(), hex.EncodeToString(d.Payload))
	}
	got := r.output("tshark", strings.Fields("-n -r "+path+" -o ip.check_checksum:TRUE -o udp.check_checksum:TRUE -d udp.port==9000,data"+
		" -T fields -e frame.time_epoch -e udp.checksum.status -e _ws.expert.message -e udp.payload")...)
	if diff := cmp.Diff(want.String(), got); diff != "" {
		r.Errorf("tshark on %s:\n%.2000s", path, diff)
	}
}

// sendVaried returns how many datagrams it sent.
func (r *rig) sendVaried(backend string) (count int) {
	for _, address := range []string{host4, host6} {
		conn, sizes := r.dial(address), []int{0, 1, 2, 3, 17, 1400}
		if backend == "socket" {
			sizes = append(sizes, 9000, 65507)
		}
		for _, size := range sizes {
			send(conn, bytes.Repeat([]byte{'x'}, size))
		}
		if count += len(sizes); backend == "socket" { // these arrive coalesced
			_ = testutil.Must(conn.SyscallConn()).Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_UDP, unix.UDP_SEGMENT, 100) })
			send(conn, bytes.Join(testutil.Numbered(0, 11, 30), nil))
			count += 4
		}
	}
	r.peer.Do(func() error {
		conn := testutil.Must(net.Dial("ip4:gre", testutil.HostIP4))
		defer conn.Close()
		for _, tunnel := range []testframe.Tunnel{testframe.GRE, testframe.GREEthernet, testframe.ERSPAN2} {
			const greAt = 34
			testutil.Must(conn.Write(testframe.Spec{Tunnel: tunnel, Payload: []byte("a datagram in a tunnel")}.Build()[greAt:]))
			count++
		}
		return nil
	})
	return count
}

func TestTsharkAndReplayReadRecordings(t *testing.T) {
	r := newRig(t, "tshark")
	if r == nil {
		return
	}
	r.peer.Sh("ip neighbour add fd00::2 lladdr " + testutil.HostMAC + " dev wire")
	for _, backend := range []string{"socket", "afxdp"} {
		d := r.run("--interface eth0 --flow udp:9000 --flow gre --flow erspan --output json" +
			" --output pcap:whole.pcapng,overwrite --output pcap:decap.pcapng,decap,overwrite --backend " + backend)
		count := r.sendVaried(backend)
		testutil.Eventually(t, "every datagram", func() bool { return strings.Count(d.Out.String(), "\n") == count })
		d.stop(count)
		datagrams := parseLines(d.Out.String())
		r.agree("whole.pcapng", datagrams)
		for i := range datagrams {
			datagrams[i].Encap = "none"
		}
		r.agree("decap.pcapng", datagrams)
	}
}

func TestTcpdumpReadsTheStreamAsItComes(t *testing.T) {
	r := newRig(t, "tcpdump")
	if r == nil {
		return
	}
	var printed testutil.Buffer
	tcpdump := exec.Command("tcpdump", "-lnqr", "-", "-c", "3")
	tcpdump.Stdout = &printed
	cmd, summary := runCommand(t, "--flow udp:9000 --output pcap:- --output udp:127.0.0.1:2055")
	cmd.Stdout = testutil.Must(tcpdump.StdinPipe())
	if err := tcpdump.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = tcpdump.Process.Kill() })
	d, conn, other := running{testutil.Start(t, cmd), t, summary}, r.dial(host4), r.listen("127.0.0.1:2055")
	for size := 10; size < 13; size++ {
		r.relay(conn, testutil.Numbered(0, 1, size), other)
		testutil.Eventually(t, "tcpdump's line", func() bool {
			return strings.Contains(printed.String(), fmt.Sprintf("> 198.18.0.2.9000: UDP, length %d\n", size))
		})
	}
	if err := tcpdump.Wait(); err != nil {
		t.Fatal(err)
	}
	// A reader that has gone costs only its own output.
	r.relay(conn, testutil.Numbered(0, 1000, 1000), other)
	if s := d.stop(1003)["pcap:-"]; s.Drops["write_error"] == 0 {
		t.Errorf("%+v", s)
	}
}

func TestAFullDiskIsCountedAndRecordingResumes(t *testing.T) {
	r := newRig(t, "tshark")
	if r == nil {
		return
	}
	testutil.Sh(t, "mkdir disk && mount -t tmpfs -o size=1m tmpfs disk")
	t.Cleanup(func() { _ = unix.Unmount("disk", unix.MNT_DETACH) })
	conn, other := r.dial(host4), r.listen("127.0.0.1:2055")
	for _, text := range []string{"pcap:disk/feed.pcapng", "pcap:disk/feed.pcapng,rotate-size=50kB,keep=100"} {
		testutil.Sh(t, "rm -f disk/* && head -c 900000 /dev/zero > disk/ballast")
		d := r.run("--flow udp:9000 --output udp:127.0.0.1:2055 --output " + text)
		r.relay(conn, testutil.Numbered(0, 400, 1000), other)
		testutil.Eventually(t, "the report", func() bool { return strings.Contains(d.Log.String(), "no space left on device") })
		testutil.Sh(t, "rm disk/ballast")
		last := testutil.Numbered(400, 100, 1000)
		r.relay(conn, last, other)
		s := d.stop(500)[text]
		var recorded [][]byte
		paths := testutil.Must(filepath.Glob("disk/*"))
		for _, path := range paths {
			recorded = append(recorded, payloadsOf(r.replay(path))...)
		}
		if s.Drops["disk_full"] == 0 || s.Sent != uint64(len(recorded)) || len(recorded) < 200 {
			t.Fatalf("%s holds %d packets, and counts %+v", text, len(recorded), s)
		}
		r.same(recorded[:100], testutil.Numbered(0, 100, 1000))
		r.same(recorded[len(recorded)-100:], last)
		r.output("tshark", "-nqr", paths[0])
	}
}

func TestAKilledRecordersFileReads(t *testing.T) {
	r := newRig(t)
	if r == nil {
		return
	}
	const args, blockSize = "--flow udp:9000 --output udp:127.0.0.1:2055 --output pcap:feed.pcapng,rotate-size=1GB", 1076
	d, conn, payloads := r.run(args), r.dial(host4), testutil.Numbered(0, 2050, 1000)
	path := testutil.Must(filepath.Glob("feed_*"))[0]
	r.relay(conn, payloads[:2000], r.listen("127.0.0.1:2055"))
	testutil.Eventually(t, "the file to grow", func() bool { return testutil.Must(os.Stat(path)).Size() >= 2000*blockSize })
	send(conn, payloads[2000:]...)
	d.Signal(syscall.SIGKILL)
	size := testutil.Must(os.Stat(path)).Size()

	r.run(args).stop(0)                                                                         // a restart leaves the file alone
	lines, _ := exec.Command(testutil.Millrace(t), "replay", path, "--output", "json").Output() // it fails at a cut block
	const headerSize = 60
	r.same(payloadsOf(parseLines(string(lines))), payloads[:(size-headerSize)/blockSize])
}
