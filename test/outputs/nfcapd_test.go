package outputs

import (
	"encoding/binary"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/millrace-io/millrace/internal/testutil"
)

const flowCount, recordsEach = 300, 30

// netflow5 returns a datagram of 30 made-up flows.
func netflow5(first uint32) []byte {
	words := []uint32{5<<16 | 30, 100000, 1700000000, 0, first, 0}
	for i := first; i < first+30; i++ {
		const net, tcp = 198<<24 | 19<<16, 6
		words = append(words, net+i, net+1000+i, 0, 1<<16|2, 1+i, 100*(1+i), 1000+i, 2000+i, (1024+i)<<16|443, tcp<<8, 0, 0)
	}
	return testutil.Must(binary.Append(nil, binary.BigEndian, words))
}

// collect runs nfcapd while feed does, and returns the flows that it recorded.
func (r *rig) collect(dir, address string, feed func()) []string {
	r.Helper()
	stop := r.startNfcapd(dir, address)
	feed()
	flows := stop()
	if len(flows) != flowCount {
		r.Fatalf("nfcapd recorded %d flows in %s: %.3q", len(flows), dir, flows)
	}
	return flows
}

// startNfcapd returns a function that stops it, and returns the flows that it recorded.
func (r *rig) startNfcapd(dir, address string) (stop func() []string) {
	r.Helper()
	if err := os.Mkdir(dir, 0o755); err != nil {
		r.Fatal(err)
	}
	host, port, _ := strings.Cut(address, ":")
	nfcapd := exec.Command("nfcapd", "-w", dir, "-b", host, "-p", port)
	if err := nfcapd.Start(); err != nil {
		r.Fatal(err)
	}
	r.Cleanup(func() { _ = nfcapd.Process.Kill() })
	waitUntilIdle := func() {
		testutil.Eventually(r, "nfcapd to wait for a datagram", func() bool {
			socket := strings.Fields(r.output("ss", "-Huan", "src", address))
			call, _ := os.ReadFile(fmt.Sprintf("/proc/%d/syscall", nfcapd.Process.Pid))
			return len(socket) > 1 && socket[1] == "0" && strings.HasPrefix(string(call), fmt.Sprint(syscall.SYS_RECVFROM, " "))
		})
	}
	waitUntilIdle()
	return func() []string {
		waitUntilIdle()
		_ = nfcapd.Process.Signal(syscall.SIGTERM)
		if err := nfcapd.Wait(); err != nil {
			r.Fatalf("nfcapd: %v", err)
		}
		return slices.Collect(strings.Lines(r.output("nfdump", "-R", dir, "-q", "-N", "-o", "fmt:%ra %sa %da %sp %dp %pr %pkt %byt %td")))
	}
}

func TestNfcapdRecordsTheSameBehindTheDaemon(t *testing.T) {
	r := newRig(t, "nfcapd", "nfdump", "nfreplay", "ss")
	if r == nil {
		return
	}
	r.collect("made", host4, func() {
		conn := r.dial(host4)
		for first := uint32(0); first < flowCount; first += 30 {
			send(conn, netflow5(first))
		}
	})
	testutil.Sh(t, "nfdump -R made -w flows")
	for _, version := range []string{"5", "9"} {
		export := func() { r.peer.Sh("nfreplay -r flows -H " + testutil.HostIP4 + " -p 9000 -v " + version) }
		direct := r.collect("direct"+version, host4, export)
		if exporter := strings.Fields(direct[0])[0]; exporter != testutil.PeerIP4 {
			t.Fatalf("the exporter is %s", exporter)
		}
		for _, backend := range []string{"socket", "afxdp"} {
			forwarded := r.collect(backend+version, "127.0.0.1:2055", func() {
				d := r.run("--interface eth0 --flow udp:9000 --output udp:127.0.0.1:2055,keep-source --backend " + backend)
				export()
				d.Stop()
			})
			if !slices.Equal(forwarded, direct) {
				t.Errorf("NetFlow %s by %s: the first flow is\n%s, and directly\n%s", version, backend, forwarded[0], direct[0])
			}
		}
	}
}
