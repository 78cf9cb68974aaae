package gen

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/millrace-io/millrace/internal/app/gen/stamp"
	"github.com/millrace-io/millrace/internal/testutil"
)

func TestEveryKindOfPacketIsEchoed(t *testing.T) {
	for _, backend := range []string{"socket", "afxdp"} {
		t.Run(backend, func(t *testing.T) {
			if !isolate(t) {
				return
			}
			stop := receive(t, testutil.NewPeer(t, 2).Command, "--tiles 2 --flow udp:9000 --flow gre/udp:9000 --flow vxlan/udp:9000,key=7 --flow geneve/udp:9000,port=7000 --output echo")
			const count, flows = 601, 5
			kinds := []string{
				"--to 198.18.0.1:9000", "--to [fd00::1]:9000 --imix", "--to 198.18.0.1:9000 --gre 198.18.0.1 --size 1001",
				"--to [fd00::1]:9000 --gre 198.18.0.1", "--to 198.18.9.1:9000 --from 198.18.9.2 --gre fd00::1 --imix",
				"--to 198.18.0.1:9000 --vxlan 198.18.0.1 --key 7 --imix", "--to 198.18.0.1:9000 --geneve [fd00::1]:7000",
			}
			for _, kind := range kinds {
				s := generate(t, exec.Command, fmt.Sprintf("%s --interface eth0 --backend %s --tiles 2 --flows %d --count %d --rate 10k --latency", kind, backend, flows, count))
				if s.Backend != backend || s.Sent != count || s.Tiles[0].Sent != 361 || s.Tiles[1].Sent != 240 {
					t.Errorf("%s: %+v", kind, s)
				}
				if e, rtt := s.Echo, s.Echo.RoundTrips; e.Answered != count || e.Lost+e.Duplicates != 0 || rtt.Min <= 0 || rtt.P50 < rtt.Min || rtt.Max < rtt.P99 {
					t.Errorf("%s: %+v", kind, e)
				}
			}
			got, n := stop().Outputs["verify"].Sequence, uint64(len(kinds))
			// Packets that wait for a neighbour, or cross on two CPUs, can be overtaken.
			if want := (stamp.Counts{Streams: n * flows, Unique: n * count, Reordered: got.Reordered}); got != want {
				t.Errorf("verified %+v, want %+v", got, want)
			}
		})
	}
}

func TestAnOrdinaryUserOnLoopback(t *testing.T) {
	if !isolate(t) {
		return
	}
	nobody := func(name string, args ...string) *exec.Cmd {
		cmd := exec.Command(name, args...)
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
		return cmd
	}
	stop := receive(t, exec.Command, "--flow udp:9000")
	for _, args := range []string{"--rate 1000 --duration 1m --count 100", "--count 100 --size 0", "--count 100 --size 17", "--count 100 --size 9000 --flows 3"} {
		if s := generate(t, nobody, "--to 127.0.0.1:9000 "+args); s.Backend != "socket" || s.Sent != 100 || s.Echo != nil {
			t.Errorf("%s: %+v", args, s)
		}
	}
	s, want := stop(), stamp.Counts{Streams: 4, Unique: 200, Unstamped: 200}
	got := s.Outputs["verify"].Sequence
	if want.Reordered = got.Reordered; got != want || s.Bytes != 100*(18+17+9000) {
		t.Errorf("verified %+v in %d bytes", got, s.Bytes)
	}
}

func TestAFullQueueIsWaitedFor(t *testing.T) {
	if !isolate(t) {
		return
	}
	testutil.NeedTool(t, "tc", "ping")
	peer := testutil.NewPeer(t, 1)
	// Frames for this neighbour are counted at the far end, and dropped unanswered.
	testutil.Sh(t, "ip neighbour add 198.18.0.3 lladdr 02:00:00:00:00:03 dev eth0")
	if s := generate(t, exec.Command, "--to 198.18.0.3:9000 --interface eth0 --backend afxdp --count 100003"); s.Sent != 100003 {
		t.Errorf("%+v", s)
	}
	// The shaper holds more than the send buffer does, so that the socket fills.
	stop := receive(t, peer.Command, "--flow udp:9000")
	testutil.Sh(t, "ping -c 1 198.18.0.1 && tc qdisc add dev eth0 root tbf rate 400mbit burst 1mb limit 200mb")
	if s := generate(t, exec.Command, "--to 198.18.0.1:9000 --size 1400 --count 40000"); s.Sent != 40000 {
		t.Errorf("%+v", s)
	}
	if s := stop(); s.Delivered == 0 {
		t.Errorf("%+v", s)
	}
}

// spoil echoes and forwards all but every tenth datagram, and every hundredth twice.
func spoil(t *testing.T, forwardTo *net.UDPAddr) {
	c, err := net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1), Port: 9001})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { c.Close() })
	go func() {
		for payload := make([]byte, 100); ; {
			n, from, err := c.ReadFromUDP(payload)
			if err != nil {
				return
			}
			s, _ := stamp.Parse(payload[:n])
			copies := 1
			if s.Sequence%10 == 5 {
				copies = 0
			} else if s.Sequence%100 == 0 {
				copies = 2
			}
			for range copies {
				_, _ = c.WriteToUDP(payload[:n], forwardTo)
				_, _ = c.WriteToUDP(payload[:n], from)
			}
		}
	}()
}

