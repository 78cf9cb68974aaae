package output

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
)

func sameFrames(t *testing.T, got, want [][]byte) {
	t.Helper()
	for i := range min(len(got), len(want)) {
		if !bytes.Equal(got[i], want[i]) {
			t.Fatalf("frame %d is\n%.100x, want\n%.100x", i, got[i], want[i])
		}
	}
	if len(got) != len(want) {
		t.Fatalf("got %d frames, want %d", len(got), len(want))
	}
}

func refuses(t *testing.T, text string, env Env, want string) {
	t.Helper()
	env.Log = zap.NewNop()
	if _, err := testutil.Must(Parse(text)).Prepare(t.Context(), env); err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("opening %s: %v; want an error with %q", text, err, want)
	}
}

func TestRecordsAsReceivedOrWithoutTheTunnel(t *testing.T) {
	var frames, carried [][]byte
	for tunnel := testframe.None; tunnel <= testframe.ERSPAN3Platform; tunnel++ {
		for _, payload := range payloadsOfSizes(18, 19, 20, 21, 9000) {
			frames = append(frames, testframe.Spec{Tunnel: tunnel, Payload: payload}.Build())
			inner := testframe.Spec{Payload: payload}
			if tunnel > testframe.GRE {
				inner.DstMAC = []byte{2, 0, 0, 0, 0, 9}
			}
			carried = append(carried, inner.Build())
		}
	}
	other := notUDPFrame()
	frames, carried = append(frames, other), append(carried, slices.Concat(other[:12], other[36:38+28]))
	for text, want := range map[string][][]byte{"pcap:-": frames, "pcap:-,decap": carried} {
		var stdout bytes.Buffer
		out := open(t, text, Env{Stdout: &stdout})
		give(t, out, frames...)
		finish(t, out, len(frames))
		got, times := readFrames(t, stdout.Bytes())
		sameFrames(t, got, want)
		for i, at := range times {
			if want := arrival.Add(time.Duration(i)); !at.Equal(want) {
				t.Fatalf("frame %d has the time %v, not %v", i, at, want)
			}
		}
	}
}

func TestAStreamSurvivesAShortWriteAnywhere(t *testing.T) {
	frames := bulk(3, 20)
	for room := 0; room < headerSize+2*96; room += 23 {
		stdout := &disk{room: room}
		out := open(t, "pcap:-", Env{Stdout: stdout})
		give(t, out, frames[:2]...)
		settled(t, out)
		stdout.room = 1000
		give(t, out, frames[2])
		s := finish(t, out, 3)
		got, _ := readFrames(t, stdout.Bytes())
		if sameFrames(t, got[len(got)-1:], frames[2:]); uint64(len(got)) < s.Sent || s.Drops["disk_full"] == 0 {
			t.Fatalf("with room for %d bytes: %d frames, %+v", room, len(got), s)
		}
	}
}

func TestAFileIsNotOverwrittenUnasked(t *testing.T) {
	testutil.NoLeaks(t)
	path, frames := filepath.Join(t.TempDir(), "feed.pcapng"), bulk(3, 20)
	first := open(t, "pcap:"+path, Env{})
	give(t, first, frames...)
	refuses(t, "pcap:"+path+",overwrite,decap", Env{}, "another output is writing")
	refuses(t, "json:"+path, Env{}, "another output is writing")
	finish(t, first, 3)
	refuses(t, "pcap:"+path, Env{}, "add the option overwrite")
	refuses(t, "pcap:"+path+"/x,rotate-size=1MB", Env{}, "not a directory")
	sameFrames(t, readFiles(t, path), frames)

	second := open(t, "pcap:"+path+",overwrite", Env{})
	give(t, second, frames[1])
	finish(t, second, 1)
	sameFrames(t, readFiles(t, path), frames[1:2])
}

func TestNamedPipe(t *testing.T) {
	path := filepath.Join(t.TempDir(), "pipe")
	testutil.Sh(t, "mkfifo "+path)
	refuses(t, "pcap:"+path, Env{}, "start the pipe's reader")
	reader := testutil.Must(os.OpenFile(path, os.O_RDWR, 0))
	defer reader.Close()
	out, frames := open(t, "pcap:"+path, Env{}), bulk(3, 20)
	give(t, out, frames...)
	finish(t, out, 3)
	b := make([]byte, 4096)
	got, _ := readFrames(t, b[:testutil.Must(reader.Read(b))])
	sameFrames(t, got, frames)
}

func TestRotationBySizeGoesOnAcrossRestarts(t *testing.T) {
	testutil.NoLeaks(t)
	t.Chdir(t.TempDir())
	frames := bulk(60, 300)
	frames[7] = bulk(1, 5000)[0]
	for part := range slices.Chunk(frames, 20) {
		out := open(t, "pcap:feed.pcapng,rotate-size=2kB", Env{})
		give(t, out, part...)
		finish(t, out, len(part))
	}
	paths := testutil.Must(filepath.Glob("*"))
	sameFrames(t, readFiles(t, paths...), frames)
	for _, path := range paths {
		if size := testutil.Must(os.Stat(path)).Size(); size > 2000 && len(readFiles(t, path)) != 1 {
			t.Errorf("%s has %d bytes", path, size)
		}
	}
	if len(paths) != 14 { // five frames fit in one
		t.Errorf("the files are %v", paths)
	}
}

func TestKeepDeletesOnlyItsOwnFinishedFiles(t *testing.T) {
	t.Chdir(t.TempDir())
	others := []string{
		"feed.pcapng", "feed_1_20200101T000000Z.pcapng", "feed_000001_20200101T000000Z.pcapng.gz", "feed_000001_notes.pcapng",
		"feed_b_000001_20200101T000000Z.pcapng", "feed_000001_20200101T000000Z", "000001_20200101T000000Z.pcapng",
	}
	for _, name := range others {
		testutil.Must(os.Create(name)).Close()
	}
	frames := bulk(50, 300)
	old := open(t, "pcap:feed.pcapng,rotate-size=1MB", Env{}) // as in a reload
	out := open(t, "pcap:feed.pcapng,rotate-size=2kB,keep=2", Env{})
	give(t, out, frames...)
	give(t, old, frames[0])
	finish(t, out, 50)
	finish(t, old, 1)
	for _, name := range others {
		if err := os.Remove(name); err != nil {
			t.Error(err)
		}
	}
	sameFrames(t, readFiles(t, testutil.Must(filepath.Glob("*"))...), append(frames[:1:1], frames[40:]...))
}

func TestAQuietFeedRotatesByTime(t *testing.T) {
	t.Parallel()
	dir, frames := t.TempDir(), bulk(1, 20)
	out := open(t, "pcap:"+dir+"/feed,rotate-time=1s", Env{})
	give(t, out, frames...)
	testutil.Eventually(t, "three files", func() bool { return len(testutil.Must(os.ReadDir(dir))) >= 3 })
	finish(t, out, 1)
	sameFrames(t, readFiles(t, testutil.Must(filepath.Glob(dir+"/*"))...), frames)
}
