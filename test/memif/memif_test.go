// Package memif_test runs the memif output and back end against DPDK's, and against
// each other.
package memif_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/app/daemon"
	"github.com/millrace-io/millrace/internal/host/affinity"
	"github.com/millrace-io/millrace/internal/testutil"
)

// A testpmd is DPDK's test program on one memif port, at its prompt.
type testpmd struct {
	t      *testing.T
	cmd    *exec.Cmd
	input  io.Writer
	output testutil.Buffer
}

func startTestpmd(t *testing.T, role, path string, queues int, options string) *testpmd {
	testutil.NeedTool(t, "dpdk-testpmd", "stdbuf")
	testutil.NeedFile(t, "/usr/lib/*/dpdk/pmds-*/librte_net_memif.so*", "install librte-net-memif23")
	cpus := testutil.Must(affinity.Allowed())
	args := fmt.Sprintf("-oL dpdk-testpmd --lcores 0@%d,1@%[1]d --no-huge -m 256 --no-pci --no-shconf --no-telemetry"+
		" --vdev net_memif0,role=%s,socket=%s,socket-abstract=no -- -i --total-num-mbufs 8192 --no-mlockall --no-flush-rx --rxq %d --txq %[4]d %s", cpus[0], role, path, queues, options)
	p := &testpmd{t: t, cmd: exec.Command("stdbuf", strings.Fields(args)...)}
	p.cmd.Env = append(os.Environ(), "RUNTIME_DIRECTORY="+t.TempDir())
	p.cmd.Stdout, p.cmd.Stderr = &p.output, &p.output
	p.input = testutil.Must(p.cmd.StdinPipe())
	testutil.Check(t, p.cmd.Start())
	t.Cleanup(func() {
		if p.kill(); t.Failed() {
			t.Log(p.output.String())
		}
	})
	p.await("testpmd> ", 0)
	return p
}

func (p *testpmd) kill() {
	_ = p.cmd.Process.Kill() // it may have ended
	_ = p.cmd.Wait()
}

func (p *testpmd) await(text string, from int) string {
	p.t.Helper()
	testutil.Eventually(p.t, text, func() bool { return strings.Contains(p.output.String()[from:], text) })
	return p.output.String()[from:]
}

// do returns what a command prints, up to some text.
func (p *testpmd) do(command, until string) string {
	p.t.Helper()
	from := len(p.output.String())
	testutil.Must(fmt.Fprintln(p.input, command))
	return p.await(until, from)
}

// count returns one of the port's counters, such as RX-packets.
func (p *testpmd) count(name string) uint64 {
	text := regexp.MustCompile(name + `: *(\d+)`).FindStringSubmatch(p.do("show port stats 0", "Tx-bps"))
	return testutil.Must(strconv.ParseUint(text[1], 10, 64))
}

func socketPath(t *testing.T) string {
	dir := testutil.Must(os.MkdirTemp("", "memif")) // short, and open to other users
	t.Cleanup(func() { os.RemoveAll(dir) })
	testutil.Check(t, os.Chmod(dir, 0o755))
	return filepath.Join(dir, "socket")
}

func run(t *testing.T, args string) *testutil.Daemon {
	return testutil.Start(t, exec.Command(testutil.Millrace(t), strings.Fields("run --summary - "+args)...))
}

func stop(t *testing.T, d *testutil.Daemon) (s daemon.Summary) {
	t.Helper()
	d.Stop()
	testutil.Check(t, json.Unmarshal([]byte(d.Out.String()), &s))
	return s
}

func awaitLog(t *testing.T, d *testutil.Daemon, text string, times int) {
	t.Helper()
	testutil.Eventually(t, text, func() bool { return strings.Count(d.Log.String(), text) >= times })
}

// send returns once the datagrams have left the daemon's socket.
func send(t *testing.T, port int, payloads [][]byte) {
	for part := range slices.Chunk(payloads, 20) {
		conn := testutil.Must(net.Dial("udp", fmt.Sprint("127.0.0.1:", port))) // a new source port, for another tile
		for _, payload := range part {
			testutil.Must(conn.Write(payload))
		}
		conn.Close()
	}
	testutil.Eventually(t, "the sockets to be empty", func() bool {
		return !regexp.MustCompile(`(?m)^UNCONN +[1-9]`).MatchString(testutil.Sh(t, "ss -Huan"))
	})
	time.Sleep(20 * time.Millisecond)
}

