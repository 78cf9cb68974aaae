package main

import (
	"encoding/json"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/millrace-io/millrace/internal/app/daemon"
	"github.com/millrace-io/millrace/internal/testutil"
)

type outcome struct {
	status         int
	stdout, stderr string
}

func millrace(t *testing.T, args ...string) outcome {
	var stdout, stderr testutil.Buffer
	status := execute(t.Context(), args, &stdout, &stderr)
	return outcome{status, stdout.String(), stderr.String()}
}

func (o outcome) fails(t *testing.T, status int, want string) {
	t.Helper()
	if o.status != status || !strings.Contains(o.stderr, want) {
		t.Errorf("status %d, want %d and %q in:\n%s", o.status, status, want, o.stderr)
	}
}

func TestBadUsage(t *testing.T) {
	for args, want := range map[string]string{
		"rnu":                                    "run",
		"run":                                    "--flow udp:9000",
		"run --flw udp:1":                        "unknown flag",
		"run --flow tcp:1":                       "want udp:",
		"run --flow udp:1 --flow udp:*":          "overlaps",
		"run --flow udp:1 --output xml":          "json",
		"run --flow udp:1 --tiles 0":             "at least 1",
		"run --flow udp:1 --backend mlx5":        "needs an interface",
		"run --flow udp:1 --duration 5":          "missing unit",
		"run --flow udp:1 --metrics a:b:c":       "[HOST]:PORT",
		"run --flow udp:1 --summary /nowhere/at": "writable folder",
		"demo --tiles 1000":                      "1 to 256",
		"replay":                                 "1 arg",
		"replay x --checksums off":               "verify or ignore",
	} {
		millrace(t, strings.Fields(args)...).fails(t, 2, want)
	}
	millrace(t, "replay", "/nowhere").fails(t, 1, "no such file")
	millrace(t, "replay", scratchFile(t, nil)).fails(t, 1, "empty")
	millrace(t, "replay", scratchFile(t, []byte("plain text"))).fails(t, 1, "not a pcap")
	if o := millrace(t, "version"); o.status != 0 || !strings.HasPrefix(o.stdout, "millrace ") {
		t.Errorf("%+v", o)
	}
}

// asOrdinaryUser starts the built command with no privilege.
func asOrdinaryUser(t *testing.T, args ...string) (d *testutil.Daemon, get func(path string) string) {
	cmd := exec.Command(testutil.Millrace(t), append(args, "--metrics", ":0", "--summary", "-")...)
	if cmd.Dir = "/"; os.Geteuid() == 0 {
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	}
	d = testutil.Start(t, cmd)
	address := regexp.MustCompile(`"address": "(127\.0\.0\.1:\d+)`).FindStringSubmatch(d.Log.String())[1]
	return d, func(path string) string {
		response, err := http.Get("http://" + address + path)
		if err != nil {
			t.Fatal(err)
		}
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		if err != nil || response.StatusCode != http.StatusOK {
			t.Fatalf("%s: %s, %v", path, response.Status, err)
		}
		return string(body)
	}
}

func TestDemoAsOrdinaryUser(t *testing.T) {
	d, get := asOrdinaryUser(t, "demo", "--duration", "0", "--tiles", "3")
	testutil.Eventually(t, "a live rate", func() bool { return strings.Contains(d.Log.String(), "Mpps simulated") })
	metrics := get("/metrics") + get("/healthz") + get("/readyz")
	for _, want := range []string{
		`millrace_rx_packets_total{tile="2"}`, `millrace_rx_bytes_total{tile="0"}`, `millrace_rx_drops_total{reason="out_of_buffer"} 0`,
		`millrace_tx_packets_total{tile="0"} 0`, `millrace_flow_bytes_total{flow="gre/udp:9001"}`, `millrace_rx_ring_occupancy`,
		`millrace_rx_batch_size_bucket{tile="1",le="64"}`, `millrace_tile_busy_seconds_total`, `millrace_tile_longest_poll_gap_seconds`, `simulated="true"`,
	} {
		if !strings.Contains(metrics, want) {
			t.Errorf("no %s", want)
		}
	}
	var s struct {
		daemon.Summary
		Offered uint64
	}
	status := d.Signal(syscall.SIGINT)
	if err := json.Unmarshal([]byte(d.Out.String()), &s); err != nil || status != 0 || s.Delivered != s.Offered || s.Tiles[2].Delivered == 0 || s.Flows[1].Delivered*2 != s.Offered {
		t.Errorf("status %d, %v: %s", status, err, &d.Out)
	}
}

func TestRunAsOrdinaryUser(t *testing.T) {
	free, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	address := free.LocalAddr().String()
	free.Close()
	d, get := asOrdinaryUser(t, "run", "--flow", "udp:"+address, "--output", "json")
	conn, err := net.Dial("udp", address)
	if err == nil {
		defer conn.Close()
		_, err = conn.Write([]byte("hello"))
	}
	if err != nil || !strings.Contains(get("/metrics"), `backend="socket"`) {
		t.Fatal(err, get("/metrics"))
	}
	if !regexp.MustCompile(`(?m)^millrace_socket_receive_buffer_bytes [1-9]`).MatchString(get("/metrics")) {
		t.Error("the granted buffer is not exported")
	}
	d.Stop()
	if out := d.Out.String(); !strings.Contains(out, `"payload":"aGVsbG8="`) || !strings.Contains(out, `"delivered":1,`) {
		t.Error(out)
	}
}

func TestAFailedStartLeavesNoRecording(t *testing.T) {
	taken, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	fresh, old := filepath.Join(t.TempDir(), "new.pcapng"), scratchFile(t, []byte("{}\n"))
	args := []string{"run", "--flow", "udp:" + taken.LocalAddr().String(), "--output", "pcap:" + fresh, "--output", "json:" + old, "--duration", "1ms"}
	millrace(t, args...).fails(t, 1, "already taken")
	taken.Close()
	if o := millrace(t, args...); o.status != 0 {
		t.Errorf("the second start: %+v", o)
	}
	millrace(t, args...).fails(t, 1, "exists")
	_, err = os.Stat(fresh)
	if text, _ := os.ReadFile(old); err != nil || string(text) != "{}\n" {
		t.Errorf("the files of earlier runs: %v, and %q", err, text)
	}
}
