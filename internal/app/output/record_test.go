package output

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/gopacket/gopacket/pcapgo"

	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
)

func TestSnaplenKeepsTheTrueLength(t *testing.T) {
	sizes := []int{18, 57, 58, 59, 60, 61, 1400}
	for text, tunnel := range map[string]testframe.Tunnel{"pcap:-,snaplen=101": testframe.None, "pcap:-,decap,snaplen=101": testframe.GRE} {
		var stdout bytes.Buffer
		out := open(t, text, Env{Stdout: &stdout})
		give(t, out, framesOf(testframe.Spec{Tunnel: tunnel}, payloadsOfSizes(sizes...))...)
		finish(t, out, len(sizes))
		in := testutil.Must(pcapgo.NewNgReader(&stdout, pcapgo.DefaultNgReaderOptions))
		for _, whole := range framesOf(testframe.Spec{}, payloadsOfSizes(sizes...)) {
			got, info, err := in.ReadPacketData()
			if err != nil || info.Length != len(whole) || !bytes.Equal(got, whole[:min(101, len(whole))]) {
				t.Fatalf("%s has %x of %d bytes for %x: %v", text, got, info.Length, whole, err)
			}
		}
	}
}

func TestDirectWritesTheSameFiles(t *testing.T) {
	t.Chdir(t.TempDir())
	frames := bulk(3000, 1399)
	for _, text := range []string{"pcap:single,direct", "pcap:series,rotate-size=1MB,direct"} {
		out := prepare(t, text, Env{})
		give(t, out, frames[:2000]...) // these wait, and so make large writes
		out.Commit()
		give(t, out, frames[2000:]...)
		finish(t, out, len(frames))
	}
	sameFrames(t, readFiles(t, "single"), frames)
	sameFrames(t, readFiles(t, testutil.Must(filepath.Glob("series*"))...), frames)
	refuses(t, "pcap:/dev/null,direct", Env{}, "leave out direct")
}

func TestJSONRotates(t *testing.T) {
	t.Chdir(t.TempDir())
	out := open(t, "json:a,b.json,rotate-size=1kB,keep=3", Env{})
	give(t, out, bulk(22, 30)...) // five lines fit in a file
	finish(t, out, 22)
	var lines []int
	for _, path := range testutil.Must(filepath.Glob("a,b_0*Z.json")) {
		text := testutil.Must(os.ReadFile(path))
		lines = append(lines, bytes.Count(text, []byte("}\n")))
		if len(text) > 1000 || text[0] != '{' || text[len(text)-1] != '\n' {
			t.Errorf("%s holds %s", path, text)
		}
	}
	if len(lines) != 3 || lines[0] != 5 || lines[1] != 5 || lines[2] != 2 {
		t.Errorf("the files have %v lines", lines)
	}
}

func TestNoPacketIsSentToAFileThatHasGone(t *testing.T) {
	testutil.NoLeaks(t)
	for _, text := range []string{"json:d/f", "pcap:d/f", "pcap:d/f,overwrite", "json:d/f,rotate-size=1MB", "pcap:d/f,rotate-size=1MB"} {
		t.Chdir(t.TempDir())
		expectIn := func(pattern string, want int) {
			t.Helper()
			path := testutil.Must(filepath.Glob(pattern))[0]
			got := bytes.Count(testutil.Must(os.ReadFile(path)), []byte("\n"))
			if strings.HasPrefix(text, "pcap") {
				got = len(readFiles(t, path))
			}
			if got != want {
				t.Fatalf("%s: %s has %d packets, want %d", text, path, got, want)
			}
		}
		testutil.Check(t, os.Mkdir("d", 0o700))
		env := Env{Group: new(Group)}
		out := open(t, text, env)
		write := func(n int) {
			give(t, out, bulk(n, 20)...)
			settled(t, out)
		}
		write(1)
		testutil.Sh(t, "mv d/* old")
		write(1) // a renamed file is in use until the signal
		if !strings.Contains(text, "rotate") {
			testutil.Sh(t, "touch d/f") // as logrotate does
		}
		env.Group.Reopen()
		write(3)
		expectIn("old", 2)
		expectIn("d/*", 3)

		testutil.Sh(t, "rm -r d")
		write(4)
		testutil.Check(t, os.Mkdir("d", 0o700))
		write(5)
		expectIn("d/*", 5)
		if s := finish(t, out, 14); s.Sent != 10 || s.Drops["write_error"] != 4 {
			t.Errorf("%s counts %+v", text, s)
		}
	}
}

func TestReopeningReplacesNoRecording(t *testing.T) {
	t.Chdir(t.TempDir())
	env := Env{Group: new(Group)}
	out := open(t, "pcap:f", env)
	testutil.Sh(t, "mv f old && printf other > f")
	env.Group.Reopen()
	give(t, out, bulk(2, 20)...)
	finish(t, out, 2)
	if text := testutil.Must(os.ReadFile("f")); string(text) != "other" || len(readFiles(t, "old")) != 2 {
		t.Errorf("the other file holds %q", text)
	}
}

func TestARecordingStatesItsDrops(t *testing.T) {
	r, w := io.Pipe()
	out := open(t, "pcap:-,queue=1MB", Env{Stdout: w})
	give(t, out, bulk(1000, 1400)...)
	path := filepath.Join(t.TempDir(), "f")
	copied := make(chan error)
	go func() { copied <- os.WriteFile(path, testutil.Must(io.ReadAll(r)), 0o600) }()
	s := finish(t, out, 1000)
	testutil.Check(t, w.Close())
	testutil.Check(t, <-copied)
	testutil.NeedTool(t, "tshark")
	got := testutil.Sh(t, `tshark -r `+path+` -X "read_format:MIME Files Format" -T fields -E occurrence=l -e pcapng.options.option.data.interface.dropped_by_os 2>/dev/null`)
	if want := s.Drops["queue_full"]; want == 0 || strings.TrimSpace(got) != strconv.FormatUint(want, 10) {
		t.Errorf("tshark finds %q drops; the counts are %+v", got, s)
	}
}