func TestTestpmdReadsTheOutput(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	path := socketPath(t)
	d := run(t, "--tiles 2 --flow udp:9000 --output memif:"+path)
	send(t, 9000, testutil.Numbered(0, 30, 18)) // with no reader

	first := startTestpmd(t, "client", path, 2, "--forward-mode rxonly")
	awaitLog(t, d, "a reader connected", 1)
	first.do("start", "Logical Core")
	time.Sleep(100 * time.Millisecond) // it offers buffers at its first poll
	send(t, 9000, testutil.Numbered(0, 500, 18))
	send(t, 9000, testutil.Numbered(0, 20, 3000)) // two buffers each
	testutil.Eventually(t, "testpmd to read all", func() bool { return first.count("RX-packets") == 520 })
	if got, want := first.count("RX-bytes"), uint64(500*60+20*3042); got != want {
		t.Errorf("testpmd read %d bytes, want %d", got, want)
	}
	first.do("stop", "Done")
	send(t, 9000, testutil.Numbered(0, 3000, 18)) // more than its two rings hold
	first.kill()
	awaitLog(t, d, "the reader is disconnected", 1)

	second := startTestpmd(t, "client", path, 1, "--forward-mode rxonly") // the tiles share its ring
	awaitLog(t, d, "a reader connected", 2)
	second.do("start", "Logical Core")
	time.Sleep(100 * time.Millisecond)
	send(t, 9000, testutil.Numbered(0, 100, 18))
	testutil.Eventually(t, "the second testpmd to read all", func() bool { return second.count("RX-packets") == 100 })

	s := stop(t, d)
	out := s.Outputs["memif:"+path]
	if drops := out.Drops; s.Delivered != 3650 || out.Sent != 620 || drops["no_reader"] != 30 || drops["reader_gone"] < 1024 || drops["reader_gone"]+drops["queue_full"] != 3000 {
		t.Errorf("delivered %d: %+v", s.Delivered, out)
	}
	if _, err := os.Lstat(path); err == nil {
		t.Error("the socket is still there")
	}
}

func TestTestpmdFloodsTheBackend(t *testing.T) {
	path := socketPath(t)
	p := startTestpmd(t, "server", path, 1, "--forward-mode txonly")
	d := run(t, "--backend memif --flow udp:198.18.0.2:9 --interface "+path)
	p.do("start", "Logical Core")
	testutil.Eventually(t, "a million packets", func() bool { return p.count("TX-packets") > 1e6 })
	p.do("stop", "Done")
	sent := p.count("TX-packets")
	if s := stop(t, d); s.Received != sent || s.Delivered != sent || s.Backend != engine.Memif {
		t.Errorf("testpmd sent %d: %+v", sent, s)
	}
}

func TestTestpmdGetsReplies(t *testing.T) {
	path := socketPath(t)
	p := startTestpmd(t, "server", path, 1, "--forward-mode rxonly")
	d := run(t, "--backend memif --flow udp:9 --output echo --interface "+path)
	p.do("start tx_first 3", "Logical Core")
	testutil.Eventually(t, "three bursts of replies", func() bool { return p.count("RX-packets") == 96 })
	if s := stop(t, d); s.Sent != 96 {
		t.Errorf("%+v", s)
	}
}

func TestAnUnprivilegedServiceBehindTheDaemon(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	const nobody = 65534
	path, file := socketPath(t), filepath.Join(t.TempDir(), "millrace.toml")
	configure := func(options string) {
		text := fmt.Sprintf("version = 1\n[[flow]]\nrule = 'udp:9000'\noutputs = ['memif:%s,group=%d%s']\n[[flow]]\nrule = 'udp:9001'\n", path, nobody, options)
		testutil.Check(t, os.WriteFile(file, []byte(text), 0o600))
	}
	configure("")
	d := run(t, "--config "+file)
	command := exec.Command(testutil.Millrace(t), strings.Fields("run --backend memif --flow udp:* --output json --interface "+path)...)
	command.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	service := testutil.Start(t, command)
	if out, err := exec.Command(command.Path, command.Args[1:]...).CombinedOutput(); err == nil || !strings.Contains(string(out), "another reader is connected") {
		t.Errorf("a second reader: %v\n%s", err, out)
	}
	payloads := append(testutil.Numbered(0, 200, 5), bytes.Repeat([]byte("x"), 60000))
	send(t, 9001, payloads) // another flow's
	send(t, 9000, payloads[:100])
	configure(",name=renamed")
	testutil.Check(t, d.Process.Signal(syscall.SIGHUP))
	awaitLog(t, d, "reloaded", 1)
	send(t, 9000, payloads[100:])
	outputs := stop(t, d).Outputs
	awaitLog(t, service, "device_lost", 1)
	service.Stop()
	var got [][]byte
	for line := range strings.Lines(service.Out.String()) {
		var record struct{ Payload []byte }
		testutil.Check(t, json.Unmarshal([]byte(line), &record))
		got = append(got, record.Payload)
	}
	if !slices.EqualFunc(got, payloads, bytes.Equal) || outputs["renamed"].Sent != 101 || strings.Count(d.Log.String(), "a reader connected") != 1 {
		t.Errorf("the service got %d of %d: %+v", len(got), len(payloads), outputs)
	}
}
