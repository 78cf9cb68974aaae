// Package daemon_test runs the built command as an operator would.
package daemon_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/millrace-io/millrace/internal/app/daemon"
	"github.com/millrace-io/millrace/internal/testutil"
)

// Tests that listen are isolated, so they all have these ports to themselves.
const metricsAddress = "127.0.0.1:9464"

// A rig is a daemon with a file, in a folder that any user may write to.
type rig struct {
	*testutil.Daemon
	t    *testing.T
	dir  string
	head string
}

func write(t *testing.T, path, text string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
}

func expect(t *testing.T, text string, patterns ...string) {
	t.Helper()
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?m)" + pattern).MatchString(text) {
			t.Errorf("no %s in\n%s", pattern, text)
		}
	}
}

func flow(name, rule string, outputs ...string) string {
	return fmt.Sprintf("[[flow]]\nname = %q\nrule = %q\noutputs = %s\n", name, rule, testutil.Must(json.Marshal(append([]string{}, outputs...))))
}

func openDir(t *testing.T) string {
	dir := t.TempDir()
	testutil.Sh(t, fmt.Sprintf("chmod 777 %s %s", filepath.Dir(dir), dir))
	return dir
}

func start(t *testing.T, head, flows string, args ...string) *rig {
	t.Helper()
	r := &rig{t: t, dir: openDir(t), head: "metrics = '" + metricsAddress + "'\n" + head}
	write(t, r.path("m.toml"), r.head+flows)
	cmd := exec.Command(testutil.Millrace(t), append([]string{"run", "--config", "m.toml", "--summary", "-"}, args...)...)
	cmd.Dir = r.dir
	r.Daemon = testutil.Start(t, cmd)
	return r
}

func (r *rig) path(name string) string { return filepath.Join(r.dir, name) }

func (r *rig) signal(s syscall.Signal) {
	if err := r.Process.Signal(s); err != nil {
		r.t.Fatal(err)
	}
}

// reload returns what the daemon logged about it.
func (r *rig) reload(flows string) (log string) {
	r.t.Helper()
	from := len(r.Log.String())
	write(r.t, r.path("m.toml"), r.head+flows)
	r.signal(syscall.SIGHUP)
	testutil.Eventually(r.t, "the reload", func() bool {
		log = r.Log.String()[from:]
		return strings.Contains(log, "\treloaded") || strings.Contains(log, "\treload failed")
	})
	return log
}

func (r *rig) mustReload(flows string) {
	r.t.Helper()
	expect(r.t, r.reload(flows), "\treloaded")
}

func (r *rig) summary() (s daemon.Summary) {
	r.t.Helper()
	r.Stop()
	if err := json.Unmarshal([]byte(r.Out.String()), &s); err != nil {
		r.t.Fatal(err)
	}
	return s
}

func (r *rig) lines(name string) int {
	text, _ := os.ReadFile(r.path(name))
	return strings.Count(string(text), "\n")
}

// get returns status 0 if nothing answers.
func get(url string) (status int, body string) {
	response, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}).Get(url)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	text, _ := io.ReadAll(response.Body)
	return response.StatusCode, string(text)
}

// metric returns -1 for a series that is not there.
func metric(series string) float64 {
	_, body := get("http://" + metricsAddress + "/metrics")
	_, rest, found := strings.Cut(body, "\nmillrace_"+series+" ")
	if !found {
		return -1
	}
	return testutil.Must(strconv.ParseFloat(strings.Fields(rest)[0], 64))
}

func awaitMetric(t *testing.T, series string, want int) {
	t.Helper()
	testutil.Eventually(t, fmt.Sprint(series, " to be ", want), func() bool { return metric(series) == float64(want) })
}

func awaitFlow(t *testing.T, name string, want int) {
	t.Helper()
	awaitMetric(t, fmt.Sprintf("flow_packets_total{flow=%q}", name), want)
}

const payloadSize = 200

// send sends n datagrams to a port on loopback.
func send(port, n int) {
	conn := testutil.Must(net.ListenPacket("udp4", "127.0.0.1:0"))
	defer conn.Close()
	for range n {
		testutil.Must(conn.WriteTo(make([]byte, payloadSize), &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1), Port: port}))
	}
}

// millrace runs a command to its end.
func millrace(t *testing.T, dir string, args ...string) (status int, output string) {
	cmd := exec.Command(testutil.Millrace(t), args...)
	cmd.Dir = dir
	out, _ := cmd.CombinedOutput()
	return cmd.ProcessState.ExitCode(), string(out)
}
