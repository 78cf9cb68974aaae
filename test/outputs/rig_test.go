// Package outputs tests the built command's outputs against other programs.
package outputs

import (
	"bytes"
	"encoding/json"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/millrace-io/millrace/internal/app/daemon"
	"github.com/millrace-io/millrace/internal/app/output"
	"github.com/millrace-io/millrace/internal/testutil"
)

const (
	host4 = testutil.HostIP4 + ":9000"
	host6 = "[" + testutil.HostIP6 + "]:9000"
)

// A rig is an isolated host and its peer. The test runs in an empty folder.
type rig struct {
	*testing.T
	peer *testutil.Peer
}

// newRig returns nil in the process that only starts the isolated one.
func newRig(t *testing.T, tools ...string) *rig {
	testutil.NeedTool(t, tools...)
	testutil.Millrace(t)
	if !testutil.Isolate(t) {
		return nil
	}
	t.Chdir(t.TempDir())
	return &rig{t, testutil.NewPeer(t, 1)}
}

type running struct {
	*testutil.Daemon
	t       *testing.T
	summary string
}

func runCommand(t *testing.T, args string) (cmd *exec.Cmd, summary string) {
	summary = filepath.Join(t.TempDir(), "summary.json")
	return exec.Command(testutil.Millrace(t), append([]string{"run", "--summary", summary}, strings.Fields(args)...)...), summary
}

func (r *rig) run(args string) running {
	r.Helper()
	cmd, summary := runCommand(r.T, args)
	return running{testutil.Start(r.T, cmd), r.T, summary}
}

// stop holds the engine and every output to the law of counts.
func (d running) stop(packets int) map[string]output.Stats {
	d.t.Helper()
	d.Stop()
	var s daemon.Summary
	if err := json.Unmarshal(testutil.Must(os.ReadFile(d.summary)), &s); err != nil || s.Delivered != uint64(packets) {
		d.t.Fatalf("sent %d, and the summary is %+v, %v", packets, s, err)
	}
	for name, stats := range s.Outputs {
		total := stats.Sent
		for _, n := range stats.Drops {
			total += n
		}
		if total != s.Delivered || stats.Queued != 0 {
			d.t.Errorf("of %d packets, %s counts %+v", packets, name, stats)
		}
	}
	return s.Outputs
}

// dial returns a socket in the peer.
func (r *rig) dial(address string) (conn *net.UDPConn) {
	r.peer.Do(func() (err error) {
		conn, err = net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.MustParseAddrPort(address)))
		return err
	})
	r.Cleanup(func() { conn.Close() })
	return conn
}

func (r *rig) listen(address string) *net.UDPConn {
	conn := testutil.Must(net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.MustParseAddrPort(address))))
	r.Cleanup(func() { conn.Close() })
	return conn
}

func send(conn *net.UDPConn, payloads ...[]byte) {
	for _, payload := range payloads {
		testutil.Must(conn.Write(payload))
	}
}

func (r *rig) expect(conn *net.UDPConn, payloads ...[]byte) {
	r.Helper()
	b := make([]byte, 1<<16)
	_ = conn.SetReadDeadline(time.Now().Add(30 * time.Second))
	for _, want := range payloads {
		if n, err := conn.Read(b); err != nil || !bytes.Equal(b[:n], want) {
			r.Fatalf("%v read %q, %v; want %q", conn.LocalAddr(), b[:n], err, want)
		}
	}
}

// relay sends no more at once than sockets hold, and expects it all at each receiver.
func (r *rig) relay(from *net.UDPConn, payloads [][]byte, to ...*net.UDPConn) {
	r.Helper()
	for len(payloads) > 0 {
		n := min(len(payloads), 50)
		send(from, payloads[:n]...)
		for _, conn := range to {
			r.expect(conn, payloads[:n]...)
		}
		payloads = payloads[n:]
	}
}

// output returns what a command, which must succeed, prints.
func (r *rig) output(name string, args ...string) string {
	r.Helper()
	var stderr bytes.Buffer
	cmd := exec.Command(name, args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		r.Fatalf("%v: %v\n%s", cmd.Args, err, &stderr)
	}
	return string(out)
}

// A datagram is a line of the json output.
type datagram struct {
	Time, Encap, Src, Dst string
	Payload               []byte
}

func parseLines(text string) (datagrams []datagram) {
	for decoder := json.NewDecoder(strings.NewReader(text)); ; {
		var d datagram
		if decoder.Decode(&d) != nil {
			return datagrams
		}
		datagrams = append(datagrams, d)
	}
}

func (r *rig) replay(path string) []datagram {
	r.Helper()
	return parseLines(r.output(testutil.Millrace(r), "replay", path, "--checksums", "verify", "--output", "json"))
}

func payloadsOf(datagrams []datagram) (payloads [][]byte) {
	for _, d := range datagrams {
		payloads = append(payloads, d.Payload)
	}
	return payloads
}
