package examples

import (
	"bytes"
	"crypto/sha256"
	"fmt"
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
	"time"

	"github.com/millrace-io/millrace/internal/testutil"
)

// An example is a running program, and a socket that is connected to its flow.
type example struct {
	*testing.T
	cmd      *exec.Cmd
	out, log testutil.Buffer
	conn     net.Conn
}

func (e *example) must(err error) {
	e.Helper()
	if err != nil {
		e.Fatalf("%v\n%s", err, &e.log)
	}
}

// start builds an example, and runs it as an ordinary user.
func start(t *testing.T, name string, args ...string) *example {
	e, dir := &example{T: t}, t.TempDir()
	testutil.Sh(t, fmt.Sprintf("CGO_ENABLED=0 go build -buildvcs=false -o '%s' ./%s && chmod -R a+rx '%s'", dir, name, filepath.Dir(dir)))
	free, err := net.ListenPacket("udp", "127.0.0.1:0")
	e.must(err)
	e.conn, err = net.Dial("udp", free.LocalAddr().String())
	e.must(err)
	e.must(free.Close())
	t.Cleanup(func() { e.conn.Close() })

	e.cmd = exec.CommandContext(t.Context(), filepath.Join(dir, name), append(args, "-flow", "udp:"+free.LocalAddr().String())...)
	if e.cmd.Stdout, e.cmd.Stderr = &e.out, &e.log; os.Geteuid() == 0 {
		e.cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	}
	e.must(e.cmd.Start())
	testutil.Eventually(t, name+" to start", func() bool { return strings.Contains(e.log.String(), "\n") })
	if !strings.Contains(e.log.String(), "by the socket back end") {
		t.Fatal(&e.log)
	}
	return e
}

func (e *example) send(payload string) {
	e.Helper()
	_, err := io.WriteString(e.conn, payload)
	e.must(err)
}

func (e *example) stop(wantOutput string) {
	e.Helper()
	e.must(e.cmd.Process.Signal(os.Interrupt))
	if e.must(e.cmd.Wait()); e.out.String() != wantOutput {
		e.Errorf("it printed %q, want %q", &e.out, wantOutput)
	}
}

func TestIngest(t *testing.T) {
	e := start(t, "ingest")
	for range 50 {
		e.send("one\ntwo\n")
	}
	e.stop("100 lines in 50 datagrams\n")
}

// It sends more than the keep limit, so the packets must have been released.
func TestWorkers(t *testing.T) {
	e, answer := start(t, "workers"), make([]byte, 100)
	e.must(e.conn.SetDeadline(time.Now().Add(time.Minute)))
	for round := range 60 {
		unanswered := map[[sha256.Size]byte]bool{}
		for i := range 50 {
			payload := fmt.Sprint(round, i)
			unanswered[sha256.Sum256([]byte(payload))] = true
			e.send(payload)
		}
		for len(unanswered) > 0 {
			n, err := e.conn.Read(answer)
			if e.must(err); n != sha256.Size || !unanswered[[sha256.Size]byte(answer)] {
				t.Fatalf("got the answer %x", answer[:n])
			}
			delete(unanswered, [sha256.Size]byte(answer))
		}
	}
	e.stop("3000 hashed, 0 shed, 3000 answered\n")
}

func TestStatsd(t *testing.T) {
	e := start(t, "statsd", "-metrics", "127.0.0.1:0", "-tiles", "2")
	e.send("logins:1|c\nlogins:41|c\na\"} 9 <b>\\é:7|c\nbad:-1|c\n\xff:1|c\n")
	var many strings.Builder
	for i := range 1200 {
		fmt.Fprintf(&many, "n%d:1|c\n", i)
	}
	e.send(many.String())

	var page []byte
	testutil.Eventually(t, "both datagrams", func() bool {
		response, err := http.Get(regexp.MustCompile(`http://\S+`).FindString(e.log.String()))
		e.must(err)
		defer response.Body.Close()
		page, err = io.ReadAll(response.Body)
		e.must(err)
		return bytes.Contains(page, []byte(`millrace_flow_packets_total{flow="statsd"} 2`)) &&
			bytes.Contains(page, []byte(`statsd_refused_total{reason="too_many_names"} 202`)) &&
			bytes.Count(page, []byte("\nstatsd_total{")) == 1000
	})
	for _, want := range []string{`statsd_total{name="logins"} 42`, `statsd_total{name="a\"} 9 <b>\\é"} 7`, `statsd_refused_total{reason="invalid"} 2`} {
		if !bytes.Contains(page, []byte(want+"\n")) {
			t.Errorf("the metrics lack %s", want)
		}
	}
	e.stop("")
}