func TestLossAndDuplicatesAreReported(t *testing.T) {
	if !isolate(t) {
		return
	}
	stop := receive(t, exec.Command, "--flow udp:9000 --metrics :9464")
	spoil(t, &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1), Port: 9000})
	if e := generate(t, exec.Command, "--to 127.0.0.1:9001 --count 200 --rate 5k --latency").Echo; e.Answered != 180 || e.Lost != 20 || e.Duplicates != 2 {
		t.Errorf("%+v", e)
	}
	testutil.Eventually(t, "the metrics to show it", func() bool {
		response, err := http.Get("http://127.0.0.1:9464/metrics")
		if err != nil {
			t.Fatal(err)
		}
		defer response.Body.Close()
		text, _ := io.ReadAll(response.Body)
		return bytes.Contains(text, []byte("millrace_verify_lost_packets 20\n")) && bytes.Contains(text, []byte(`millrace_verify_packets_total{verdict="duplicate"} 2`))
	})
	if got := stop().Outputs["verify"].Sequence; got.Unique != 180 || got.Lost != 20 || got.Duplicates != 2 {
		t.Errorf("verified %+v", got)
	}
}

func TestSearch(t *testing.T) {
	if !isolate(t) {
		return
	}
	requireFailure(t, "--to 127.0.0.1:9000 --search", 1, "no reply came")
	stop := receive(t, exec.Command, "--flow udp:9000 --output echo")
	s := generate(t, exec.Command, "--to 127.0.0.1:9000 --search --rate 20 --duration 200ms")
	if s.Search.Rate == 0 || s.Search.Rate > 20 || stop().Delivered != s.Sent {
		t.Errorf("%+v: %+v", s, s.Search)
	}
}

func TestASignalEndsARunWithItsSummary(t *testing.T) {
	if !isolate(t) {
		return
	}
	stop := receive(t, exec.Command, "--flow udp:9000")
	d := testutil.Start(t, millrace(t, exec.Command, "gen --to [::1]:9000 --rate 100 --duration 1m"))
	testutil.Eventually(t, "a live rate", func() bool { return strings.Contains(d.Log.String(), `"pps": `) })
	d.Stop()
	if sent, got := decode(t, d.Out.String()).Sent, stop().Delivered; sent == 0 || got != sent {
		t.Errorf("%d were sent, and %d arrived", sent, got)
	}
}

func TestRefusals(t *testing.T) {
	if !isolate(t) {
		return
	}
	const to = "--count 1 --to 127.0.0.1:9000 "
	for args, words := range map[string]string{
		"": "no default target", "--to 9000": "IP address and a port", "--to 127.0.0.1:0": "port from 1", "--to 0.0.0.0:9000": "needs an address",
		to + "--rate -1": "--rate", to + "--rate 0.5": "--rate", to + "--rate NaN": "--rate", to + "--rate 1001M": "--rate",
		to + "--size -1": "from 0 to 65507", to + "--size 65508": "from 0 to 65507", to + "--size 9 --imix": "leave out --size",
		to + "--flows 0": "--flows", to + "--flows 16385": "from 1 to 16384", to + "--size 17 --latency": "from 18 bytes",
		to + "--search": "leave out --count", to + "--gre 127.0.0.1:1": "--gre", to + "--from ::1": "same IP version",
		to + "--flows 4097": "over 4096", to + "--duration -1s": "--duration", to + "--backend afxdp": "needs an interface",
	} {
		requireFailure(t, args, 2, words)
	}
	requireFailure(t, "--count 1 --to 198.18.0.1:9000", 1, "no route to 198.18.0.1")
	requireFailure(t, to+"--from 198.18.0.2", 1, "an address of this host")
	testutil.NewPeer(t, 1)
	requireFailure(t, "--count 1 --to 198.18.0.1:9000 --interface eth0 --size 1473", 1, "which holds 1472")
}

func TestTheKernelsVXLANDeviceTakesWhatIsSent(t *testing.T) {
	for _, backend := range []string{"socket", "afxdp"} {
		t.Run(backend, func(t *testing.T) {
			if !isolate(t) {
				return
			}
			peer := testutil.NewPeer(t, 1)
			peer.Sh("ip link add overlay address 02:00:00:00:00:77 type vxlan id 7 remote 198.18.0.2 dstport 4789 && " +
				"ip address add 198.19.0.1/24 dev overlay && ip link set overlay up")
			stop := receive(t, peer.Command, "--flow udp:9000")
			for _, more := range []string{"", " --inner-mac 02:00:00:00:00:77"} {
				generate(t, exec.Command, "--to 198.19.0.1:9000 --from 198.19.0.2 --vxlan 198.18.0.1 --key 7 --count 50 --rate 10k --interface eth0 --backend "+backend+more)
			}
			if got := stop().Outputs["verify"].Sequence; got.Unique != 100 {
				t.Errorf("verified %+v", got)
			}
		})
	}
}
