package daemon_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/millrace-io/millrace/internal/app/capture"
	"github.com/millrace-io/millrace/internal/testutil"
)

// runWith starts a daemon that is killed if it has not ended in 30 seconds.
func runWith(t *testing.T, stdout, stderr io.Writer, flags string) *exec.Cmd {
	command := testutil.Millrace(t)
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, command, strings.Fields("run --metrics "+metricsAddress+" "+flags)...)
	cmd.Stdout = stdout
	cmd.Stderr = stderr
	testutil.Check(t, cmd.Start())
	testutil.Eventually(t, "the start", func() bool {
		status, _ := get("http://" + metricsAddress + "/readyz")
		return status == http.StatusOK
	})
	return cmd
}

func TestABlockedLogStopsNothing(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	unread, full, err := os.Pipe()
	testutil.Check(t, err)
	defer unread.Close()
	defer full.Close()
	testutil.Check(t, full.SetWriteDeadline(time.Now().Add(100*time.Millisecond)))
	_, _ = full.Write(make([]byte, 4<<20)) // it times out
	cmd := runWith(t, nil, full, "--flow udp:9000 --output json:/dev/full,name=full")
	for round := range 2 {
		send(9000, 5)
		awaitMetric(t, `output_drops_total{output="full",reason="disk_full"}`, 5*(round+1))
	}
	testutil.Check(t, cmd.Process.Signal(syscall.SIGTERM))
	testutil.Check(t, cmd.Wait())
}

func TestRunEndsWithItsOnlyReader(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	for others, ends := range map[string]bool{"": true, "--output json:/dev/null": false} {
		reader, stdout, err := os.Pipe()
		testutil.Check(t, err)
		var log testutil.Buffer
		cmd := runWith(t, stdout, &log, "--flow udp:9000 --output pcap:- "+others)
		testutil.Check(t, stdout.Close())
		testutil.Check(t, reader.Close())
		if !ends {
			time.Sleep(300 * time.Millisecond) // long enough to end by mistake
			send(9000, 5)
			awaitMetric(t, `output_packets_total{output="json:/dev/null"}`, 5)
			testutil.Check(t, cmd.Process.Signal(syscall.SIGTERM))
		}
		testutil.Check(t, cmd.Wait())
		if strings.Contains(log.String(), "lost its reader") != ends {
			t.Errorf("with %q:\n%s", others, log.String())
		}
	}
}

func TestIdleConnectionsMakeWay(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := start(t, "", flow("a", "udp:9000"))
	descriptors := func() int { return len(testutil.Must(os.ReadDir(fmt.Sprintf("/proc/%d/fd", r.Process.Pid)))) }
	before := descriptors()
	for range 300 {
		defer testutil.Must(net.Dial("tcp", metricsAddress)).Close()
	}
	if status, body := get("http://" + metricsAddress + "/metrics"); status != http.StatusOK {
		t.Errorf("status %d: %s", status, body)
	}
	if more := descriptors() - before; more > 70 {
		t.Errorf("the connections hold %d descriptors", more)
	}
}

func TestAStartGoesOnWithoutABlockedRecording(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	dir := t.TempDir()
	testutil.Sh(t, "cd "+dir+" && mkfifo frames lines && echo old > moved && echo old > replaced")
	outputs := []string{"json:ok.json", "pcap:" + dir + "/moved,name=moved", "pcap:" + dir + "/frames,name=frames",
		"json:" + dir + "/lines,name=lines", "pcap:" + dir + "/replaced,name=replaced"}
	r := start(t, "", flow("a", "udp:9000", outputs...))
	send(9000, 5)
	awaitMetric(t, `output_packets_total{output="json:ok.json"}`, 5)
	names := []string{"moved", "frames", "lines", "replaced"}
	for _, name := range names {
		awaitMetric(t, `output_drops_total{output="`+name+`",reason="write_error"}`, 5)
	}
	testutil.Eventually(t, "the reports", func() bool {
		return strings.Contains(r.Log.String(), "add the option overwrite") && strings.Contains(r.Log.String(), "start the pipe's reader")
	})
	testutil.Sh(t, "cd "+dir+" && grep -qx old moved && grep -qx old replaced && mv moved kept")
	for _, pipe := range []string{"/frames", "/lines"} {
		defer testutil.Must(os.OpenFile(dir+pipe, os.O_RDWR, 0)).Close()
	}
	outputs[4] += ",overwrite"
	r.mustReload(flow("a", "udp:9000", outputs...))
	send(9000, 3)
	for _, name := range names {
		awaitMetric(t, `output_packets_total{output="`+name+`"}`, 3)
	}
	expect(t, r.reload(flow("a", "udp:9000", "pcap:"+dir+"/kept")), "reload failed.*exists")
}

func TestEachReaderOfAPipeGetsAHeader(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	pipe := t.TempDir() + "/frames"
	testutil.Sh(t, "mkfifo "+pipe)
	r := start(t, "", flow("a", "udp:9000", "pcap:"+pipe+",name=pipe"))
	for round := range 3 {
		reader := testutil.Must(os.OpenFile(pipe, os.O_RDONLY|syscall.O_NONBLOCK, 0))
		send(9000, 5)
		awaitMetric(t, `output_packets_total{output="pipe"}`, 5*(round+1))
		part := make([]byte, 500) // it leaves in the middle of the second packet
		testutil.Must(io.ReadFull(reader, part))
		frame, _, err := testutil.Must(capture.NewReader(bytes.NewReader(part))).Next()
		if err != nil || len(frame) != 42+payloadSize {
			t.Fatalf("reader %d got %d bytes: %v", round, len(frame), err)
		}
		testutil.Check(t, reader.Close())
		testutil.Eventually(t, "the pipe to be closed", func() bool { return !holdsOpen(r.Process.Pid, pipe) })
	}
}
