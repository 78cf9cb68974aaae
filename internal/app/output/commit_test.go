package output

import (
	"bytes"
	"context"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/millrace-io/millrace/internal/testutil"
)

// contents returns the files of the current folder, by name.
func contents() map[string]string {
	files := map[string]string{}
	for _, name := range testutil.Must(filepath.Glob("*")) {
		if b, err := os.ReadFile(name); err == nil {
			files[name] = string(b)
		}
	}
	return files
}

func record(t *testing.T, text string, frames ...[]byte) {
	t.Helper()
	out := open(t, text, Env{})
	give(t, out, frames...)
	finish(t, out, len(frames))
}

func TestWithoutCommitThereIsNoMark(t *testing.T) {
	testutil.NoLeaks(t)
	t.Chdir(t.TempDir())
	for _, text := range []string{"pcap:old", "pcap:series,rotate-size=1kB", "json:lines"} {
		record(t, text, bulk(9, 300)...)
	}
	before := contents()
	for _, text := range []string{
		"pcap:new", "pcap:new,overwrite", "pcap:old,overwrite", "pcap:series,rotate-size=1kB,keep=1",
		"pcap:series,rotate-time=1s,keep=1", "json:new", "json:lines", "json", "pcap:-",
	} {
		var stdout bytes.Buffer
		out := prepare(t, text, Env{Stdout: &stdout})
		give(t, out, bulk(3, 20)...)
		if s := finish(t, out, 3); s.Sent != 0 || stdout.Len() > 0 || !maps.Equal(contents(), before) {
			t.Fatalf("%s left a mark: %+v, %v", text, s, slices.Collect(maps.Keys(contents())))
		}
	}
}

func TestPacketsWaitForCommit(t *testing.T) {
	t.Chdir(t.TempDir())
	out, frames := prepare(t, "pcap:feed", Env{}), bulk(3, 20)
	give(t, out, frames...)
	out.Commit()
	finish(t, out, 3)
	sameFrames(t, readFiles(t, "feed"), frames)
}

func TestPrepareFindsAFolderThatCannotBeWritten(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	t.Chdir(t.TempDir())
	testutil.Sh(t, "mkdir frozen && mount -t tmpfs -o ro tmpfs frozen && ln -s missing/feed link")
	defer testutil.Sh(t, "umount frozen")
	for path, want := range map[string]string{"missing/feed": "no such file", "frozen/feed": "read-only"} {
		for _, form := range []string{"json:FILE", "pcap:FILE", "pcap:FILE,overwrite", "pcap:FILE,rotate-size=1MB"} {
			refuses(t, strings.Replace(form, "FILE", path, 1), Env{}, want)
		}
	}
	refuses(t, "json:link", Env{}, "no such file")
	refuses(t, "json:frozen", Env{}, "is a directory")
}

func TestJSONWaitsForItsPipesReaderUntilTheContextEnds(t *testing.T) {
	t.Chdir(t.TempDir())
	testutil.Sh(t, "mkfifo pipe")
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if _, err := testutil.Must(Parse("json:pipe")).Prepare(ctx, Env{Log: zap.NewNop()}); err == nil || !strings.Contains(err.Error(), "needs its reader") {
		t.Fatal(err)
	}
	read := make(chan []byte)
	go func() { read <- testutil.Must(os.ReadFile("pipe")) }()
	record(t, "json:pipe", bulk(3, 20)...)
	if lines := bytes.Count(<-read, []byte("\n")); lines != 3 {
		t.Fatalf("%d lines", lines)
	}
}

func TestNoRecordingMakesWayForAnEmptyFile(t *testing.T) {
	t.Chdir(t.TempDir())
	const rotating = "pcap:feed,rotate-size=1kB,rotate-time=1s,keep=2"
	frames := bulk(5, 600) // each gets a file
	record(t, rotating, frames[:4]...)
	record(t, "pcap:single", frames[0])
	for range 5 {
		record(t, rotating)
		record(t, "pcap:single,overwrite")
	}
	out := open(t, rotating, Env{})
	before := testutil.Must(filepath.Glob("feed*"))
	testutil.Eventually(t, "a rotation", func() bool { return !slices.Equal(testutil.Must(filepath.Glob("feed*")), before) })
	finish(t, out, 0)
	paths := testutil.Must(filepath.Glob("feed*"))
	sameFrames(t, readFiles(t, append(paths, "single")...), [][]byte{frames[2], frames[3], frames[0]})
	if len(paths) != 3 {
		t.Errorf("empty files pile up: %v", paths)
	}
	record(t, rotating, frames[4])
	sameFrames(t, readFiles(t, testutil.Must(filepath.Glob("feed*"))...), frames[3:])
}

func TestASuccessorGoesOnWhereItsPredecessorEnds(t *testing.T) {
	testutil.NoLeaks(t)
	t.Chdir(t.TempDir())
	env, frames := Env{Group: new(Group)}, bulk(3, 20)
	old := open(t, "pcap:feed", env)
	give(t, old, frames[0])
	finish(t, prepare(t, "pcap:feed,decap", env), 0) // a reload that fails
	refuses(t, "json:feed", env, "still writing that file")
	next := open(t, "pcap:./feed,decap", env)
	give(t, next, frames[2])
	give(t, old, frames[1])
	finish(t, old, 2)
	finish(t, next, 1)
	sameFrames(t, readFiles(t, "feed"), frames)
}
